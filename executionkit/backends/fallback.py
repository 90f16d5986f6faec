"""A provider that stands for several, in order of preference."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any, TypeGuard

from ..errors import LLMError, PermanentError, ProviderError, RateLimitError, ResendError
from ..provider import LLMProvider, check_provider
from ..types import LLMResponse
from .base import ATTEMPT, Closable, metered

COOLDOWN_SECONDS = 30.0
_NO_COOLDOWN = (-math.inf, -math.inf)


def has_no_quota(error: Exception) -> TypeGuard[PermanentError]:
    """Waiting will not clear this 429, but another provider has a quota of its own."""
    return isinstance(error, PermanentError) and error.status == 429


class FallbackProvider(Closable):
    """Tries providers in order, moving on after a rate limit, a spent quota or a transient error.

    A provider that fails is tried last for the next 30 seconds, or for its `Retry-After`. Each
    attempt is paced and priced as the provider that takes it. Moving on uses up no retry; a
    round in which all of them fail uses one. Any other permanent error, or a budget error, is
    raised, and is never tried elsewhere.

    If a provider of your own wraps this one, your provider's `price` and `rate_limit` apply, and
    those of the providers in this list do not.

    Args:
        first: The provider to prefer.
        *others: The ones to try after it.
    """

    def __init__(self, first: LLMProvider, *others: LLMProvider) -> None:
        members: dict[int, LLMProvider] = {}
        for provider in (first, *others):
            check_provider(provider)
            nested = provider.providers if isinstance(provider, FallbackProvider) else (provider,)
            members.update({id(each): each for each in nested})
        self.providers: tuple[LLMProvider, ...] = tuple(members.values())
        self._cooldowns = dict.fromkeys(members, _NO_COOLDOWN)  # From when, and until when.
        self._no_quota_until = dict.fromkeys(members, -math.inf)

    @property
    def supports_tools(self) -> bool:
        """Whether every provider does."""
        return all(getattr(each, "supports_tools", False) for each in self.providers)

    @property
    def supports_schema(self) -> bool:
        """Whether every provider does."""
        return all(getattr(each, "supports_schema", False) for each in self.providers)

    @metered
    async def complete(self, messages: Sequence[dict[str, Any]], **kwargs: Any) -> LLMResponse:
        """Try each provider once. A pattern does not call this unless another provider wraps it."""
        clock = asyncio.get_running_loop().time
        began = clock()
        ordered = self._in_order(began)
        usable = [each for each in ordered if self._no_quota_until[id(each)] <= began]
        in_order = list(usable or ordered)
        while True:
            provider = in_order.pop(0)
            try:
                response = await provider.complete(messages, **kwargs)
            except LLMError as error:
                if not (isinstance(error, RateLimitError | ProviderError) or has_no_quota(error)):
                    raise
                if isinstance(error, ResendError) and ATTEMPT.get().is_active:
                    raise
                self._on_failure(provider, error, clock())
                if not in_order:
                    raise
                if ATTEMPT.get().is_active:  # Only one request has been reserved.
                    is_cooling = self._cooldowns[id(in_order[0])][1] > began
                    if is_cooling and not (has_no_quota(error) and usable):
                        raise
                    status = error.status or (429 if isinstance(error, RateLimitError) else None)
                    raise ResendError(str(error), status=status, partial=error.partial) from error
            else:
                self._on_success(provider, began)
                return response

    async def aclose(self) -> None:
        """Close each provider that can be closed."""
        for provider in self.providers:
            if hasattr(provider, "aclose"):
                await provider.aclose()

    def __repr__(self) -> str:
        return f"FallbackProvider({', '.join(type(each).__name__ for each in self.providers)})"

    def _in_order(self, now: float) -> Sequence[LLMProvider]:
        return sorted(self.providers, key=lambda each: max(self._cooldowns[id(each)][1], now))

    def _on_failure(self, provider: LLMProvider, error: LLMError, now: float) -> None:
        self._cooldowns[id(provider)] = now, now + (error.retry_after or COOLDOWN_SECONDS)
        if has_no_quota(error):
            self._no_quota_until[id(provider)] = self._cooldowns[id(provider)][1]

    def _on_success(self, provider: LLMProvider, began: float) -> None:
        if began > self._cooldowns[id(provider)][0]:  # An older call's success says nothing new.
            self._cooldowns[id(provider)] = _NO_COOLDOWN
            self._no_quota_until[id(provider)] = -math.inf
