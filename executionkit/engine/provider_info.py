"""The facts about a provider, and the state that the engine keeps for it between calls."""

import dataclasses
import functools
import re
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Never

from .._profile import UNKNOWN, ModelProfile, merge_profiles
from .._request import ModelRequest
from .._util.checks import check_type
from .._util.process import after_fork
from .._util.signal import Signal
from ..backends.base import Backend, CacheRules, OutputLimits
from ..backends.fallback import FallbackProvider
from ..backends.metered_view import without_view
from ..backends.profiles import profile_of, vendor_at
from ..pricing.rates import Pricing
from ..pricing.reported import Reported
from ..provider import (
    DEFAULT_MAX_TOKENS,
    DefaultLimit,
    LLMProvider,
    SharedRateLimit,
    check_provider,
)
from ..types import Price, RateLimit
from .budget.overruns import Overruns
from .pacing import RateLimiter
from .stages import Order, Stage

_ORIGIN = re.compile(r"(https?://)(?:[^/?#]*@)?([^/?#]+)")


class VendorBatchProvider:
    """The base of a provider that sends another's requests in batches, at the rates for those.

    Attributes:
        _stages: They take the place of an attempt's usual ones. Each is given an `attempt.Plan`.
    """

    _backend: Backend
    _stages: Mapping[Order, Stage[Never, Any]]


