"""A budget's limits, and what a ledger has counted for it in each window."""

import dataclasses
import functools
import json
import secrets
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from datetime import UTC, datetime, time, timedelta, tzinfo
from typing import Any, NamedTuple, Self

from .._amounts import NOTHING, ZERO, Account, Charge, Spend
from .._util.frozen import Frozen
from ..cost import SharedBudget
from ..engine.budget.reservations import Cap, Window
from ..types import Budget, TokenUsage

# The longest comes first. If several are full, that is the one that a call must wait for.
KINDS = ("total", "month", "week", "day", "hour")

_NEVER = 2**53


@dataclasses.dataclass(frozen=True)
class Alert(Frozen):
    """What `on_alert` is given. `str()` says it in a sentence.

    Attributes:
        budget: The budget's name.
        window: `"hour"`, `"day"`, `"week"`, `"month"` or `"total"`.
        share: How much of the window's limit is used, with unconfirmed spend.
        resets_at: When the window ends. For `"total"` it is `None`.
    """

    budget: str
    window: str
    share: float
    usage: TokenUsage
    limit: Budget
    resets_at: datetime | None

    def __str__(self) -> str:
        when = f" It resets at {self.resets_at:%Y-%m-%d %H:%M %Z}." if self.resets_at else ""
        return f'Budget "{self.budget}" has used {self.share:.0%} of its {self.window} limit.{when}'


class Terms(NamedTuple):
    """What a program has asked of one budget. The ledger stores none of it.

    Attributes:
        caps: For each kind of window that has a limit, its cap, whose account is not used.
    """

    source: SharedBudget
    name: str
    zone: str
    caps: dict[str, Cap]
    alert_at: float
    on_alert: Callable[[Alert], object] | None


@functools.lru_cache(1024)
def zone_named(name: str) -> tzinfo:
    if name == "UTC":  # It needs no table of zones.
        return UTC
    import zoneinfo

    return zoneinfo.ZoneInfo(name)


def budget_addresses(names: Iterable[str]) -> Iterator[str]:
    return (f"budgets\t{to_json(name)}" for name in names)


def day_at(moment: float, zone: str) -> str:
    return datetime.fromtimestamp(moment, zone_named(zone)).date().isoformat()


def bounds_of(kind: str, now: float, zone: str) -> tuple[int, int]:
    """When the window around `now` begins and ends. A day may have 23 or 25 hours."""
    local = datetime.fromtimestamp(int(now), zone_named(zone))
    if kind == "total":
        return 0, _NEVER
    if kind == "hour":
        begins = int(now) - 60 * local.minute - local.second
        return begins, begins + 3600
    today = local.date()
    if kind == "month":
        first, after = today.replace(day=1), (today.replace(day=1) + timedelta(31)).replace(day=1)
    else:
        first = today - timedelta(today.weekday() if kind == "week" else 0)
        after = first + timedelta(7 if kind == "week" else 1)
    begins, ends = (
        int(datetime.combine(e, time(), local.tzinfo).timestamp()) for e in (first, after)
    )
    return begins, ends


class Period(NamedTuple):
    """The count of one window.

    Attributes:
        restored: The part of `spent` that was written back after the store had lost it.
        alerted_by: The id of the process that gave its alert, if any has.
    """

    begins: int
    ends: int
    spent: Charge = NOTHING
    restored: Charge = NOTHING
    alerted_by: str = ""

    def to_list(self) -> list[Any]:
        return [self[0], self[1], *map(_short, (*self.spent, *self.restored)), self.alerted_by]

    @classmethod
    def from_list(cls, stored: list[Any]) -> Self:
        a, b, c, d = map(_spend, stored[2:6])
        return cls(stored[0], stored[1], Charge(a, b), Charge(c, d), stored[6])


class Place(NamedTuple):
    """A call that waits for room. Later ones must leave room for it.

    Attributes:
        stalls: The ids of the holds on this budget that cannot end before it does.
    """

    since: float
    expires: float
    need: Spend
    stalls: list[str]


