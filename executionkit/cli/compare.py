"""`executionkit compare`."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from ..journal.format import digest
from ..planning._evaluation import CandidateReport, Evaluation, as_table
from ..sync import evaluate_sync
from ..tables._labelling import Choice, Labelling
from ..tables._rows import free_names
from ..types import PatternResult
from . import written
from .files import check_copy, write_table
from .files.resaved import plain_text
from .files.table import Output, Row
from .flags import Flags
from .job import Job, column_for, prepare_all
from .progress import printable, say
from .status import BadInput, Status, Stopped
from .wording import count, describe_error, describe_spend

_MOST_CONFUSED = 5


class _Case(NamedTuple):
    """A row whose answer is known, with its prompt in each job."""

    cells: Row
    expected: Any
    prompts: list[Any]


def compare_jobs(each_flags: Sequence[Flags], expected: str) -> Status:
    flags = each_flags[0]
    with prepare_all(each_flags) as jobs:
        column = column_for("--expected", expected, jobs[0].table)
        field, cases = _field_to_grade(jobs, column), _read_cases(jobs, column)
        for number, job in enumerate(jobs):
            job.check_cap_can_hold([cases[0].prompts[number]])
        if flags.out:
            check_copy(flags.out, None, [])
            written.refuse_other_file("compare", flags, is_journal_open=False)
        for note in jobs[0].table.notes:
            say(note)
        names = _names(each_flags)
        with jobs[0].spending() as cap:
            written.refuse_other_file("compare", flags, is_journal_open=True)
            try:
                reports = _evaluate(jobs, names, cases, field)
                click.echo(printable(_describe(reports, each_flags, bool(flags.labels))))
                if flags.out:
                    _write_wrong_rows(flags.out, jobs[0], reports, cases)
                else:
                    say("To keep the replies and see the wrong rows, pass --out FILE.")
            except Exception as error:
                raise Stopped(describe_error(error)) from None
            finally:
                click.echo(f"Spent {describe_spend(cap.usage)}.")
    errors = (each.error for report in reports.values() for each in report.wrong if each.error)
    if first := next(errors, None):
        say(f"The first row to fail: {describe_error(first)}")
    return Status.ROWS_FAILED if first else Status.DONE


def _field_to_grade(jobs: Sequence[Job], column: int) -> int:
    """Which of the answer's columns is compared."""
    name, fields = jobs[0].table.columns[column], list(jobs[0].rows.kinds)
    if any(column in job.used.values() for job in jobs):
        raise BadInput(f"A prompt has {{{name}}}, which shows the model the answer. Take it out.")
    if len(fields) > 1 and name not in fields:
        raise BadInput(f"Give --expected's column the name of the field to compare: {fields}.")
    return fields.index(name) if len(fields) > 1 else 0


def _read_cases(jobs: Sequence[Job], column: int) -> list[_Case]:
    """Every job gets the same rows."""
    flags, labels, cases = jobs[0].flags, jobs[0].rows.labels, []
    for number, record in enumerate(jobs[0].table.records(), 1):
        where, text = (
            f"Row {number:,} below the header of {flags.file}",
            plain_text(record.cells[column]),
        )
        try:
            prompts = [job.prompt(record) for job in jobs] if text else [None]
        except ValueError as error:
            raise BadInput(f"{where}: {error}") from None
        if all(prompts):
            if (expected := labels.named_by(text) if labels else text) is None:
                assert labels
                raise BadInput(
                    f"{where} expects {text!r:.80}, which is not a label. "
                    f"{labels.advice_for(text)} Correct or empty that cell, or add the label."
                )
            cases.append(_Case(record.cells, expected, prompts))
    if not cases:
        raise BadInput(f"No row of {flags.file} has both --expected and something to ask about.")
    if left_out := len(jobs[0].table) - len(cases):
        say(f"Left out: {count(left_out, 'row')} with no expected answer or nothing to ask about.")
    # The draw is by the row's own cells, so that it stays the same when a prompt is reworded.
    used = sorted({at for job in jobs for at in job.used.values()})
    texts = [str([case.cells[at] for at in used]) for case in cases]
    drawn = Labelling(jobs[0].rows, lambda: texts, Choice(flags.sample, flags.seed)).open_rows()
    return [cases[at] for at in drawn]


