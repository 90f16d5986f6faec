"""`executionkit quote`."""

import re
from decimal import ROUND_UP, Context, Decimal
from typing import Any

import click

from ..sync import quote_sync
from .flags import Flags
from .job import Job, prepare
from .progress import printable, say
from .status import Stopped
from .wording import describe_error, describe_spend, dollars, in_flags


def quote_job(flags: Flags) -> None:
    with prepare(flags) as job, job.spending() as cap:
        prompts, rows = list(job.labelling.prompts()), len(job.table)
        if len(prompts) < min(rows, flags.sample or rows):
            say("Rows that are known, empty or equal to another need no call, and are not counted.")
        say(f"Running the pilot{', as a vendor batch, which may take hours' * flags.vendor_batch}.")
        try:
            job.ask(job.labelling.check_journal)
            options = {**job.options, "agreement": flags.agreement}
            result = quote_sync(job.provider, prompts, job.step, **options)
        except Exception as error:
            raise Stopped(describe_error(error)) from None
        else:
            quote = result.value
            click.echo(re.sub(r"\bitem(s?)\b", r"row\1", printable(in_flags(str(quote)))))
            if errors := [each.error for each in result.metadata["outcomes"] if each.error]:
                say(f"The first row to fail: {describe_error(errors[0])}")
            if flags.usd and flags.usd.usd is not None and (quote.usd or 0) > flags.usd.usd:
                say(f"That is over --usd, so a run would stop at {dollars(flags.usd.usd)}.")
            if quote.usd:
                # The cap also counts what the journal has paid for other jobs.
                job.ask(job.labelling.replay)
                paid = sum(Decimal(repr(cells.usd or 0)) for _, cells in job.labelling.rows())
                others = max((cap.usage.usd or Decimal(0)) - paid, Decimal(0)) if flags.out else 0
                say(_advise_on_cap(job, prompts, (quote.high or quote.usd) + others))
            if not flags.out:
                say("With no --out, the pilot was not kept, and a run pays for those rows again.")
        finally:
            click.echo(f"Spent {describe_spend(cap.usage)}.")


def _advise_on_cap(job: Job, prompts: list[Any], most: Decimal) -> str:
    """A cap needs room for the worst case of the calls in flight, on top of the bill."""
    rows = prompts if job.flags.vendor_batch else [max(prompts, key=lambda each: len(str(each)))]
    worst = quote_sync(job.provider, rows, job.step, pilot=0, **job.options).value.usd or 0
    cap = Context(prec=2, rounding=ROUND_UP).plus(most + worst * job.flags.votes)
    aim = "send every row in one round" if job.flags.vendor_batch else "finish"
    return f"A call reserves its worst case, so give run --usd {cap:f} to {aim}."
