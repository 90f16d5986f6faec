"""`executionkit run`."""

import functools
from typing import TYPE_CHECKING

import click

from ..planning._evaluation import as_table
from ..tables._labelling import Tally
from .flags import Flags
from .job import Job, prepare
from .output import OutputFile
from .process import StopRequest
from .progress import RowProgress, printable, say
from .status import BadInput, Status
from .wording import count, describe_spend, in_flags

if TYPE_CHECKING:
    from ..tables.learn.learner import Learner


def run_job(flags: Flags, stop: StopRequest) -> Status:
    assert flags.out
    with prepare(flags) as job:
        output = OutputFile(job, flags.out)
        with job.spending() as cap:
            output.take_edits()
            learner = _make_learner(job) if flags.agreement else None
            unsent = 0 if flags.sample or learner else job.labelling.skipped - len(job.hidden)
            bar = functools.partial(RowProgress, unsent)
            stopped = job.ask_until_stopped((learner or job.labelling).run, bar, stop)
            # The journal is still open, so no other run can be writing this output.
            may_save, tally = output.refresh(), job.labelling.tally()
            is_saved = may_save and output.save(tally)
            hidden = 0 if flags.sample else len(set(job.hidden) - job.labelling.corrections.keys())
            done, failed = tally.sources.total(), tally.failed + tally.skipped - hidden
            job.say_how_to_go_on(has_replies=bool(tally.unfinished and done))
            if failed:
                say(f"The first row to fail: {in_flags(_first_error(job))}")
            if tally.labels and done and not tally.unfinished:
                # The intervals are a result of their own. The counts only describe the file.
                show = click.echo if flags.sample else say
                show(printable(_describe_labels(tally, bool(flags.sample))))
            if learner and not stopped:
                click.echo(printable(str(learner.summary())))
            rows = f"{count(done, 'row')} done, {failed:,} failed"
            rows += f", {tally.unfinished:,} unfinished" * bool(tally.unfinished)
            rows += f", {hidden:,} hidden" * bool(hidden)
            click.echo(f"{rows}. Spent {describe_spend(cap.usage)}.")
    if stopped and (tally.unfinished or stopped == Status.STOPPED):
        return stopped
    return Status.STOPPED if not is_saved else Status.ROWS_FAILED if failed else Status.DONE


def _make_learner(job: Job) -> "Learner":
    from ..tables.learn.learner import Learner

    try:
        return Learner(job.labelling, say)
    except ValueError as error:
        raise BadInput(str(error)) from None


def _first_error(job: Job) -> str:
    hidden = set(job.hidden)
    return next(
        cells.error for at, cells in job.labelling.rows() if cells.error and at not in hidden
    )


def _describe_labels(tally: Tally, is_sample: bool) -> str:
    rows = [["Label", "Rows", "Share", *["95% interval"] * is_sample]]
    absent = [label for label, share in tally.shares.items() if not share.share]
    for label, (share, low, high) in sorted(tally.shares.items(), key=lambda each: -each[1].share):
        if share or len(absent) < 2:
            interval = [f"{low:.1%} to {high:.1%}"] * is_sample
            name = " ".join(f"{label!s:.60}".split())
            rows.append([name, f"{tally.labels[label]:,}", f"{share:.1%}", *interval])
    if len(absent) < 2:
        return as_table(rows)
    bound = f" (each is at most {tally.shares[absent[0]].high:.1%} of the table)" * is_sample
    return f"{as_table(rows)}\n0 rows{bound}: {', '.join(map(str, absent))}"
