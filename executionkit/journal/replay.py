"""Recording model calls in the journal, and replaying them."""

import asyncio
import dataclasses
import itertools
import sqlite3
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from .. import errors
from .._amounts import LOCK, NOTHING, ONE_CALL, ZERO, Charge, Spend
from .._attachments import text_of
from .._parsing.repair import CANNOT_BE_USED
from ..engine.attempt import Call
from ..engine.budget.reservations import Reservation
from ..engine.place import Origin
from ..engine.provider_info import ProviderInfo
from ..engine.scope import Context
from ..engine.stages import Order, Proceed
from ..engine.tracing import Span
from ..pricing.rates import WorstCase
from ..tools import earlier_schema
from ..types import LLMResponse
from . import format_1, journal_in, queries, spend
from .differences import miss_error, warn_if_nothing_matches
from .entries import Entry, rows_at
from .format import Row, decode_charge, decode_response, digest, encode_response, outline, seal_body
from .hosts import check_host, hosts_of
from .items import other_item
from .owners import note_asker
from .session import note_key, note_rows
from .store import Rows


class CallRecord:
    """One model call's entry in the journal. The URL and the API key are no part of its key.

    Attributes:
        input_bound: The input tokens that it reserved. They are stored for a call in a batch,
            which tells a large item from a spent budget by them.
    """

    input_bound = 0
    _origin: Origin | None = None
    _has_reply = False

    def __init__(self, call: Call) -> None:
        request, providers, context = call.operation.request, call.providers, call.context
        session = journal_in(context)
        assert session
        first, model = providers[0], " | ".join(each.name for each in providers)
        temperature = first.temperature if request.temperature is None else request.temperature
        self._call, self._request, self._context = call, request, context
        self._hosts = hosts_of(each.base_url for each in providers)
        self._max_tokens = request.max_tokens or first.output_limits(request).default
        settings = {
            **request.to_keywords(),
            "temperature": None if temperature is None else float(temperature),
            "max_tokens": self._max_tokens,
            "extra_body": first.extra_body or None,
        }
        forms = [outline(model, request.messages, settings)]
        if request.tools and (tools := list(map(earlier_schema, request.tools))) != request.tools:
            settings["tools"] = tools
            forms.append(outline(model, request.messages, settings))
        self._entry = entry = Entry(session, context.place, *forms)
        is_old = session.store.old_limits is not None
        old_form = format_1.outline(model, request.messages, settings) if is_old else None
        self._rows = entry.look_up(old_form)
        self._key, self._intent, self._cost = entry.key, spend.NONE, NOTHING
        if request.tools:
            note_asker(entry)
            said = list(itertools.islice(filter(_is_from_user, reversed(request.messages)), 2))
            task, caller = digest([entry.place.names, said[:1]]), digest(entry.place.names)
            self._origin = Origin(
                entry.path, entry.place.home, entry.identity, task, caller, len(said) > 1
            )

    @property
    def key(self) -> str:
        return self._entry.key.hex()

    def give_back(self) -> None:
        self._entry.give_back()

    async def is_past(self, line: Mapping[str, Any]) -> bool:
        """Whether a reply has been stored since a line was sent for this call."""
        has_reply = any("value" in row.body for row in await self._rows)
        return has_reply and not line["has_reply"]

    def look_up_again(self) -> None:
        """A vendor batch may have been collected since the first time."""
        first, key = self._rows, self._entry.key
        latest = self._entry.session.read(lambda db: queries.get(db, key))

        async def rows() -> list[Row]:
            return [row for row in (await latest, *await first) if row]

        self._rows = rows()

    def look_ups_done(self) -> Awaitable[None]:
        return self._entry.session.read(lambda db: None)  # Reads end in the order begun.

    async def replay(self, hold: Reservation | None = None) -> LLMResponse | None:
        """The recorded reply, charged and traced, or `None` if the call is to be sent."""
        if (row := await self._choose(await self._rows)) is None:
            return None
        await check_host(self._entry.session, row, self._hosts)
        charge = await charge_replay(row, self._context, hold)
        if "error" in row.body:
            kind = getattr(errors, row.body["error"], None)
            known = isinstance(kind, type) and issubclass(kind, errors.LLMError)
            kind = kind if kind and known else errors.LLMError
            raise kind("This call failed when it was recorded.", status=row.body["status"])
        self._key, self.input_bound = row.key, row.body.get("input_bound", 0)
        for item in self._entry.place.items:
            item.replies[row.key] = row.number, row.is_format_1
        response, span = decode_response(row.body["value"]), Span(self._context)
        last_old_reply = self._entry.session.last_old_reply
        last_old_reply.pop(self._entry.path, None)
        if self._request.tools and row.is_before_format_3:
            last_old_reply[self._entry.path] = row.number
        if len(providers := self._call.providers) == 1:  # Else it is not known whose count this is.
            self._call.operation.note_counts(providers[0], response)
        about = {**ProviderInfo(self._call.provider).describe(), "attempt": 1, "replayed": True}
        await span.emit("llm_call_start", about, {"messages": tuple(self._request.messages)})
        if deltas := self._call.deltas(span):
            await deltas.finish(response)
        cost = charge.to_usage(replayed=charge.to_usage())
        about.update(cost=cost, duration=0.0, waited=0.0, finish_reason=response.finish_reason)
        await span.emit("llm_call_end", about, {"response": response})
        return self.mark(response)

    async def _choose(self, rows: Sequence[Row]) -> Row | None:
        entry = self._entry
        if not rows and (reused := await reuse_reply(entry)):
            rows = [reused]
        if not rows:
            await warn_if_nothing_matches(entry)
            return None
        entry.session.unmatched = None
        row = next((each for each in rows if "value" in each.body), None)
        if row is None:
            return rows[0] if entry.session.replay_only else None
        self._has_reply = True
        if any(row.key in item.stale for item in entry.place.items):
            return None
        if row.body["value"]["finish_reason"] not in ("length", "max_tokens"):
            return row
        if self._max_tokens <= (row.body["request"] if row.is_format_1 else row.body)["max_tokens"]:
            return row
        # A tool loop goes on after a cut call. With another reply, it would run its tools again.
        has_gone_on = row.body["value"]["tool_calls"] and await entry.session.read(
            lambda db: any(queries.tools_after(db, row.number, entry.path, self._origin))
        )
        return row if has_gone_on else None

    async def check_may_send(self) -> None:
        if self._entry.session.replay_only:
            last = text_of(self._request.messages[-1])
            raise await miss_error(self._entry, f"the request that ends {last[-80:]!r}")

    def to_line(self, worst: Spend, max_tokens: int) -> dict[str, Any]:
        """What is stored of a call in a vendor batch, so that any run can record its reply."""
        self.input_bound = worst.input
        return {**self._entry.begin_work(), **self._facts(max_tokens), "worst": worst}

    def add_cost(self, charge: Charge) -> None:
        self._cost = self._cost.plus(charge)

    def _facts(self, max_tokens: int) -> dict[str, Any]:
        is_in_batch = Order.BATCH_ITEM in self._context.stages
        bound = {"input_bound": self.input_bound} if is_in_batch else {}
        return {
            "max_tokens": max_tokens,
            "has_reply": self._has_reply,
            "spent": self._cost,
            **bound,
            **({"hosts": self._hosts} if self._hosts else {}),
        }

    async def store_intent(self, model: str, worst: Spend) -> None:
        await self.check_may_send()  # Only now, so that a budget stops a replay as it did the run.
        self._entry.session.last_old_reply.pop(self._entry.path, None)
        self.input_bound = worst.input
        self._intent = spend.of_attempt(model, Charge(ONE_CALL, worst.minus(ONE_CALL)))
        await self._entry.write(None, begun=self._intent)

    def store_outcome(
        self, charge: Charge, result: LLMResponse | None, error: BaseException | None
    ) -> Awaitable[None] | None:
        if not self._intent:
            return None
        [model] = intent = self._intent
        body = _body_of(self._facts(self._max_tokens), result or error, charge)
        self._intent, self._cost = spend.NONE, self._cost.plus(charge)
        return self._entry.write(body, result, ended=intent, cost=spend.of_attempt(model, charge))

    def mark(self, result: LLMResponse) -> LLMResponse:
        if not result.tool_calls:
            return result
        return dataclasses.replace(result, _record=(self._key.hex(), self._origin))


