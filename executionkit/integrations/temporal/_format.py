"""Outcomes and errors as JSON. Histories must keep opening: add keys here, and change none.

An item or an outcome travels as JSON *text* inside its payload, so that no data converter can
reorder its keys or alter its numbers. Version 1 stores these:

- `executionkit.job.v1` is a workflow with the job's id. Its memo `executionkit` has `version`,
  `total`, `tally`, `parts` and `parts_id`.
- `executionkit.part.v1` is a workflow with the id `PARTS_ID/NUMBER`. Its argument has `items`, each
  as JSON text, and the index of the `first`.
- `executionkit.group.v1` is an activity of a part. Its result has `first`, `tally` and `ended`.
  `ended` has each item's record as JSON text, or null for an item that never ran.

A record has `cost`, and either `value`, `score` and `metadata`, or an `error` with `type`,
`message`, `metadata` and `partial`. A record has `stop` if its error stopped the job, and `suspect`
if its error may be an outage or a bug. A cost is twelve numbers: the confirmed and then the
unconfirmed calls, input tokens, output tokens, cached tokens, dollars in units of 10^-18, and
tokens with no price. A record or a tally may also have `reasoning`, its confirmed reasoning tokens.
"""

import contextlib
import json
import reprlib
import traceback
from collections.abc import Mapping
from typing import Any

from ... import __all__ as PUBLIC_NAMES
from ... import errors
from ..._amounts import Charge, Spend
from ..._util.frozen import jsonable
from ...errors import ExecutionKitError, LLMError
from ...types import Outcome, PatternResult, TerminationReason, TokenUsage
from ..redis import RedisUnavailableError

# Temporal allows 2 MB in a payload, 50 MB in a history, and 8 MB of heartbeats and other state
# in a workflow. A part has up to 16 groups, so these keep it within all three.
GROUPS_IN_PART = 16
MAX_ITEM_BYTES = 1_000_000
MAX_RESULT_BYTES = 1_500_000
MAX_HEARTBEAT_BYTES = 256_000
MAX_MESSAGE_CHARS = 1500

_ERRORS: dict[str, type[ExecutionKitError]] = {
    **{name: getattr(errors, name) for name in PUBLIC_NAMES if name.endswith("Error")},
    "RedisUnavailableError": RedisUnavailableError,
}


def dump(data: object) -> str:
    return json.dumps(data, separators=(",", ":"))


def size_of(text: str) -> int:
    """The bytes that `text` takes inside a payload."""
    return len(json.dumps(text)) + 1


def encode_cost(usage: TokenUsage) -> dict[str, Any]:
    """Reasoning tokens have a key of their own, since older workers need a list of twelve."""
    confirmed, unconfirmed = Charge.of(usage)
    return {"cost": [*confirmed[:6], *unconfirmed[:6]], "reasoning": confirmed.reasoning}


def cost_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    """What `encode_cost` put in a record or a tally. Older ones have no `reasoning`."""
    return {"cost": stored["cost"], "reasoning": stored.get("reasoning", 0)}


def decode_cost(stored: Mapping[str, Any]) -> TokenUsage:
    numbers, reasoning = cost_keys(stored).values()
    return Charge(Spend._make([*numbers[:6], reasoning]), Spend(*numbers[6:])).to_usage()


def is_from_other_code(error: BaseException) -> bool:
    """Whether other code made the message, which may then quote a key."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    raised_in = frames[-1].f_globals.get("__name__", "") if frames else ""
    # A backend may pass on what a user's function raised.
    is_our_check = raised_in.startswith("executionkit.") and ".backends." not in raised_in
    return not (isinstance(error, ExecutionKitError) or is_our_check)


def brief_error(error: BaseException) -> dict[str, Any]:
    """An error without its partial work, and so of a known size."""
    name = type(error).__name__
    ours = [kind.__name__ for kind in type(error).__mro__ if kind in _ERRORS.values()]
    message = (
        f"{name} was raised on a worker; see its log." if is_from_other_code(error) else str(error)
    )
    stored: dict[str, Any] = {
        "type": ours[0] if ours else "ExecutionKitError",
        "message": message[:MAX_MESSAGE_CHARS],
        "metadata": {} if name in ours else {"type": name},
    }
    if isinstance(error, ExecutionKitError) and "budget" in error.metadata:
        stored["metadata"]["budget"] = str(error.metadata["budget"])[:MAX_MESSAGE_CHARS]
    if isinstance(error, LLMError):
        stored.update(status=error.status, retry_after=error.retry_after)
    return stored


def decode_error(stored: dict[str, Any], cost: TokenUsage) -> ExecutionKitError:
    error = _ERRORS.get(stored["type"], ExecutionKitError)(
        stored["message"], cost=cost, metadata=stored.get("metadata"), partial=stored.get("partial")
    )
    if isinstance(error, LLMError):
        error.status, error.retry_after = stored.get("status"), stored.get("retry_after")
    return error


def encode_outcome(outcome: Outcome[Any]) -> dict[str, Any]:
    record = encode_cost(outcome.cost)
    if result := outcome.result:
        parts = {"value": result.value, "score": result.score, "metadata": result.metadata}
        return {**record, **{name: _as_data(part) for name, part in parts.items()}}
    assert outcome.error is not None
    error = brief_error(outcome.error)
    if isinstance(outcome.error, ExecutionKitError):
        error["metadata"] |= {str(k): _as_data(v) for k, v in outcome.error.metadata.items()}
        error["partial"] = _as_data(outcome.error.partial)
    return {**record, "error": error}


def decode_outcome(index: int, prompt: object, record: dict[str, Any]) -> Outcome[Any]:
    cost = decode_cost(record)
    if "error" in record:
        return Outcome(index, prompt, None, decode_error(record["error"], cost), cost=cost)
    metadata = record["metadata"]
    with contextlib.suppress(KeyError, ValueError):  # A user's step may give none, or its own.
        metadata["termination_reason"] = TerminationReason(metadata["termination_reason"])
    result = PatternResult(record["value"], record["score"], cost, metadata)
    return Outcome(index, prompt, result, cost=cost)


def _as_data(value: object, *, is_whole: bool = True) -> Any:
    try:
        return jsonable(value)
    except Exception:  # Such as a cycle. The work is paid for, so keep what can be kept.
        if is_whole and isinstance(value, Mapping):
            return {str(key): _as_data(item, is_whole=False) for key, item in value.items()}
        return value if isinstance(value, str) else reprlib.repr(value)