def _names(each_flags: Sequence[Flags]) -> list[str]:
    prompts = list(dict.fromkeys(each.prompt for each in each_flags))
    numbers = [f"prompt {prompts.index(each.prompt) + 1}, " for each in each_flags]
    pairs = zip(numbers, each_flags, strict=True)
    return free_names([number * (len(prompts) > 1) + each.model for number, each in pairs], set())


def _evaluate(
    jobs: Sequence[Job], names: Sequence[str], cases: Sequence[_Case], field: int
) -> Evaluation:
    """A journal knows a job by its prompt and model, so adding another pays for no call again."""
    reports: dict[str, CandidateReport] = {}
    for number, (job, name) in enumerate(zip(jobs, names, strict=True)):
        say(f"Asking about {count(len(cases), 'row')} with {name}.")
        step = functools.wraps(job.step)(functools.partial(_graded_cell, job, field))
        key = digest([job.flags.prompt, job.flags.model, job.flags.base_url])
        prompts, expected = [e.prompts[number] for e in cases], [e.expected for e in cases]
        scorer = (lambda answer, right: answer == right) if job.rows.labels else None
        done = evaluate_sync(
            {key: (job.provider, step)}, prompts, expected, scorer=scorer, **job.options
        )
        reports[name] = done.value[key]
    return Evaluation(reports)


async def _graded_cell(job: Job, field: int, /, *given: Any, **options: Any) -> PatternResult[Any]:
    result = await job.step(*given, **options)
    return dataclasses.replace(result, value=job.rows.lines_of(result.value)[0][field])


def _describe(reports: Evaluation, each_flags: Sequence[Flags], has_labels: bool) -> str:
    heading, *rows = reports._rows()
    parts = [as_table([[*heading[:-1], "Cost a row"], *rows])]
    if len(prompts := dict.fromkeys(each.prompt for each in each_flags)) > 1:
        texts = (" ".join(each.split()) for each in prompts)
        texts = (each if len(each) <= 80 else f"{each[:40]} ... {each[-35:]}" for each in texts)
        parts.append("\n".join(f"prompt {n}: {each}" for n, each in enumerate(texts, 1)))
    if len(reports) > 1:
        parts.append(_describe_lead(reports))
    for name, report in reports.items() if has_labels else ():
        pairs = Counter((each.expected, each.answer) for each in report.wrong if not each.error)
        if common := pairs.most_common(_MOST_CONFUSED):
            lines = (
                f"{rows:>6,}  {right} was taken for {given}" for (right, given), rows in common
            )
            parts.append("\n".join([f"Most often confused by {name}:", *lines]))
    return "\n\n".join(parts)


def _describe_lead(reports: Evaluation) -> str:
    """The two best had the same rows, so only those on which they differ tell them apart."""
    from ..planning._rungs import binomial_cdf

    first, second, *_ = sorted(reports, key=lambda name: -reports[name].accuracy)
    own, other = ({each.position for each in reports[name].wrong} for name in (first, second))
    wins, losses = len(other - own), len(own - other)
    is_clear = 2 * binomial_cdf(losses, wins + losses, 0.5) <= 0.05
    return (
        f"Best: {first}. Next: {second}.\n"
        f"The best alone is right on {count(wins, 'row')}, and the next alone on {losses:,}. "
        f"{'That is unlikely to' if is_clear else 'That may well'} be chance."
    )


def _write_wrong_rows(path: Path, job: Job, reports: Evaluation, cases: Sequence[_Case]) -> None:
    """A row for each wrong answer, with those for one input row together."""
    wrong = [(each, name) for name, report in reports.items() for each in report.wrong]
    wrong.sort(key=lambda pair: pair[0].position)

    def rows() -> Iterator[Row]:
        for each, name in wrong:
            error = each.error and describe_error(each.error)
            yield [*cases[each.position].cells, name, each.value, error]

    own = job.table.columns
    columns = [*own, *free_names(["candidate", "answer", "error"], set(own))]
    write_table(path, Output(columns, rows, len(own), needs_bom=job.table.needs_bom))
    written.note_whole_file("compare", path)
    say(f"{path} has the {count(len(wrong), 'wrong answer')}.")