async def replay_or_record(
    call: Call,
    proceed: Proceed[LLMResponse],
    replay: Callable[[CallRecord], Awaitable[LLMResponse | None]] = CallRecord.replay,
) -> LLMResponse:
    """The stage at `Order.JOURNAL`. It gives the recorded reply, or has the attempts recorded."""
    call.record = record = CallRecord(call)
    try:
        if reply := await replay(record):
            call.replayed_input = record.input_bound
            return reply
        return await proceed()
    except BaseException:
        if call.caller_retries:
            record.give_back()
        raise


async def has_reply(call: Call) -> bool:
    """Whether the journal has a reply for a call, which is not counted as having been made."""
    session, place = journal_in(call.context), call.context.place
    assert session
    context = call.context._replace(place=session.on_trial(place, {}))
    rows = await CallRecord(dataclasses.replace(call, context=context))._rows
    return any("value" in row.body for row in rows)


def _is_from_user(message: dict[str, Any]) -> bool:
    return message["role"] == "user" and not text_of(message).startswith(CANNOT_BE_USED)


def _body_of(facts: Mapping[str, Any], outcome: object, charge: Charge) -> dict[str, Any] | None:
    cost = decode_charge(facts["spent"]).plus(charge)
    if isinstance(outcome, LLMResponse):
        kept = ["hosts", "input_bound", *(["max_tokens"] if outcome.was_truncated else [])]
        more = {name: facts[name] for name in kept if name in facts}
        return {"value": encode_response(outcome), "cost": cost, **more}
    if isinstance(outcome, errors.LLMError) and not facts["has_reply"]:
        # Only a strict replay uses this. The message is left out: it might quote a key.
        return {"error": type(outcome).__name__, "status": outcome.status, "cost": cost}
    return None


