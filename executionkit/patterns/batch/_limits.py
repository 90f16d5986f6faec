"""Output limits that are learned from a batch's replies.

A call with no `max_tokens` would reserve thousands of tokens for a reply of twenty. A reply that
reaches a learned limit is asked for again at the full one, so no answer depends on it.

A limit is learned separately for each kind of call. A kind is a model, its tools, schema,
temperature and reasoning, and the call's position in its item. `lengths_for` lists the calls that
get no learned limit.
"""

import asyncio
import contextlib
import re
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Hashable, Mapping, Sequence

from ..._amounts import limits_of
from ..._request import ModelRequest
from ...engine.provider_info import ProviderInfo
from ...engine.scope import Context, Scope, remaining_in
from ...pricing.rates import WorstCase

FACTOR = 4
LEAST = 128
ENOUGH_REPLIES = 3
SHARE_BEFORE_LEARNING = 0.25
_RECENT = 200
_ONE_IN = 50  # A reply that is among the longest one in this many is rare.
_MAX_KINDS = 1000
_THINKING_BUDGET = re.compile(r"budget|max_tokens")  # The vendors' names for it have these words.


class ReplyLengths:
    """The output tokens of the replies to one kind of call.

    Attributes:
        is_refused: Whether the server rejects a learned limit.
    """

    def __init__(self) -> None:
        self.longest, self.is_refused = 0, False
        self._recent: deque[int] = deque(maxlen=_RECENT)

    @property
    def is_known(self) -> bool:
        return len(self._recent) >= ENOUGH_REPLIES

    @property
    def longest_usual(self) -> int:
        return sorted(self._recent)[-2 - len(self._recent) // _ONE_IN]

    def add(self, tokens: int) -> None:
        self.longest = max(self.longest, tokens)
        self._recent.append(tokens)


class LearnedLimits:
    """The limits of a batch that runs `width` items at once, under the budgets of `scopes`."""

    def __init__(self, scopes: Sequence[Scope], width: int) -> None:
        self._scopes, self._width = scopes, width
        self._kinds: defaultdict[Hashable, ReplyLengths] = defaultdict(ReplyLengths)
        self._shares: list[float] = []  # Of the budget, for each call at the full default.
        self._queue, self._ended = asyncio.Lock(), asyncio.Event()

    def lengths_for(
        self, request: ModelRequest, info: ProviderInfo, context: Context, calls_before: int
    ) -> ReplyLengths | None:
        """What is known of this kind of call, or `None` if it is to have no learned limit."""
        if request.max_tokens or info.has_own_limit or context.trace.is_streamed:
            return None
        if any(each.llm_calls is not None for each in context.budgets.limits()):
            return None  # Asking again would use up a call.
        if any(
            each and _THINKING_BUDGET.search(repr(each))
            for each in (request.fields, info.extra_body)
        ):
            return None  # A limit must be above it.
        schema, settings = request.response_format, request.settings
        name = schema.get("json_schema", {}).get("name") if isinstance(schema, Mapping) else None
        reasoning = settings and settings.reasoning
        kind = info.name, calls_before, bool(request.tools), name, request.temperature, reasoning
        return self._kinds[kind] if kind in self._kinds or len(self._kinds) < _MAX_KINDS else None

    def limit_for(self, lengths: ReplyLengths, worst: WorstCase) -> int:
        if not lengths.is_known or lengths.is_refused:
            return worst.max_tokens
        limit = min(worst.max_tokens, max(LEAST, FACTOR * lengths.longest))
        if limit > LEAST and self._share(worst, limit) * self._width > 1:
            # Under a small budget, one rare long reply would make the rest of the batch serial.
            return min(limit, max(LEAST, FACTOR * lengths.longest_usual))
        return limit

    @contextlib.asynccontextmanager
    async def before_learning(self, lengths: ReplyLengths, worst: WorstCase) -> AsyncIterator[None]:
        """Keep the calls at the full default within a share of the budget, or to one call."""
        async with self._queue:
            while not lengths.is_known and self._shares:
                if (
                    sum(self._shares) + self._share(worst, worst.max_tokens)
                    <= SHARE_BEFORE_LEARNING
                ):
                    break
                self._ended.clear()
                await self._ended.wait()
        if lengths.is_known:
            yield
            return
        self._shares.append(share := self._share(worst, worst.max_tokens))
        try:
            yield
        finally:
            self._shares.remove(share)
            self._ended.set()

    def _share(self, worst: WorstCase, limit: int) -> float:
        """How much of what remains a call would hold, of the budget where that is most."""
        if not self._scopes:
            return 0
        pairs = zip(worst.at(limit).measures(), limits_of(remaining_in(self._scopes)), strict=True)
        return max((need / max(left, 1) for need, left in pairs if left is not None), default=0)
