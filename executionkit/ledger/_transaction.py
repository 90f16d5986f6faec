"""The rules of a ledger: what one transaction does to holds, budgets and the history.

Whether a call fits is decided by the engine's `clamp` and `Cap`, as it is for a local budget.
"""

import json
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from .._amounts import NOTHING, ONE_CALL, Charge, Spend
from ..engine.budget.reservations import Cap, clamp, deadlock_error
from ..engine.budget.shared import Claim
from . import _history
from ._records import PAGE, Records
from ._totals import Alert, Place, Terms, Totals, budget_addresses, excess, to_json

KEPT_SECONDS = 2 * 86_400  # A vendor batch's holds last this long with no process.
MOST_PLACES = 8  # In a budget's line. Later calls are behind all of these, and need no place yet.

_PLACE_SECONDS = 2  # A call that stops asking loses its place after this long.
_SENDING_SECONDS = 60  # A dead process's call is taken to have reached the vendor within this.
_MOST_REMEMBERED = 10_000  # Budgets.
_HELD, _KEPT, _LAPSED = "holds", "kept", "lapsed"


class Hold(NamedTuple):
    """One attempt's worst case. The order of these fields is a stored format.

    Attributes:
        zones: The time zone of each of its budgets, by name.
        write_offs: Once it has lapsed, how many each of those had had by then.
    """

    at: float
    zones: dict[str, str]
    need: Spend
    max_tokens: int
    model: str
    tags: Mapping[str, str]
    write_offs: dict[str, int] | None = None

    @classmethod
    def from_json(cls, text: str) -> Self:
        at, zones, need, *others = json.loads(text)
        return cls(at, zones, Spend(*need), *others)

    @property
    def unconfirmed(self) -> Charge:
        return Charge(ONE_CALL, self.need.minus(ONE_CALL))


class Ask(NamedTuple):
    """A call that wants a hold.

    Attributes:
        stalls: The holds that cannot end before it does, by id. Such a call goes first.
    """

    id: str
    terms: Sequence[Terms]
    claim: Claim
    since: float
    stalls: Mapping[str, Hold]


class Memory:
    """What this process knows from its earlier transactions, in case the store loses it.

    Attributes:
        commits: Its own record has this number, unless the store has gone back or lost it.
        budgets: Each one's totals as last seen, with their text.
        holds: Its own, until they are settled or kept.
    """

    def __init__(self, owner: str) -> None:
        self.owner, self.commits = owner, 0
        self.budgets: OrderedDict[str, tuple[str, Totals]] = OrderedDict()
        self.holds: dict[str, Hold] = {}
        self.alerts_in_doubt: set[Hashable] = set()


class _Move(NamedTuple):
    """A change of some budgets: `hold` is taken off if `is_released`, and `charge` is added."""

    hold: Hold
    is_released: bool
    charge: Charge
    entries: list[_history.Entry]
    at: float
    lapses_as: str | None = None


def hold_addresses(id: str) -> list[str]:
    """A hold's id begins with its owner's."""
    owner = id.partition(".")[0]
    return [f"{_HELD} {owner}\t{id}", f"{_KEPT} {owner}\t{id}", f"{_LAPSED}\t{id}"]