def rows_for_line(line: Mapping[str, Any], outcome: object, charge: Charge) -> Rows:
    body = _body_of(line, outcome, charge)
    return rows_at(line, body) if body else {}


def inner_reservation(need: Spend, context: Context) -> Reservation:
    """For the scopes inside the journal's own, which has all recorded spend already."""
    budgets, session = context.budgets, journal_in(context)
    outside = itertools.dropwhile(lambda each: each._journal is not session, budgets.scopes)
    spared = {each._account for each in outside}
    spared |= {each._account for each in budgets.scopes if each._journal}
    accounts = [account for account in budgets.accounts if account not in spared]
    caps = [cap for cap in budgets.caps if cap.account not in spared]
    worst, loop = WorstCase(need, ZERO, 0), asyncio.get_running_loop()
    return Reservation(worst, accounts, caps, loop, context.waits.blocked_loops, budgets.priority)


async def charge_replay(row: Row, context: Context, hold: Reservation | None = None) -> Charge:
    """Count a recorded cost in the scopes inside the journal's own.

    It must fit the caps there, as it had to when it was paid for, unless `hold` has room for it.
    """
    session = journal_in(context)
    assert session
    session.replays += 1
    charge, paid = decode_charge(row.body["cost"]), NOTHING
    if any(item.stale and row.key in item.charged for item in context.place.items):
        return charge  # The item is running for a second time, and its first time counted this.
    reservation = hold or inner_reservation(charge.total(), context)
    try:
        if not hold and reservation.try_acquire():
            await reservation.acquire()
        paid = charge
    finally:
        reservation.settle(paid)
    with LOCK:
        for account in reservation._accounts:
            account.replayed = account.replayed.plus(charge)
    for item in context.place.items:
        item.charged.add(row.key)
    return charge


