"""The `executionkit` command and its help. Nothing in this package is public in Python."""

import sys
from pathlib import Path
from typing import Any

import click

from ..tables.match._question import DEFAULT_QUESTION
from .compare import compare_jobs
from .flags import job_flags, model_flags, read_flags, read_model_flags
from .gateway import run_capped, serve_keys
from .journal import accept_new_host, export_replies, show_journal, write_off_spend
from .keys import keys
from .lasting import LASTING_FLAGS, LEDGER_FLAG, open_ledger, read_lasting_flags
from .match import match_files
from .options import EXISTING_FILE, NEW_FILE, flag, one, read_dollars, read_price
from .process import handling_signals_and_warnings
from .quote import quote_job
from .run import run_job
from .spend import show_spend, write_off_budget

_STATUSES = """\b
Exit status:
  0    Every row is done.
  2    A file or a flag is wrong. Nothing was spent.
  3    Some rows failed. The column "error" says why.
  4    The cap, the vendor or the disk stopped the run.
  130  Ctrl-C stopped it. After SIGTERM, this is 143.
"""
_ROW_FLAGS = (
    one(
        "--agreement",
        "0.95",
        "Ask about only the hard rows, and label the others on this machine. At least this share "
        "of the labels are those that the model would have given.",
        type=float,
    ),
    flag("--confidence", "0.95", "How sure --agreement must be.", type=float, default=0.95),
    one("--known", "COLUMN", "A row with a value in this column keeps it, and is not asked."),
    one("--explode", "FIELD", "Give a row to each item of this list in --schema."),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="executionkit")
def main() -> None:
    """Label a table with a model, or run any program, under a cap on what it costs.

    \b
    Examples:
      executionkit run reviews.csv --out labelled.csv \\
        --prompt "Review: {review}" --labels positive,negative \\
        --model openai:gpt-6-luna --usd 1
      executionkit cap --usd 5 -- node app.js
    """


@main.command(epilog=_STATUSES)
@job_flags("The table with its answers.", *_ROW_FLAGS, needs_out=True)
def run(**flags: Any) -> None:
    """Answer each row, and write the table with new columns.

    FILE and --out are .csv, .tsv, .jsonl, .parquet or .xlsx files. To go on after a stop, run the
    same command again. What the journal holds is not paid for twice, and answers that you
    corrected in --out stay, as do columns that you added.
    """
    with handling_signals_and_warnings() as stop:
        sys.exit(run_job(read_flags(flags)[0], stop))


@main.command()
@job_flags("The output that the run will have.", *_ROW_FLAGS)
def quote(**flags: Any) -> None:
    """Say what a run will cost, from a pilot of 50 rows.

    It also says which --usd the run needs. The pilot is paid for. With the same --out, a run then
    replays the pilot at no cost. The file --out itself is not written.
    """
    with handling_signals_and_warnings():
        quote_job(read_flags(flags)[0])


@main.command()
@job_flags(
    "The rows that were answered wrongly.",
    one("--expected", "COLUMN", "The column that has the right answers.", required=True),
)
def compare(expected: str, **flags: Any) -> None:
    """Measure each prompt with each model, on rows whose answers are known.

    Give --prompt, --prompt-file or --model more than once. --price and --base-url may be given once
    for each model. Rows with nothing in --expected are left out.
    """
    with handling_signals_and_warnings():
        sys.exit(compare_jobs(read_flags(flags, takes_several=True), expected))


@main.command(epilog=_STATUSES)
@model_flags(
    "The joined table, or the table with its groups.",
    click.argument("file", metavar="LEFT", type=EXISTING_FILE),
    click.argument("right", type=EXISTING_FILE, required=False),
    flag(
        "--on",
        "COLUMN",
        "A column that the model sees. Repeat the flag, or use commas, for up to 50 columns. If "
        "the name differs in RIGHT, write name=title.",
        multiple=True,
        required=True,
    ),
    one("--question", "TEXT", f"What makes a match. The default is: {DEFAULT_QUESTION}"),
    flag(
        "--candidates",
        "N",
        "The model sees at least this many candidates for each row. The default is 10.",
        type=int,
        default=10,
    ),
    needs_out=True,
)
def match(
    right: Path | None, on: list[str], question: str | None, candidates: int, **flags: Any
) -> None:
    """Join two tables by meaning, or find the duplicates in one.

    With RIGHT, --out has a row for each match, and one for each row of LEFT that has none. Without
    it, --out has a column "group", which is equal for duplicates. It takes about one call for each
    row of LEFT. To go on after a stop, run the same command again.
    """
    with handling_signals_and_warnings() as stop:
        given = read_model_flags(flags, {"the right table": right} if right else {})
        question = DEFAULT_QUESTION if question is None else question
        sys.exit(match_files(given, right, on, question, candidates, stop))


