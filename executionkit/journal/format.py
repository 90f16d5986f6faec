"""The journal's file format. Stored data must keep opening: change nothing here without a new
`VERSION`, a migration, and a fixture that an earlier release wrote.

SQLite's `user_version` is the format. Each JSON value follows its CRC-32, written as 8 hex digits.
`spend.total` maps each model to a charge, as `decode_charge` reads it. Each body in `entries` has
`"v": 3`. The row's `path` says what else the body has:

- A branch's path: A call, tool run or approval. It has the digests of its `request`. Once it has
  ended, it has its `cost`, and either its `value` or the type of its `error` and its `status`. A
  call also has its providers' `hosts`, its `max_tokens` if the reply was cut, and in a batch its
  `input_bound`. A tool run or an approval has digests of its `owner` and its `task`. A tool run
  also has the time when it `began`, a digest of its arguments `as_read`, and any `resolution` or
  `idempotent` mark. A body with `same_as` points to another entry's key.
- `#`: A note, which the module that calls `write_note` or `note_rows` defines. The note for an open
  vendor batch has its `lines`. Each line has its call's `key`, `path`, `request` and `worst` case,
  and any `leases` on shared budgets.
- `#results DIGEST`: The digest of a tool's `result` that a caller with no name got.
- `#batches`: An open vendor `batch`, with the fields of `StoredBatch`.

A row of format 2 has the same fields, but a tool loop made its requests by other rules, which
`patterns.react_loop._recorded` keeps to while it replays such rows. `format_1` describes the first
format. Opening an earlier file for writing marks it as format 3, and leaves its rows as they are.
"""

import hashlib
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._amounts import ZERO, Charge, Spend
from .._util.frozen import plain
from ..types import LLMResponse, ToolCall

VERSION = 3
APPLICATION_ID = int.from_bytes(b"EKIT")

SCHEMA = (
    # One row: all spend, with calls in flight at their worst case. That is their stored intent.
    "CREATE TABLE spend (total TEXT NOT NULL)",
    # A call, tool run, approval or note. A tool that has begun and not ended has no `value`.
    "CREATE TABLE entries (key BLOB NOT NULL UNIQUE, path TEXT NOT NULL, body TEXT NOT NULL)",
)
UPGRADE = ("CREATE INDEX IF NOT EXISTS paths ON entries (path)", f"PRAGMA user_version = {VERSION}")
NOTE_PATH = "#"  # A note is a row that is no call, tool run or approval.

# These change what a request costs, or how its reply comes, but not the reply.
_NOT_IN_KEY = {"max_tokens", "service_tier", "stream_options"}
_NOT_IN_KEY |= {"cache_control", "prompt_cache_key", "prompt_cache_retention"}
_SHOWN_MESSAGES = 4  # At each end of a conversation, this many have a digest of their own.

_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=repr)
_COMPACT = json.JSONEncoder(separators=(",", ":"), default=str)


class Row(NamedTuple):
    """A stored entry. One that was written later has a higher `number`."""

    key: bytes
    number: int
    body: dict[str, Any]

    @property
    def is_format_1(self) -> bool:
        return "v" not in self.body

    @property
    def is_before_format_3(self) -> bool:
        return bool(self.body.get("v", 1) < 3)


def digest(value: object) -> str:
    return hashlib.blake2b(_CANONICAL.encode(plain(value)).encode(), digest_size=16).hexdigest()


def entry_key(path: str, identity: str, occurrence: int) -> bytes:
    return hashlib.blake2b(f"{path} {identity} {occurrence}".encode(), digest_size=16).digest()


def outline(
    model: str, messages: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """What decides a reply, as digests: enough to tell which part differs, and nothing private."""
    settings = {name: value for name, value in settings.items() if name not in _NOT_IN_KEY}
    extra = (settings.get("extra_body") or {}).items()
    settings["extra_body"] = {
        name: value for name, value in extra if name not in _NOT_IN_KEY
    } or None
    settings["tools"] = [_unmarked(each) for each in settings.get("tools") or ()] or None
    messages = [_unmarked(each) for each in messages]
    shown = {f"message {at}": digest(messages[at]) for at in shown_indexes(len(messages))}
    return {
        **outline_of_settings(settings),
        **shown,
        "kind": "call",
        "model": model,
        "messages": digest(messages),
    }


def shown_indexes(count: int) -> list[int]:
    return sorted({*range(count)[:_SHOWN_MESSAGES], *range(count)[-_SHOWN_MESSAGES:]})


def outline_of_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value if isinstance(value, int | float) else digest(value)
        for name, value in settings.items()
        if value is not None
    }


def _unmarked(part: Any) -> Any:
    """A message or a tool without its cache marks. One text part is the same as plain text."""
    if not isinstance(part, Mapping):
        return part
    kept = {name: value for name, value in part.items() if name != "cache_control"}
    if isinstance(kept.get("content"), list | tuple):
        kept["content"] = parts = [_unmarked(each) for each in kept["content"]]
        match parts:
            case [{"type": "text", "text": text, **others}] if not others:
                kept["content"] = text
    return kept


def seal(value: object) -> str:
    """JSON behind a checksum. SQLite does not notice a changed byte inside a value."""
    text = _COMPACT.encode(value)
    return f"{zlib.crc32(text.encode()):08x}{text}"


def seal_body(body: Mapping[str, Any]) -> str:
    return seal({"v": VERSION, **body})


def verify(sealed: object) -> str:
    if not isinstance(sealed, str) or sealed[:8] != f"{zlib.crc32(sealed[8:].encode()):08x}":
        raise ValueError("a record fails its checksum")
    return sealed[8:]


def unseal(sealed: object) -> Any:
    return json.loads(verify(sealed))


def decode_charge(stored: Sequence[Sequence[int]]) -> Charge:
    """Confirmed, then unconfirmed; each is calls, input, output, cached, 1e-18 $, unpriced.

    A seventh number, if there is one, is the reasoning tokens.
    """
    return Charge(Spend(*stored[0]), Spend(*stored[1]) if any(stored[1]) else ZERO)


def encode_response(response: LLMResponse) -> Any:
    calls = [vars(call) for call in response.tool_calls]
    names = ("content", "finish_reason", "usage", "reasoning", "echo", "logprobs")
    stored = plain({**{name: getattr(response, name) for name in names}, "tool_calls": calls})
    return {**stored, "_vectors": response._vectors} if response._vectors else stored


def decode_response(stored: Mapping[str, Any]) -> LLMResponse:
    calls = [ToolCall(**call) for call in stored["tool_calls"]]
    return LLMResponse(**{**stored, "tool_calls": calls})
