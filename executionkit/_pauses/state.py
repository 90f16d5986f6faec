"""A run's state, and its form as JSON data.

Format 2 has `version`, the fields of `State`, and a `checksum` of all the rest. `spent` is in the
journal's form, with the numbers as text. Format 1 has no `spent`, `in_doubt`, `id` or `checksum`.
"""

import dataclasses
import functools
import itertools
import json
import os
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar, cast

from .._amounts import Account, Charge, Spend
from .._util.checks import check_type
from .._util.frozen import plain, to_data
from .._util.process import after_fork
from ..approval import DEFER, Answer, ApprovalDecision, ApprovalRequest
from ..engine.budget.shared import JointBudget
from ..engine.scope import CONTEXT
from ..errors import ApprovalPendingError, ExecutionKitError
from ..journal import journal_in

T = TypeVar("T")
Decisions: TypeAlias = Mapping[str, Answer]

VERSION = 2
_FIELDS_OF_1 = ("names", "tasks", "records", "approvals", "decided")
_USED = (
    "This state has already been resumed, and its tools would run twice. If that resume ended in "
    "an error, go on from that error's .state."
)
# The class of each kind of record, by how the name of its part begins.
_KINDS: dict[str, type[Any]] = {}


class CappedRun(Protocol):
    def _count_earlier(self, spent: Charge) -> Account:
        """Count what the run spent before a pause. Returns the account of the whole run."""


class ResumeError(ExecutionKitError, ValueError):
    """A state cannot be resumed, or not by this code. A tool that raises this ends its loop."""


def record_of(name: str) -> Callable[[type[T]], type[T]]:
    """Declare the record of the parts whose names begin with `name`.

    Its `check` method raises `LookupError`, `TypeError` or `ValueError` if it is damaged.
    """

    def declare(kind: type[T]) -> type[T]:
        _KINDS[name] = kind
        return kind

    return declare


@dataclass
class Approval:
    """A tool call whose approval was deferred. `approved` is `None` until it is decided.

    Attributes:
        id: Its key in `decisions`. It is given when the run stops, and then never changes.
        shown: The arguments as the tool reads them, if the model wrote them in another form.
        place: Under a journal, a digest of where in the run it was asked for, and by whom.
    """

    tool: str
    arguments: dict[str, Any]
    tool_call_id: str
    id: str | None = None
    approved: bool | None = None
    reason: str = ""
    shown: dict[str, Any] | None = None
    place: str | None = None

    def to_request(self) -> ApprovalRequest:
        details = {"arguments": plain(self.arguments), "tool_call_id": self.id or self.tool_call_id}
        request = ApprovalRequest("tool_call", self.tool, details)
        request = request._showing(arguments=plain(self.shown)) if self.shown else request
        request._set("id", self.place)
        return request