@dataclasses.dataclass(slots=True)
class Totals:
    """One budget's record. Every kind of window is counted, so a limit can be added at any time.

    Attributes:
        zone: That of the last call that asked.
        epoch: Random. A record that was lost and made again has another.
        write_offs: How many there have been.
        held: The calls in flight. They belong to no window, so at midnight they count in both days.
        others: For each kind, the last other window that had spend. A clock may go back to it.
    """

    zone: str
    epoch: str = dataclasses.field(default_factory=lambda: secrets.token_hex(6))
    write_offs: int = 0
    held: Spend = ZERO
    periods: dict[str, Period] = dataclasses.field(default_factory=dict)
    others: dict[str, Period] = dataclasses.field(default_factory=dict)
    line: dict[str, Place] = dataclasses.field(default_factory=dict)

    @property
    def is_unused(self) -> bool:
        return not (any(self.held) or self.line or any(map(any, self.periods["total"].spent)))

    def copy(self) -> "Totals":
        copies = {**self.periods}, {**self.others}, {**self.line}
        return Totals(self.zone, self.epoch, self.write_offs, self.held, *copies)

    def advance(self, now: float) -> None:
        for kind in KINDS:
            if (old := self.periods.get(kind)) and old.begins <= now < old.ends:
                continue
            new = self.others.get(kind)
            if not (new and new.begins <= now < new.ends):
                new = Period(*bounds_of(kind, now, self.zone))
            if old and old.begins < new.ends and new.begins < old.ends:  # The zone has changed.
                new = old._replace(begins=new.begins, ends=new.ends)
            elif old and any(map(any, old.spent)):
                self.others[kind] = old
            self.periods[kind] = new
        if self.line:
            self.line = {key: each for key, each in self.line.items() if each.expires > now}

    def add(self, charge: Charge, at: float) -> None:
        """Count it in each window that had begun by `at`."""
        for kind, each in self.periods.items():
            if each.begins <= at:
                self.periods[kind] = Period(
                    each[0], each[1], each.spent.plus(charge), each[3], each[4]
                )

    def write_off(self) -> Spend:
        forgiven = self.periods["total"].spent.unconfirmed
        for kind, each in self.periods.items():
            self.periods[kind] = each._replace(spent=Charge(each.spent.confirmed))
        self.write_offs += 1
        return forgiven

    def restore(self, seen: "Totals") -> bool:
        """Add the spend that a process has seen and that this lacks. True if there was any.

        What several processes write back counts once, on top of what was spent since the loss.
        """
        is_lost = False
        for kind, each in self.periods.items():
            if (then := seen.periods[kind]).ends != each.ends:
                continue
            if seen.epoch == self.epoch:  # A write-off lowers unconfirmed spend too.
                lost = Charge(excess(then.spent.confirmed, each.spent.confirmed))
            else:
                lost = Charge(*map(excess, then.spent, each.restored))
            if any(map(any, lost)):
                spent, restored, is_lost = each.spent.plus(lost), each.restored.plus(lost), True
                self.periods[kind] = Period(*each[:2], spent, restored, each[4] or then.alerted_by)
        return is_lost

    def caps(self, terms: Terms, held: Spend = ZERO) -> Iterator[Cap]:
        """Each limit, with this count as its account."""
        for kind, cap in terms.caps.items():
            account, period = Account(), self.periods[kind]
            account.settled, account.held = period.spent, held
            window = Window(terms.source, kind, _as_time(period.ends, terms.zone))
            yield Cap(account, cap.budget, cap.name, cap.limits, window)

    def new_alerts(
        self, terms: Terms, owner: str, in_doubt: Container[Hashable]
    ) -> Iterator[Alert]:
        """`in_doubt` has those that `owner` has not given, since a commit's answer was lost."""
        for kind, cap in terms.caps.items():
            period = self.periods[kind]
            used = period.spent.total().measures()
            share = max((used[at] / most for at, most in cap.limits if most), default=0.0)
            if share < terms.alert_at:
                continue
            ends = _as_time(period.ends, terms.zone)
            is_owed = period.alerted_by == owner and (terms.name, kind, ends) in in_doubt
            if is_owed or not period.alerted_by:
                self.periods[kind] = period._replace(alerted_by=owner)
                yield Alert(terms.name, kind, share, period.spent.to_usage(), cap.budget, ends)

    def to_json(self) -> str:
        periods = [each.to_list() for each in self.periods.values()]
        others = {kind: each.to_list() for kind, each in self.others.items()}
        held = _short(self.held)
        return to_json([self.zone, self.epoch, self.write_offs, held, periods, others, self.line])

    @classmethod
    def from_json(cls, text: str) -> Self:
        zone, epoch, write_offs, held, periods, others, line = json.loads(text)
        totals = cls(zone, epoch, write_offs, _spend(held))
        totals.periods = dict(zip(KINDS, map(Period.from_list, periods), strict=True))
        totals.others = {kind: Period.from_list(each) for kind, each in others.items()}
        totals.line = {key: Place(e[0], e[1], Spend(*e[2]), e[3]) for key, e in line.items()}
        return totals


def excess(one: Spend, other: Spend) -> Spend:
    """By how much each number of `one` is above that of `other`."""
    return Spend._make([a - b if a > b else 0 for a, b in zip(one, other, strict=True)])


to_json: Callable[[Any], str] = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@functools.lru_cache(1024)
def _as_time(moment: int, zone: str) -> datetime | None:
    return None if moment == _NEVER else datetime.fromtimestamp(moment, zone_named(zone))


def _short(spend: Spend) -> Spend | tuple[()]:
    return spend if any(spend) else ()


def _spend(numbers: list[int]) -> Spend:
    return Spend._make(numbers) if numbers else ZERO
