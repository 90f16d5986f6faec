"""Reading token counts from the shapes in which vendors report usage."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

# Far past any context window. A larger count is a server's fault, and would empty every budget.
MAX_TOKENS_A_CALL = 1_000_000_000


class Counts(NamedTuple):
    """One reply's tokens. `input` includes the cache counts, and `output` the reasoning."""

    input: int = 0
    output: int = 0
    cached: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0  # The part of `cache_write` kept for an hour.
    reasoning: int = 0
    whole: bool = False  # Whether both sides were reported, so that the cost is known.


def read_usage(usage: Mapping[str, Any]) -> Counts:
    """Normalize a usage object. Raises `ValueError` for a count that cannot be true."""
    prompt, anthropic_input = _count(usage, "prompt_tokens"), _count(usage, "input_tokens")
    output = _first(_count(usage, "completion_tokens"), _count(usage, "output_tokens"))
    input_ = _first(prompt, anthropic_input)
    details = _details(usage, "prompt_tokens_details", "input_tokens_details")
    read = _count(usage, "cache_read_input_tokens")
    written = _count(usage, "cache_creation_input_tokens")
    if prompt is None and input_ is not None:
        input_ += (read or 0) + (written or 0)  # Anthropic's input_tokens leaves these out.
    cached = (
        read
        or _count(details, "cached_tokens")
        or _count(usage, "prompt_cache_hit_tokens")
        or _count(usage, "cached_tokens")
    )
    written = written or _count(details, "cache_write_tokens")
    written_1h = _count(_details(usage, "cache_creation"), "ephemeral_1h_input_tokens")
    details = _details(usage, "completion_tokens_details", "output_tokens_details")
    reasoning = (
        _count(details, "reasoning_tokens")
        or _count(details, "thinking_tokens")
        or _count(usage, "reasoning_tokens")
    )
    total = _count(usage, "total_tokens")
    if input_ is not None and total is not None:
        # Some servers bill reasoning outside completion_tokens, which shows only in the total.
        output = max(output or 0, total - input_)
    # No prompt is free, so all zeros is a gateway's placeholder and not a report.
    whole = input_ is not None and output is not None and input_ + output > 0
    input_, output = input_ or 0, output or 0
    cached = min(cached or 0, input_)
    written = min(written or 0, input_ - cached)
    written_1h, reasoning = min(written_1h or 0, written), min(reasoning or 0, output)
    return Counts(input_, output, cached, written, written_1h, reasoning, whole)


def _first(one: int | None, other: int | None) -> int | None:
    return other if one is None else one


def _count(source: Mapping[str, Any], key: str) -> int | None:
    value = source.get(key)
    if value is None:
        return None
    if type(value) in (int, float) and 0 <= value <= MAX_TOKENS_A_CALL and value == int(value):
        return int(value)
    raise ValueError(f"usage gives {key} as {value!r:.40}, which is no count of tokens")


def _details(usage: Mapping[str, Any], key: str, other: str = "") -> Mapping[str, Any]:
    details = usage.get(key) or usage.get(other)
    return details if details and isinstance(details, Mapping) else {}