@dataclass
class State:
    """All that one run has done.

    Attributes:
        names: What runs at each position, such as "agent 'bea'".
        tasks: A digest of the task that a user's code gave it.
        records: Each part's record, by position.
        approvals: By the position of the tool call, until that has its result.
        decided: Every decision so far, by id, so that no later call gets the same id.
        spent: What each part has spent, by position.
        in_doubt: The name and the arguments of each tool call that may have run.
        id: It is spent when a tool starts, and a state that is stored after that gets a new one.
    """

    names: dict[str, str] = field(default_factory=dict)
    tasks: dict[str, str] = field(default_factory=dict)
    records: dict[str, Any] = field(default_factory=dict)
    approvals: dict[str, Approval] = field(default_factory=dict)
    decided: dict[str, bool] = field(default_factory=dict)
    spent: dict[str, tuple[Spend, Spend]] = field(default_factory=dict)
    in_doubt: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    id: str = ""

    def __post_init__(self) -> None:
        self.accounts: dict[str, Account] = {}  # Those that `spent` is read from.
        self._use: Use | None = None

    @classmethod
    def from_data(cls, data: object) -> Self:
        """Check all of it now, so that no tool runs for a state that is damaged."""
        if not isinstance(data, Mapping):
            raise TypeError(
                f"resume takes the .state of an error, and this {type(data).__name__} is not one. "
                "If it was stored as text, pass json.loads(text)."
            )
        if (version := data.get("version", VERSION)) not in (1, VERSION):
            raise ResumeError(
                f"This state has format {version!r:.20}, and this release reads up to {VERSION}. "
                "Upgrade executionkit to resume it."
            )
        fields = [each.name for each in dataclasses.fields(cls)]
        needed = _FIELDS_OF_1 if version == 1 else (*fields, "checksum")
        if missing := [name for name in ("version", *needed) if name not in data]:
            raise damaged(f"{missing[0]} is missing")
        try:
            state, checksum = _read_as(cls, plain(data)), _checksum(data)
        except RecursionError:
            raise damaged("it is nested too deeply") from None
        state._read_records()
        if data.get("checksum", checksum) != checksum:
            raise damaged("it has been changed")
        state.id = state.id or checksum  # Format 1 has no id.
        state._use = Use(state.id)
        if not state._use.is_allowed():
            raise ResumeError(_USED)
        return state

    def _read_records(self) -> None:
        if "/0" not in self.records or self.names.keys() != self.records.keys():
            raise damaged("its names and its records do not match")
        for position, name in self.names.items():
            if known := [start for start in _KINDS if name.startswith(start)]:
                kind = _KINDS[max(known, key=len)]
                self.records[position] = record = _read_as(kind, self.records[position])
                try:
                    record.check()
                except (LookupError, TypeError, ValueError) as error:
                    raise damaged(f"in {name:.80}, {error!r:.200}") from None
        for position, approval in self.approvals.items():
            loop, _, index = position.rpartition("/call ")
            calls = dict(enumerate(getattr(self.records.get(loop), "calls", ())))
            call = calls.get(int(index)) if index.isdecimal() else None
            if call is None or call.name != approval.tool or approval.id is None:
                raise damaged(f"the approval of {approval.tool!r:.80} belongs to no call")

    def to_data(self) -> dict[str, Any]:
        self._give_ids()
        data = {"version": VERSION, **to_data(self)}
        if self._use is None or self._use.is_spent:
            data["id"] = os.urandom(16).hex()
        spent = {**self.spent, **{at: each.settled for at, each in self.accounts.items()}}
        # As text, since JavaScript and some databases round a number of this size.
        data["spent"] = {at: [list(map(str, n)) for n in each] for at, each in spent.items()}
        return {**data, "checksum": _checksum(data)}

    def keep_spend(self, position: str, run: CappedRun) -> None:
        while position in self.accounts:  # Guards may be nested.
            position += "/inner"
        self.accounts[position] = run._count_earlier(Charge(*self.spent.get(position, ())))

    def note_doubt(self, name: str, arguments: dict[str, Any]) -> None:
        if (name, arguments) not in self.in_doubt:
            self.in_doubt.append((name, arguments))

    async def use(self) -> None:
        """Await this before a tool starts."""
        if self._use and not await self._use.spend():
            raise ResumeError(_USED)

    def end_use(self) -> None:
        if self._use:
            self._use.end()

    @property
    def waiting(self) -> list[Approval]:
        return [each for _, each in sorted(self.approvals.items()) if each.approved is None]

    def decide(self, decisions: Decisions) -> None:
        """A decision that an earlier resume took may be repeated, and changes nothing."""
        check_type("decisions", decisions, Mapping, optional=False)
        waiting = {each.id: each for each in self.waiting}
        for key, answer in decisions.items():
            if key not in waiting and key not in self.decided:
                raise ResumeError(
                    f"No call with the id {key!r:.80} waits in this state, so nothing was run. "
                    f"Those that wait are {list(waiting)}."
                )
            if answer is DEFER:
                continue
            if not isinstance(answer, bool | ApprovalDecision):
                raise TypeError(
                    f"The decision on {key!r} must be True, False or an ApprovalDecision, not "
                    f"{type(answer).__name__}."
                )
            if self.decided.setdefault(key, bool(answer)) != bool(answer):
                raise ResumeError(f"{key!r} has been decided the other way. Leave it out.")
            if approval := waiting.get(key):
                approval.approved, approval.reason = bool(answer), getattr(answer, "reason", "")

    def forget(self, position: str) -> None:
        """Drop all that is at a position, or beneath it."""
        tables = self.names, self.tasks, self.records, self.approvals, self.spent, self.accounts
        for table in tables:
            for key in [key for key in list(table) if f"{key}/".startswith(f"{position}/")]:
                del table[key]

    def attach_to(self, error: BaseException) -> None:
        if not isinstance(getattr(error, "state", None), dict | None):
            return  # It has its own use for the name.
        vars(error)["state"] = self.to_data()
        if isinstance(error, ApprovalPendingError) and (waiting := self.waiting):
            error.requests = tuple(each.to_request() for each in waiting)
            calls = ", ".join(f"{each.tool} (id {each.id!r})" for each in waiting)
            error.args = (
                f"Waiting for approval: {calls}. Store this error's .state, and go on with "
                "resume=state and decisions={id: True or False}.",
            )

    def _give_ids(self) -> None:
        """If two calls have one id, both get a new one, so that no decision can reach both."""
        new = [each for each in self.waiting if each.id is None]
        taken = {*self.decided, *(each.id for each in self.approvals.values())}
        wanted = Counter(each.tool_call_id for each in new)
        for each in new:
            key = each.tool_call_id
            if key in taken or wanted[key] > 1:
                numbered = (f"{key}-{number}" for number in itertools.count(1))
                key = next(n for n in numbered if n not in taken and n not in wanted)
            each.id = key
            taken.add(key)


