"""How far a conversation is trimmed, kept in the conversation so that a later turn goes on from it.

This is a stored format. The message that was last when the trimming changed has one more key,
`executionkit_history`. Its value has a `version`, which is 1, the fields of `Trimming` that are in
`_FIELDS`, and these:

- `checksum`: The CRC-32 of the `skipped` messages that follow the system messages. If they have
  been edited since, the value is ignored.
- `limits`: The model and the limits under which `fits` and `density` were found.
"""

import json
import zlib
from collections.abc import Iterator, Sequence

from ..._attachments import text_of
from ..._util.frozen import plain
from ...engine.messages import TRIMMING_KEY, user_message
from ._record import Trimming
from ._window import Message

VERSION = 1
_FIELDS: dict[str, tuple[type, ...]] = {
    "skipped": (int,),
    "shortened": (int,),
    "unsummarized": (int,),
    "density": (int,),
    "fits": (int, type(None)),
    "is_format_2": (bool,),
}


def store_trimming(done: Trimming, messages: list[Message], head: int, limits: str) -> None:
    *_, checksum = _checksums(messages[head : head + done.skipped])
    value = {name: getattr(done, name) for name in _FIELDS}
    value["summary"] = text_of(done.summary[0]) if done.summary else None
    value |= {"version": VERSION, "checksum": checksum, "limits": limits}
    messages[-1] = {**messages[-1], TRIMMING_KEY: value}


def stored_trimmings(said: Sequence[Message], limits: str) -> Iterator[Trimming]:
    """Those that still hold, latest first. `said` is a conversation without its system messages."""
    holders = [at for at, each in enumerate(said) if TRIMMING_KEY in each]
    checksums = list(_checksums(said[: max(holders, default=0)]))
    for at in reversed(holders):
        value = plain(said[at][TRIMMING_KEY])
        if _is_sound(value, at) and value.get("checksum") == checksums[value["skipped"]]:
            found = Trimming(**{name: value[name] for name in _FIELDS})
            found.summary = [user_message(value["summary"])] if value["summary"] else []
            if value.get("limits") != limits:
                found.fits, found.density = None, Trimming.density
            if said[found.skipped]["role"] != "tool":
                yield found


def without_trimming(message: Message) -> Message:
    return {name: each for name, each in message.items() if name != TRIMMING_KEY}


def _is_sound(value: object, at: int) -> bool:
    if not isinstance(value, dict) or value.get("version") != VERSION:
        return False
    kinds = {**_FIELDS, "summary": (str, type(None))}
    if not all(name in value and type(value[name]) in kinds[name] for name in kinds):
        return False
    return bool(
        0 <= value["skipped"] <= at and 0 <= value["shortened"] <= at and value["density"] > 0
    )


def _checksums(messages: Sequence[Message]) -> Iterator[int]:
    """Of none of them, of the first, and so on. A store may reorder keys, or leave out nulls."""
    yield (checksum := 0)
    for each in messages:
        said = each["role"], each.get("content") or "", each.get("tool_calls") or ()
        text = json.dumps(plain(said), sort_keys=True, default=str)
        yield (checksum := zlib.crc32(text.encode(), checksum))
