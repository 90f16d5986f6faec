"""The flags for caps that last from one run to the next, in a ledger."""

from collections.abc import Awaitable
from pathlib import Path
from typing import Any, TypeVar

from ..errors import LedgerError
from ..ledger.ledger import Ledger, LedgerBudget
from ..sync import run_sync
from ..types import Budget
from .options import flag, one, read_dollars, with_flags
from .status import BadInput
from .wording import describe_error, dollars

T = TypeVar("T")

LEDGER_FLAG = one(
    "--ledger",
    "FILE",
    "The ledger, or a redis:// URL. The default is executionkit/spend.db in your data folder.",
)
LIMIT_FLAGS = with_flags(
    flag("--usd-per-day", "CAP", "The most to spend in a day.", type=read_dollars),
    flag("--usd-per-month", "CAP", "The most to spend in a month.", type=read_dollars),
    one("--timezone", "ZONE", "Where a day begins, such as Europe/Paris. The default is UTC."),
    LEDGER_FLAG,
)
LASTING_FLAGS = with_flags(
    LIMIT_FLAGS,
    one(
        "--name",
        "NAME",
        "Runs with the same ledger and name share the daily and monthly caps. The default is: "
        "default",
    ),
)


def run_on_ledger(work: Awaitable[T]) -> T:
    try:
        return run_sync(work)
    except (ValueError, LedgerError) as error:
        raise BadInput(describe_error(error)) from None


def open_ledger(given: str | None, *, must_exist: bool = False) -> Ledger:
    """Raises `BadInput` unless it can be used now."""
    from platformdirs import user_data_path

    path = str(user_data_path("executionkit", False) / "spend.db") if given is None else given
    try:
        ledger = Ledger(path)
        if must_exist and "://" not in path and not Path(path).expanduser().is_file():
            raise BadInput(f"There is no ledger at {path}. Give the one that your runs use.")
        if given is None:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        run_sync(ledger._sweep())
    except (ValueError, ImportError, OSError, LedgerError) as error:
        raise BadInput(describe_error(error)) from None
    return ledger


def read_lasting_flags(given: dict[str, Any]) -> LedgerBudget | None:
    """Takes those flags out of `given`. With a ledger and no cap, it only keeps a history."""
    day, month, zone, path, name = map(
        given.pop, ("usd_per_day", "usd_per_month", "timezone", "ledger", "name")
    )
    if day is None and month is None and path is None:
        if zone is not None or name is not None:
            raise BadInput("--name and --timezone need --usd-per-day, --usd-per-month or --ledger.")
        return None
    ledger, name = open_ledger(path), "default" if name is None else name
    try:
        return ledger.budget(name, day=day, month=month, total=Budget(), timezone=zone or "UTC")
    except ValueError as error:
        raise BadInput(describe_error(error)) from None


async def describe_window(budget: LedgerBudget, kind: str) -> str:
    """How much of one cap is used, with unconfirmed spend."""
    usage = await budget.read_usage(kind)
    used = (usage.usd or 0) + ((usage.unconfirmed and usage.unconfirmed.usd) or 0)
    return f"{dollars(used)} of {dollars(budget._limits[kind].usd or 0)}"


def describe_windows(budget: LedgerBudget) -> str | None:
    words = {"day": "today", "month": "this month"}
    kinds = [each for each in words if each in budget._limits]
    try:
        parts = [f"{run_sync(describe_window(budget, each))} {words[each]}" for each in kinds]
    except LedgerError as error:
        return describe_error(error)
    return f'Budget "{budget.name}" has used {", and ".join(parts)}.' if parts else None