class Transaction:
    """Call `settle`, `keep` and `sweep`, then `apply`, then any others, and last `commit`.

    Attributes:
        now: Set it once other processes are kept out.
        zones: Those of the calls that ask, by budget. Other work leaves a budget's zone as it is.
        restored: The names of the budgets whose spend the store had lost.
    """

    def __init__(self, records: Records, memory: Memory) -> None:
        self.records, self._memory, self.now = records, memory, 0.0
        self.own_address = f"owners\t{memory.owner}"
        self.zones: dict[str, str] = {}
        self.restored: list[str] = []
        self._alerts: set[Hashable] = set()
        self._totals: dict[str, Totals] = {}
        self._moves: list[_Move] = []
        self._own_holds: dict[str, Hold | None] = {}
        self._is_keeping = False

    async def check_own_holds(self) -> None:
        """If the store has gone back or lost its records, put this process's holds right."""
        memory, text = self._memory, self.records.get(self.own_address)
        if (json.loads(text)[0] if text else 0) >= memory.commits:
            return
        await self.records.load(each for id in memory.holds for each in hold_addresses(id))
        for id, text in (await self.records.scan(f"{_HELD} {memory.owner}")).items():
            if id not in memory.holds:  # Its cost is in the totals that are written back.
                self._release(hold_addresses(id)[0], Hold.from_json(text), NOTHING, self.now)
        lost = {
            i: e
            for i, e in memory.holds.items()
            if not any(map(self.records.get, hold_addresses(i)))
        }
        await self.records.load(budget_addresses(n for each in lost.values() for n in each.zones))
        for id, hold in lost.items():
            self._hold(id, hold)

    def settle(self, id: str, charge: Charge, at: float) -> None:
        """A hold that is not there was never granted, or is settled already."""
        held, kept, lapsed = hold_addresses(id)
        if text := self.records.get(lapsed):  # Its true cost replaces its worst case.
            hold = Hold.from_json(text)
            self.records.set(lapsed, None)
            self._move(hold, False, charge, hold.at)
        elif text := self.records.get(kept):  # It belongs to the windows in which it was sent.
            self._release(kept, hold := Hold.from_json(text), charge, hold.at)
        if text := self.records.get(held):
            self._release(held, self._memory.holds.get(id) or Hold.from_json(text), charge, at)
        if id in self._memory.holds:
            self._own_holds[id] = None

    def keep(self, id: str) -> None:
        """Let a vendor batch's hold outlive its process."""
        held, kept, _ = hold_addresses(id)
        if text := self.records.get(held):
            self.records.set(held, None)
            self.records.set(kept, text)
        self._own_holds[id], self._is_keeping = None, True

    async def sweep(self) -> bool:
        """Make the holds of dead processes unconfirmed spend. True if more of them are left."""
        owners = await self.records.scan("owners")
        owners.pop(self._memory.owner, None)
        for owner in await self.records.store.dead(list(owners)):
            is_over = json.loads(owners[owner])[1] < self.now
            for group in (f"{each} {owner}" for each in [_HELD, *[_KEPT] * is_over]):
                for id, text in (await self.records.scan(group, PAGE + 1)).items():
                    if len(self._moves) >= PAGE:
                        return True
                    hold = Hold.from_json(text)
                    hold = hold._replace(at=min(hold.at + _SENDING_SECONDS, self.now))
                    self._release(f"{group}\t{id}", hold, hold.unconfirmed, hold.at, id)
            if is_over:
                self.records.set(f"owners\t{owner}", None)
        return False

    def _release(
        self,
        address: str,
        hold: Hold,
        charge: Charge,
        at: float,
        lapses_as: str | None = None,
    ) -> None:
        self.records.set(address, None)
        self._move(hold, True, charge, at, lapses_as)

    def _move(
        self,
        hold: Hold,
        is_released: bool,
        charge: Charge,
        at: float,
        lapses_as: str | None = None,
    ) -> None:
        entries = list(_history.entries_of(hold.zones, hold.model, hold.tags, at))
        self._moves.append(_Move(hold, is_released, charge, entries, at, lapses_as))

    async def apply(self) -> None:
        entries = [entry for each in self._moves for entry in each.entries]
        names = budget_addresses({each.budget for each in entries})
        await self.records.load([*names, *(each.address for each in entries)])
        for hold, is_released, charge, entries, at, lapses_as in self._moves:
            for entry in entries:
                totals, own = self._totals_of(entry.budget, hold.zones[entry.budget]), charge
                if is_released:
                    totals.held = excess(totals.held, hold.need)
                elif hold.write_offs:  # It had lapsed, and its worst case may be forgiven already.
                    is_forgiven = hold.write_offs[entry.budget] != totals.write_offs
                    own = charge.minus(Charge(ONE_CALL) if is_forgiven else hold.unconfirmed)
                if any(map(any, own)):
                    totals.add(own, at)
                    _history.add(self.records, entry, own, totals.write_offs)
            if lapses_as:
                counts = {name: self._totals[name].write_offs for name in hold.zones}
                self.records.set(
                    f"{_LAPSED}\t{lapses_as}", to_json(hold._replace(write_offs=counts))
                )

    def totals(self, terms: Terms) -> Totals:
        return self._totals_of(terms.name, terms.zone)

    def _totals_of(self, name: str, zone: str) -> Totals:
        if totals := self._totals.get(name):
            return totals
        text = self.records.get(*budget_addresses([name]))
        seen_text, seen = self._memory.budgets.get(name, (None, None))
        if seen and text == seen_text:
            totals, seen = seen.copy(), None
        else:
            totals = Totals.from_json(text) if text else Totals(zone)
        totals.zone = self.zones.get(name, totals.zone)
        totals.advance(self.now)
        if seen and totals.restore(seen):
            self.restored.append(name)
        self._totals[name] = totals
        return totals

    def alerts(self, terms: Iterable[Terms]) -> list[tuple[Terms, Alert]]:
        found, memory = [], self._memory
        for each in filter(lambda each: each.on_alert, terms):
            in_doubt = memory.alerts_in_doubt - self._alerts
            for alert in self.totals(each).new_alerts(each, memory.owner, in_doubt):
                self._alerts.add((alert.budget, alert.window, alert.resets_at))
                found.append((each, alert))
        return found

    def reserve(self, ask: Ask) -> tuple[Hold | None, Cap | None]:
        """The hold and the cap that lowered its limit, or no hold and the cap that has no room yet.

        Raises:
            BudgetExhaustedError: Settled spend leaves no room, or the call would wait for ever.
        """
        worst, since, caps = ask.claim.worst, 0 if ask.stalls else ask.since, list[Cap]()
        self.leave_lines(ask.id, ask.terms)
        for terms in ask.terms:
            totals = self.totals(terms)
            held = totals.held
            for key, place in totals.line.items():
                if since and (place.since, key) < (since, ask.id):
                    held = held.plus(place.need)
            caps += totals.caps(terms, held)
        if len(ask.terms) > 1:
            caps.sort(key=_seconds_to_reset, reverse=True)
        max_tokens, clamped_by = clamp(worst, caps)
        need = worst.at(max_tokens)
        if not (full := {cap.name or "": cap for cap in caps if not cap.has_room(need)}):
            zones = {each.name: each.zone for each in ask.terms}
            hold = Hold(self.now, zones, need, max_tokens, ask.claim.model, ask.claim.tags)
            self._hold(ask.id, hold)
            return hold, clamped_by
        for name, cap in full.items():
            totals = self._totals[name]
            stalls = [id for id, each in ask.stalls.items() if name in each.zones]
            stalled = {*stalls, *(id for each in totals.line.values() for id in each.stalls)}
            if stalls and len(stalled) >= totals.held.calls:
                self.leave_lines(ask.id, ask.terms)
                raise deadlock_error(cap)
            if stalls or sum(each.since <= since for each in totals.line.values()) < MOST_PLACES:
                totals.line[ask.id] = Place(since, self.now + _PLACE_SECONDS, need, stalls)
        return None, next(iter(full.values()))

    def leave_lines(self, id: str, terms: Iterable[Terms]) -> None:
        for each in terms:
            self.totals(each).line.pop(id, None)

    def _hold(self, id: str, hold: Hold) -> None:
        self.records.set(hold_addresses(id)[0], to_json(hold))
        self._own_holds[id] = hold
        for name, zone in hold.zones.items():
            totals = self._totals_of(name, zone)
            totals.held = totals.held.plus(hold.need)

    async def commit(self) -> None:
        records, memory = self.records, self._memory
        for name, address in zip([*self._totals], budget_addresses([*self._totals]), strict=True):
            if self._totals[name].is_unused and not records.get(address):
                del self._totals[name]  # It was only read.
        texts = {name: totals.to_json() for name, totals in self._totals.items()}
        for address, text in zip(budget_addresses(texts), texts.values(), strict=True):
            records.set(address, text)
        if self._own_holds:
            kept_until = json.loads(records.get(self.own_address) or "[0,0]")[1]
            kept_until = self.now + KEPT_SECONDS if self._is_keeping else kept_until
            records.set(self.own_address, to_json([memory.commits + 1, kept_until]))
        memory.alerts_in_doubt |= self._alerts
        await records.store.commit(records.changes)
        memory.alerts_in_doubt -= self._alerts
        memory.commits += bool(self._own_holds)
        for id, hold in self._own_holds.items():
            if hold:
                memory.holds[id] = hold
            else:
                memory.holds.pop(id, None)
        for name, totals in self._totals.items():
            memory.budgets[name] = texts[name], totals
            memory.budgets.move_to_end(name)
        while len(memory.budgets) > _MOST_REMEMBERED:
            memory.budgets.popitem(last=False)


def _seconds_to_reset(cap: Cap) -> float:
    return cap.window.resets_at.timestamp() if cap.window and cap.window.resets_at else float("inf")
