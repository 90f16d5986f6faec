"""How far a conversation is trimmed, kept in the conversation so that later turns go on from it.

This is a stored format. The message that was last when the trimming changed has one more key,
`executionkit_history`. Its value has a `version`, which is 1, the fields of `Trimming` that are in
`_FIELDS`, and these:

- `summary`: The text of the message that stands for those dropped, or null.
- `checksum`: `Transcript.checksum` of the `skipped` messages. If they have been edited since, the
  value is dropped.
- `limits`: The model and the limits under which `overflow` and `density` were found.
"""

from typing import Any

from ..._attachments import text_of
from ..._request import TRIMMING_KEY, without_trimming
from ..._util.frozen import plain
from ...engine.messages import user_message
from ._record import Trimming
from ._window import Transcript

VERSION = 1
_KEPT = 2  # Summaries. With the one before the latest, a turn can be undone at little cost.
_FIELDS: dict[str, tuple[type, ...]] = {
    "skipped": (int,),
    "shortened": (int,),
    "has_gap": (bool,),
    "is_unseen": (bool,),
    "density": (int,),
    "overflow": (int, type(None)),
}


def store_trimming(said: Transcript, done: Trimming, limits: str) -> None:
    value = {name: getattr(done, name) for name in _FIELDS}
    value["summary"] = text_of(done.summary[0]) if done.summary else None
    value |= {"version": VERSION, "checksum": said.checksum(done.skipped), "limits": limits}
    said.messages[-1] = {**said.messages[-1], TRIMMING_KEY: value}


def stored_trimmings(said: Transcript, limits: str) -> list[Trimming]:
    """Those that `prune_trimmings` leaves, latest first."""
    return [_read(value, limits) for value in reversed(prune_trimmings(said))]


def prune_trimmings(said: Transcript) -> list[dict[str, Any]]:
    """Remove the values that no longer hold or are of no more use, and return the others."""
    values = {
        at: plain(said[at][TRIMMING_KEY]) for at in range(len(said)) if TRIMMING_KEY in said[at]
    }
    holding = [at for at, value in values.items() if _holds(value, said, at)]
    summaries = (at for at in holding if values[at]["summary"] and not values[at]["is_unseen"])
    kept = {*holding[-1:], *sorted(summaries, key=lambda at: values[at]["skipped"])[-_KEPT:]}
    for at in values.keys() - kept:
        said.messages[said.head + at] = without_trimming(said[at])
    return [values[at] for at in sorted(kept)]


def _read(value: dict[str, Any], limits: str) -> Trimming:
    done = Trimming(**{name: value[name] for name in _FIELDS})
    done.summary = [user_message(value["summary"])] if value["summary"] else []
    if value.get("limits") != limits:
        done.overflow, done.density = None, Trimming.density
    return done


def _holds(value: Any, said: Transcript, at: int) -> bool:
    """A turn that failed leaves its value on the message before its own."""
    kinds = {**_FIELDS, "summary": (str, type(None))}
    if not isinstance(value, dict) or value.get("version") != VERSION:
        return False
    if not all(name in value and type(value[name]) in kinds[name] for name in kinds):
        return False
    start = value["skipped"]
    if not (0 <= start <= at + 1 and 0 <= value["shortened"] <= at + 1 and value["density"] > 0):
        return False
    parts_a_call = start < len(said) and said[start]["role"] == "tool"
    return not parts_a_call and value.get("checksum") == said.checksum(start)
