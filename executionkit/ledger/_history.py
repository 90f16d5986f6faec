"""The history: a sum for each day, budget, model and set of tags. It gives the reports."""

import functools
import json
import operator
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._amounts import Charge, to_usd
from ._records import Page, Records
from ._totals import Totals, budget_addresses, day_at, to_json

# Runs a function in a transaction of its own.
InTransaction = Callable[[Callable[[Records], Awaitable[Any]]], Awaitable[Any]]


class Entry(NamedTuple):
    """Where one call is counted, for one of its budgets."""

    budget: str
    day: str
    address: str


def entries_of(
    zones: Mapping[str, str], model: str, tags: Mapping[str, str], at: float
) -> Iterator[Entry]:
    """The first budget's is marked, so that a sum over all budgets counts the call once."""
    for number, (name, zone) in enumerate(zones.items()):
        day, key = day_at(at, zone), to_json([name, not number, model, tags])
        yield Entry(name, day, f"history {day}\t{key}")


def add(records: Records, entry: Entry, charge: Charge, write_offs: int) -> None:
    """Unconfirmed spend counts only until its budget's next write-off."""
    if text := records.get(entry.address):
        *sums, since = json.loads(text)
        sums[-2:] = sums[-2:] if since == write_offs else (0, 0)
    else:
        sums = [0] * 7
        records.set(f"days\t{entry.day}", "1")
    sure, unsure = charge
    new = sure.calls + unsure.calls, sure.input, sure.output, sure.units, sure.unpriced
    added = map(operator.add, sums, (*new, unsure.units, unsure.input + unsure.output))
    records.set(entry.address, to_json([*added, write_offs]))


async def report(
    run: InTransaction, by: Sequence[str], budget: str | None, first: str, last: str
) -> list[dict[str, Any]]:
    """It reads a page at a time, so that neither calls nor other tasks wait long for it."""
    sums = _Sums(by, is_by_budget=budget is not None or "budget" in by)
    prefix = "" if budget is None else f"[{to_json(budget)},"
    for day in sorted(await run(lambda records: records.scan("days"))):
        cursor, seen = "", set[str]()
        while first <= day <= last:
            page = await run(functools.partial(_scan, f"history {day}", prefix, cursor))
            if names := sums.unknown_budgets(page):
                sums.write_offs |= await run(functools.partial(_read_write_offs, names))
            sums.add(day, page, seen)
            if not (cursor := page.cursor):
                break
    return sums.rows()


async def _scan(group: str, prefix: str, cursor: str, records: Records) -> Page:
    return await records.store.scan(group, prefix, cursor)


async def _read_write_offs(names: set[str], records: Records) -> dict[str, int]:
    addresses = dict(zip(names, budget_addresses(names), strict=True))
    await records.load(addresses.values())
    texts = {name: records.get(each) for name, each in addresses.items()}
    return {name: Totals.from_json(text).write_offs if text else 0 for name, text in texts.items()}


class _Sums:
    def __init__(self, by: Sequence[str], *, is_by_budget: bool) -> None:
        self._by, self._is_by_budget = by, is_by_budget
        self.write_offs: dict[str, int] = {}
        # For a key, its budget and its group but for the date. Most keys come again each day.
        self._keys: dict[str, tuple[str, tuple[str | None, ...] | None]] = {}
        self._sums: dict[tuple[str, str], dict[tuple[str | None, ...], list[int]]] = {}
        self._others = [each for each in by if each not in ("day", "month")]

    def unknown_budgets(self, page: Page) -> set[str]:
        new = [key for key in page.keys if key not in self._keys]
        read = json.loads(f"[{','.join(new)}]")
        for key, (name, is_first, model, tags) in zip(new, read, strict=True):
            values = {**tags, "budget": name, "model": model}
            group = tuple(map(values.get, self._others))
            self._keys[key] = name, group if is_first or self._is_by_budget else None
        return {name for name, *_ in read} - self.write_offs.keys()

    def add(self, day: str, page: Page, seen: set[str]) -> None:
        date = day * ("day" in self._by), day[:7] * ("month" in self._by)
        sums, rows = self._sums.setdefault(date, {}), json.loads(f"[{','.join(page.texts)}]")
        for key, row in zip(page.keys, rows, strict=True):
            name, group = self._keys[key]
            if group is None or key in seen:
                continue
            seen.add(key)
            if row.pop() < self.write_offs[name]:
                row[-2:] = 0, 0
            sums[group] = list(map(operator.add, sums[group], row)) if group in sums else row

    def rows(self) -> list[dict[str, Any]]:
        found = []
        for (day, month), sums in self._sums.items():
            for group, amounts in sums.items():
                values = dict(zip(self._others, group, strict=True), day=day, month=month)
                found.append(([values[each] for each in self._by], amounts))
        found.sort(key=lambda each: [value or "" for value in each[0]])
        if not (found or self._by):
            found = [([], [0] * 7)]
        return [dict(zip(self._by, key, strict=True), **_amounts(*each)) for key, each in found]


def _amounts(
    calls: int, input: int, output: int, units: int, unpriced: int, unsure: int, unsure_tokens: int
) -> dict[str, Any]:
    return {
        "usd": to_usd(units),
        "unconfirmed_usd": to_usd(unsure),
        "llm_calls": calls,
        "tokens": input + output,
        "input_tokens": input,
        "output_tokens": output,
        "unconfirmed_tokens": unsure_tokens,
        "unpriced_tokens": unpriced,
    }