_SPARE_PAGE = 64
# The replies that `reuse_reply` may give. The table is on disk, so that memory stays constant. A
# row leaves it once it is found to be taken.
_CREATE_SPARE = (
    "CREATE TEMP TABLE IF NOT EXISTS spare (run TEXT, messages TEXT, path TEXT, key BLOB, "
    "PRIMARY KEY (run, messages, path, key)) WITHOUT ROWID"
)
_FILL_SPARE = """
    INSERT INTO spare SELECT ?, messages, path, key FROM (
        SELECT path, key, CASE WHEN json_valid(substr(body, 9))
            THEN json_extract(substr(body, 9), '$.request.messages') END AS messages
        FROM entries WHERE path GLOB '/*.*'
    ) WHERE messages IS NOT NULL
"""
_SELECT_SPARE = """
    SELECT path, key FROM spare WHERE run = ? AND messages = ? AND (path, key) > (?, ?)
    ORDER BY path, key LIMIT ?
"""
_DELETE_SPARE = "DELETE FROM spare WHERE run = ? AND messages = ? AND path = ? AND key = ?"


async def reuse_reply(entry: Entry) -> Row | None:
    """For a request that was not found: the reply to an equal one of an item that left the batch.

    An item is known by its whole content, so a change to a column that no prompt uses makes it new.
    A reply that is given stays this entry's.
    """
    session = entry.session
    if not (entry.place.items and session.is_resuming):
        return None
    run, messages = session.run, entry.request["messages"]
    last: tuple[str, bytes] = "", b""

    def next_page(db: sqlite3.Connection) -> list[tuple[str, bytes]]:
        if not session.has_listed_replies:
            db.execute(_CREATE_SPARE)
            db.execute(_FILL_SPARE, [run])
            session.has_listed_replies = True
        return db.execute(_SELECT_SPARE, [run, messages, *last, _SPARE_PAGE]).fetchall()

    def take(db: sqlite3.Connection) -> tuple[Row | None, Row | None]:
        if not db.execute(_DELETE_SPARE, [run, messages, *last]).rowcount:
            return None, None  # Another item has been quicker.
        return queries.get(db, last[1]), queries.get(db, _reuse_note_key(last[1]))

    while page := await session.read(next_page):
        for last in page:
            path, key = last
            if not (_is_same_step(entry, path) and key == entry.key_at(path)):
                continue
            taken: tuple[Row | None, Row | None] = await session.read(take)
            row, note = taken
            if not (row and row.key == key and "value" in row.body):
                continue
            if await _is_present(entry, path) or (
                note and await _is_present(entry, note.body["path"])
            ):
                continue
            if not session.replay_only:
                link = seal_body({"request": entry.request, "same_as": key.hex()})
                rows = note_rows(_reuse_note_key(key), {"path": entry.path})
                session.store.write({**rows, entry.key: (entry.path, link)})
            return row
    return None


def _is_same_step(entry: Entry, path: str) -> bool:
    """Whether `path` is the entry's own path, but in another item."""
    if (other := other_item(entry.place, path)) is None:
        return False
    item, branch = other
    parent = item.batch.path
    return path == f"{parent}/{branch}{entry.path.removeprefix(f'{parent}/{item.branch}')}"


async def _is_present(entry: Entry, path: str) -> bool:
    other = other_item(entry.place, path)
    return other is None or await other[0].batch.has(other[1])


def _reuse_note_key(key: bytes) -> bytes:
    """The note says which item last took the reply under `key`."""
    return note_key(f"reused {key.hex()}")