@main.command()
@click.argument("file", type=EXISTING_FILE)
@click.option(
    "--export",
    metavar="FILE",
    type=NEW_FILE,
    help="Write each reply, with its model, tokens and dollars, as a table. A journal holds no "
    "prompts. Only an earlier export is replaced.",
)
@click.option(
    "--write-off",
    is_flag=True,
    help="Forgive unconfirmed spend, once you have checked the vendor's bill.",
)
@click.option(
    "--accept-host",
    metavar="HOST",
    help="Let the recorded replies replay for a provider that has moved to this host.",
)
def journal(file: Path, export: Path | None, write_off: bool, accept_host: str | None) -> None:
    """Show a journal's spend, calls and open vendor batches.

    The journal of --out labelled.csv is labelled.journal. It can be read while a run is writing it.
    """
    if sum(map(bool, (export, write_off, accept_host is not None))) > 1:
        raise click.UsageError("Give only one of --export, --write-off and --accept-host.")
    with handling_signals_and_warnings():
        if export:
            export_replies(file, export)
        elif write_off:
            write_off_spend(file)
        elif accept_host is not None:
            accept_new_host(file, accept_host)
        else:
            show_journal(file)


@main.command()
@click.argument("file", metavar="[LEDGER]", required=False)
@LEDGER_FLAG
@flag(
    "--by",
    "A,B",
    "Any of budget, day, month, model and your tags. The default is budget.",
    default=["budget"],
    multiple=True,
)
@one("--name", "NAME", "Count only the calls under this budget.")
@one("--since", "DATE", "The first day, such as 2026-12-01.")
@one("--until", "DATE", "The last day.")
@one("--export", "FILE", "Write a table. Only an earlier export is replaced.", type=NEW_FILE)
@click.option(
    "--write-off",
    is_flag=True,
    help="Forgive the unconfirmed spend of --name, once you have checked the vendor's bill.",
)
def spend(
    file: str | None, ledger: str | None, name: str | None, write_off: bool, **flags: Any
) -> None:
    """Show what was spent under a ledger's budgets.

    LEDGER is a file or a redis:// URL. The default is the file in your data folder.
    """
    if file and ledger and file != ledger:
        raise click.UsageError("Give one ledger.")
    ledger = ledger if file is None else file
    if write_off and (name is None or any(flags[each] for each in ("since", "until", "export"))):
        raise click.UsageError(
            "--write-off takes --name, and forgives all days. Give no other flag."
        )
    with handling_signals_and_warnings():
        if write_off and name is not None:
            write_off_budget(ledger, name)
        else:
            show_spend(ledger, budget=name, **flags)


_PRICE_FLAG = flag(
    "--price",
    "IN,OUT",
    "Dollars for a million tokens, for models with no known price.",
    type=read_price,
)


@main.command(context_settings={"allow_interspersed_args": False})
@one("--usd", "CAP", "The most to spend in this run.", type=read_dollars)
@LASTING_FLAGS
@_PRICE_FLAG
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def cap(command: list[str], usd: Any, price: Any, **flags: Any) -> None:
    """Run any program with its calls to OpenAI and Anthropic under a cap.

    \b
    Example:
      executionkit cap --usd 5 -- node app.js

    The program gets a private gateway's address and key in OPENAI_BASE_URL, OPENAI_API_KEY,
    ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY. A program that has a key of its own is not capped.
    """
    run_capped(command, usd, read_lasting_flags(flags), price)


@main.command()
@LEDGER_FLAG
@flag("--port", "N", "The default is 8787.", type=click.IntRange(0, 65535), default=8787)
@flag("--host", "HOST", "The default is 127.0.0.1, for this machine only.", default="127.0.0.1")
@_PRICE_FLAG
def serve(ledger: str | None, port: int, host: str, price: Any) -> None:
    """Run a gateway to OpenAI and Anthropic, on which each of a team's keys has its own caps.

    It reads the vendors' keys and addresses from its environment. Make the team's keys with
    `executionkit keys add`. On Ctrl-C or SIGTERM, the calls in flight finish.
    """
    serve_keys(open_ledger(ledger), host, port, price)


main.add_command(keys)