@functools.cache
def _adapter(kind: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(kind)


def _read_as(kind: type[T], data: object) -> T:
    import pydantic

    try:
        return cast(T, _adapter(cast(Any, kind)).validate_python(data))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise damaged(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _checksum(data: Mapping[str, Any]) -> str:
    """It does not change if a store reorders the keys, or writes 1.0 as 1."""
    import hashlib

    text = json.dumps({k: v for k, v in plain(data).items() if k != "checksum"}, default=repr)
    alike = json.loads(text, parse_float=lambda n: int(x) if (x := float(n)).is_integer() else x)
    return hashlib.blake2b(json.dumps(alike, sort_keys=True).encode(), digest_size=16).hexdigest()


def damaged(fault: str) -> ResumeError:
    return ResumeError(f"This state is damaged ({fault}). Pass it as the error gave it.")


class _User(NamedTuple):
    """Where a state was used. Its journal has the tool runs, and replays them to this caller."""

    caller: tuple[object, ...] | None  # `None` with no journal.
    run: str | None


_USERS: dict[str, _User] = {}
_UNDER_WAY: set[str] = set()
_LOCK = threading.Lock()
after_fork(_UNDER_WAY.clear)


class Use:
    """One resume of a state. A state can be used once: its id is spent when a tool starts.

    Attributes:
        is_spent: Whether this resume has started a tool.
    """

    def __init__(self, state_id: str) -> None:
        context = CONTEXT.get()
        self._id, self._journal, self.is_spent = state_id, journal_in(context), False
        self._caller = context.place.path, context.place.names
        self._user, self._budgets = _User(None, None), context.budgets.shared
        self._token = secrets.token_hex(8)  # With no journal, a ledger knows this resume by it.
        if self._journal:
            self._user = _User((self._journal.store.path, *self._caller), self._journal.run)

    def is_allowed(self) -> bool:
        """A later run on the same journal may use it again, since that repeats nothing."""
        if (earlier := _USERS.get(self._id)) is None:
            return True
        is_rerun = earlier.caller == self._user.caller and earlier.run != self._user.run
        return is_rerun and self._id not in _UNDER_WAY

    async def spend(self) -> bool:
        """Whether a tool may start."""
        if not (
            self.is_spent
            or (await self._is_allowed_by_ledgers() and await self._is_allowed_by_journal())
        ):
            return False
        with _LOCK:
            if not self.is_spent:
                if not self.is_allowed():
                    return False
                _USERS[self._id], self.is_spent = self._user, True
                _UNDER_WAY.add(self._id)
        return True

    def end(self) -> None:
        if self.is_spent:
            _UNDER_WAY.discard(self._id)

    async def _is_allowed_by_ledgers(self) -> bool:
        stores = {each._store: each for each in self._budgets if isinstance(each, JointBudget)}
        if not (stores and self.is_allowed()):
            return not stores
        from ..journal.format import digest

        user = digest(list(map(str, self._user.caller))) if self._user.caller else self._token
        return all([await each._use_once(f"state {self._id}", user) for each in stores.values()])

    async def _is_allowed_by_journal(self) -> bool:
        if self._journal is None:
            return True
        from ..journal.format import digest

        name, caller = f"state {self._id}", digest(self._caller)
        if note := await self._journal.read_note(name):
            return bool(note["caller"] == caller)
        if self.is_allowed():
            self._journal.write_note(name, caller=caller)
        return True
