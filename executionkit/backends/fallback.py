"""A provider that stands for several, in order of preference."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from typing import Any, Self

from ..errors import LLMError, ProviderError, RateLimitError
from ..provider import LLMProvider, Router, check_provider
from ..types import LLMResponse

REST_SECONDS = 30.0
_NO_REST = (-math.inf, -math.inf)


class FallbackProvider(Router):
    """Tries providers in order, moving on after a rate limit or a transient error.

    A provider that fails is tried last for the next 30 seconds, or for its `Retry-After`. Each
    attempt is paced and priced as the provider that takes it. Moving on uses up no retry; a
    round in which all of them fail uses one. A permanent error or a budget error is raised,
    and is never tried elsewhere.

    Args:
        first: The provider to prefer.
        *others: The ones to try after it.
    """

    def __init__(self, first: LLMProvider, *others: LLMProvider) -> None:
        members: dict[int, LLMProvider] = {}
        for provider in (first, *others):
            check_provider(provider)
            nested = provider.providers if isinstance(provider, Router) else (provider,)
            members.update({id(each): each for each in nested})
        self.providers = tuple(members.values())
        self._rests = dict.fromkeys(members, _NO_REST)  # From when, and until when.

    @property
    def supports_tools(self) -> bool:
        """Whether every provider does."""
        return all(getattr(each, "supports_tools", False) for each in self.providers)

    @property
    def supports_schema(self) -> bool:
        """Whether every provider does."""
        return all(getattr(each, "supports_schema", False) for each in self.providers)

    async def complete(self, messages: Sequence[dict[str, Any]], **kwargs: Any) -> LLMResponse:
        """Try each provider once. The engine does not call this: it makes the attempts itself."""
        clock = asyncio.get_running_loop().time
        *earlier, last = self._ranked(clock())
        for provider in earlier:
            try:
                return await provider.complete(messages, **kwargs)
            except (RateLimitError, ProviderError) as error:
                self._report(provider, error, clock())
        return await last.complete(messages, **kwargs)

    async def aclose(self) -> None:
        """Close each provider that can be closed."""
        for provider in self.providers:
            if hasattr(provider, "aclose"):
                await provider.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"FallbackProvider({', '.join(type(each).__name__ for each in self.providers)})"

    def _ranked(self, now: float) -> Sequence[LLMProvider]:
        return sorted(self.providers, key=lambda each: max(self._rests[id(each)][1], now))

    def _report(self, provider: LLMProvider, error: LLMError | None, now: float) -> None:
        if error is not None:
            self._rests[id(provider)] = now, now + (error.retry_after or REST_SECONDS)
        elif now > self._rests[id(provider)][0]:  # An older call's success says nothing new.
            self._rests[id(provider)] = _NO_REST