class ProviderInfo:
    """A provider's optional attributes. They are read once for each call, since they may change."""

    def __init__(self, provider: LLMProvider) -> None:
        provider = without_view(provider)
        self.provider: LLMProvider = provider
        self.model: Any = getattr(provider, "model", None)
        self.base_url: Any = getattr(provider, "base_url", None)
        self.price: Price | None = getattr(provider, "price", None)
        self.rate_limit: Any = getattr(provider, "rate_limit", None)
        limit = getattr(provider, "default_max_tokens", None) or DEFAULT_MAX_TOKENS
        self.max_tokens, self.has_own_limit = int(limit), not isinstance(limit, DefaultLimit)
        self.temperature: float | None = getattr(provider, "default_temperature", None)
        self.extra_body: Mapping[str, Any] = getattr(provider, "extra_body", None) or {}
        self.count_tokens: Callable[..., Any] | None = getattr(provider, "count_tokens", None)
        self.supports_tools = bool(getattr(provider, "supports_tools", False))
        self.supports_schema = bool(getattr(provider, "supports_schema", False))
        profile = getattr(provider, "profile", None)  # A user's provider may mean something else.
        self.profile = profile if isinstance(profile, ModelProfile) else UNKNOWN
        # A user's provider may not take a field that it has not heard of, unless it wraps ours.
        self.takes_max_price = self.profile._vendor == "openrouter"
        is_resolved = self.profile._vendor or isinstance(provider, Backend | VendorBatchProvider)
        if not is_resolved and isinstance(self.model, str) and isinstance(self.base_url, str):
            known = _billing_profile(self.base_url, self.model)
            self.profile = known if self.profile is UNKNOWN else merge_profiles(known, self.profile)
        batched = provider if isinstance(provider, VendorBatchProvider) else None
        self.is_batched, self.stages = bool(batched), batched._stages if batched else {}
        self._backend = batched._backend if batched else provider
        self.state = _STATES.get(id(provider)) or _new_state(provider)

    @property
    def name(self) -> str:
        return str(self.model or type(self.provider).__name__)

    @property
    def prompt_facts(self) -> dict[str, Any]:
        """All of its own that may change how a prompt is counted."""
        return {**self.extra_body, "model": self.model, "base_url": self.base_url}

    async def context_window(self) -> int | None:
        """From its profile, or else from the price table."""
        if self.profile.context_window or not _may_be_listed(self.base_url, self.model):
            return self.profile.context_window
        listed = await self.state.look_up_price(self.base_url, self.model, self.is_batched)
        return listed.context_window if listed else None

    @property
    def share_of_minute(self) -> int | None:
        """The most tokens that the library, where it may choose, lets one call hold of the pace."""
        limit = getattr(self.rate_limit, "rate_limit", self.rate_limit)  # A shared one holds it.
        tokens = limit.tokens_per_minute if isinstance(limit, RateLimit) else None
        return tokens and max(tokens // 4, 1)

    def output_limits(self, request: ModelRequest) -> OutputLimits:
        own = self._backend._output_limits(request) if isinstance(self._backend, Backend) else None
        if own is None:
            return OutputLimits(self.max_tokens)
        if own.default > DEFAULT_MAX_TOKENS and self.share_of_minute and not self.has_own_limit:
            lowest = own.thinking + DEFAULT_MAX_TOKENS
            return own._replace(default=min(own.default, max(self.share_of_minute, lowest)))
        return own

    def cache_rules(self) -> CacheRules | None:
        return self._backend._cache_rules() if isinstance(self._backend, Backend) else None

    def listed_pricing(self, model: str) -> Pricing | None:
        """The table's price for another model of this vendor's, which a reply says has run."""
        from ..pricing.table import look_up

        is_hosted = _may_be_listed(self.base_url, model)
        return look_up(self.base_url, model, self.is_batched) if is_hosted else None

    def describe(self) -> dict[str, Any]:
        """The provider in a trace event. Only a URL's origin is shown: the rest may hold a key."""
        url = _ORIGIN.match(str(self.base_url))
        origin = url[1] + url[2] if url else None
        return {"model": self.model, "provider": type(self.provider).__name__, "origin": origin}


@functools.lru_cache(256)
def _billing_profile(base_url: str, model: str) -> ModelProfile:
    """For a user's provider, which may add cache marks that the engine does not see."""
    url = _ORIGIN.match(base_url)
    return dataclasses.replace(profile_of(url and vendor_at(url[2]), model), min_cache_tokens=None)


def read_providers(provider: LLMProvider) -> list[ProviderInfo]:
    """Every provider that may take a call to `provider`."""
    check_provider(provider)
    if isinstance(provider, FallbackProvider):
        return [ProviderInfo(each) for each in provider.providers]
    return [ProviderInfo(provider)]


class ProviderState:
    """A provider's rate limiter, pricing and overruns, shared by all its calls."""

    def __init__(self) -> None:
        self.limiter, self.overruns, self.reported = RateLimiter(), Overruns(), Reported()
        self.prompt_cache: Any = None  # A `PromptCache`, from the first prompt that is long enough.
        self.shared_limit: SharedRateLimit | None = None
        self.pricing: Pricing | None = None
        self._rate_limit: object = None
        self._priced_as: object = None
        self._look_ups: dict[object, Signal] = {}
        self._listed: dict[object, Pricing | None] = {}

    async def update(self, info: ProviderInfo) -> None:
        """Apply the provider's rate limit and price, if they have changed."""
        if (limit := info.rate_limit) is not self._rate_limit:
            self.shared_limit = limit if isinstance(limit, SharedRateLimit) else None
            if self.shared_limit:
                limit = RateLimit(max_concurrency=self.shared_limit.rate_limit.max_concurrency)
            check_type("The provider's rate_limit", limit, RateLimit)
            self.limiter.limit, self._rate_limit = limit or RateLimit(), info.rate_limit
        source = info.price, info.base_url, info.model
        if source != self._priced_as:
            check_type("The provider's price", info.price, Price)
            if info.price is None and _may_be_listed(info.base_url, info.model):
                self.pricing = await self.look_up_price(info.base_url, info.model, info.is_batched)
            else:
                self.pricing = Pricing(info.price) if info.price else None
            self._priced_as = source

    async def look_up_price(self, *model: Any) -> Pricing | None:
        """Load the price table in one thread, however many calls arrive meanwhile."""
        from ..pricing.table import look_up

        def work() -> None:
            try:
                self._listed[model] = look_up(*model)
            finally:
                done.set()

        if (done := self._look_ups.setdefault(model, mine := Signal())) is mine:
            threading.Thread(target=work, daemon=True).start()
        await done.wait()
        return self._listed.get(model)


def _may_be_listed(base_url: object, model: object) -> bool:
    """A cheap test that spares local servers and mocks the second it takes to load the table."""
    return isinstance(model, str) and isinstance(base_url, str) and base_url.startswith("https://")


# By id, since a provider need not be hashable, nor allow new attributes.
_STATES: dict[int, ProviderState] = {}
_kept_alive: deque[LLMProvider] = deque()
after_fork(_STATES.clear)


def _new_state(provider: LLMProvider) -> ProviderState:
    state = _STATES.setdefault(id(provider), ProviderState())
    try:
        weakref.finalize(provider, _STATES.pop, id(provider), None)
    except TypeError:
        # It allows no weak reference. Keep it alive, so that no other object gets its id.
        _kept_alive.append(provider)
        if len(_kept_alive) > 1024:
            _STATES.pop(id(_kept_alive.popleft()), None)
    return state
