"""From a call's arguments to a `ModelRequest`, and the operation that sends it."""

import abc
import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from .._amounts import Charge
from .._request import ModelRequest, ModelSettings, merge_settings, refuse_reserved
from .._util.checks import check_type
from .._util.data import without_surrogates
from .._util.frozen import plain
from ..backends.base import Backend, CacheRules, SendObserver
from ..errors import ProviderError
from ..pricing.rates import WorstCase, worst_case
from ..tools import tool_schema
from ..types import LLMResponse
from . import billing
from .messages import copy_messages
from .prefixes import BYTES_PER_TOKEN, Prefix, prefixes_of, with_shared_text_first
from .provider_info import ProviderInfo
from .scope import Context

OnText = Callable[[str], Awaitable[None]]
# A user's own provider may give these names a meaning, so only our backends refuse them.
_ALLOWED = {"max_new_tokens", "models", "n_cmpl", "n_predict", "num_predict", "system"}


class Operation(abc.ABC):
    """What an attempt runs: a request that knows its worst case, how to send, and its charge.

    Attributes:
        about: What it adds to the payloads of its events.
    """

    request: ModelRequest
    about: Mapping[str, Any] = {}

    @abc.abstractmethod
    async def worst_case(self, info: ProviderInfo) -> WorstCase: ...

    @abc.abstractmethod
    def send(
        self, info: ProviderInfo, max_tokens: int, observer: SendObserver, on_text: OnText | None
    ) -> Awaitable[LLMResponse]: ...

    def charge(self, info: ProviderInfo, response: LLMResponse) -> Charge | None:
        return billing.charge_for(self.request, info, response)

    def note_counts(self, info: ProviderInfo, response: LLMResponse) -> None:  # noqa: B027
        """Learn from a live or replayed reply how large its prompt was."""

    def prepare(self, providers: Sequence[ProviderInfo]) -> None:  # noqa: B027
        """Change the request before its first attempt. A journal records the unchanged one."""

    def cacheable(self, info: ProviderInfo) -> tuple[CacheRules, list[Prefix]] | None:
        """The prefixes that the library may have cached, or `None` if it is to mark nothing."""
        return None

    def mark(self, indexes: tuple[int, ...] | None) -> None:
        """Ask the vendor to cache the prompt up to each of these messages."""
        if indexes != self.request.cache_after:
            self.request = self.request._replace(cache_after=indexes)


class Completion(Operation):
    """The operation that asks a model for a reply. It checks the arguments of the call."""

    def __init__(
        self,
        context: Context,
        messages: Sequence[Mapping[str, Any]],
        settings: ModelSettings | None,
        keywords: dict[str, Any],
    ) -> None:
        self._context, defaults = context, context.defaults
        if keywords.get("max_tokens") is None:
            keywords["max_tokens"] = defaults.max_tokens
        if tools := keywords.get("tools"):
            keywords["tools"] = [
                plain(t) if isinstance(t, Mapping) else tool_schema(t) for t in tools
            ]
        if settings is not None or defaults.settings:
            check_type("settings", settings, ModelSettings)
            settings = _fit(merge_settings(defaults.settings, settings), keywords)
        self.request = ModelRequest.from_keywords(copy_messages(messages), keywords, settings)
        if self.request.fields:
            refuse_reserved(self.request.fields.keys() - _ALLOWED, "A call")

    async def worst_case(self, info: ProviderInfo) -> WorstCase:
        request, limits = self.request, info.output_limits(self.request)
        demand = await billing.demand_of(request, info, self._context.budgets.limits())
        max_tokens = max(request.max_tokens or limits.default, limits.least)
        worst = worst_case(billing.possible_rates(request, info, demand.input), demand, max_tokens)
        least = min(max(limits.least, limits.thinking + 1), max_tokens)
        return worst if least == 1 else worst._replace(least=least)

    def send(
        self, info: ProviderInfo, max_tokens: int, observer: SendObserver, on_text: OnText | None
    ) -> Awaitable[LLMResponse]:
        request = billing.within_price(self.request, info, self._context.budgets.limits())
        provider = info.provider
        if max_tokens != request.max_tokens:
            request = request._replace(max_tokens=max_tokens)
        stream = getattr(provider, "stream", None) if on_text else None
        method: Any = stream or provider.complete
        # A subclass or a test may have replaced the public method, and must then be called.
        if getattr(method, "__func__", None) in (Backend.complete, Backend.stream):
            observer.on_prepare()
            backend = method.__self__
            reply = (backend._stream if stream else backend._complete)(request, observer)
        else:
            reply = method(without_surrogates(request.messages), **request.to_keywords())
        return _read_stream(reply, on_text) if stream and on_text else reply

    def note_counts(self, info: ProviderInfo, response: LLMResponse) -> None:
        # A batch's shared text moves before a request is sent, but not before it is replayed.
        if self.request.shared or not any(self._context.defaults.shared):
            billing.note_counts(self.request, info, response)

    def prepare(self, providers: Sequence[ProviderInfo]) -> None:
        if sample := self._context.defaults.sample:
            self.request = _with_own_seed(self.request, providers, sample)
        if any(shared := self._context.defaults.shared):
            self.request = with_shared_text_first(self.request, shared)

    def cacheable(self, info: ProviderInfo) -> tuple[CacheRules, list[Prefix]] | None:
        request, rules = self.request, info.cache_rules()
        if rules is None or (request.settings and request.settings.cache is False):
            return None
        # A prompt that looks too short may have a token for each byte, and so still be cached.
        possible = prefixes_of(request, rules.min_tokens // BYTES_PER_TOKEN)
        if not possible or billing.own_cache_marks(request, info):
            return None
        return rules, [each for each in possible if each.tokens >= rules.min_tokens]


def _with_own_seed(
    request: ModelRequest, providers: Sequence[ProviderInfo], sample: int
) -> ModelRequest:
    """Add the sample's number to its seed, wherever that was set. One seed gives one sample."""
    if isinstance(seed := request.fields.get("seed"), int):
        return request._replace(fields={**request.fields, "seed": seed + sample})
    settings = request.settings or ModelSettings()
    for seed in settings.seed, *((each.extra_body or {}).get("seed") for each in providers):
        if isinstance(seed, int):
            return request._replace(settings=dataclasses.replace(settings, seed=seed + sample))
    return request


def _fit(settings: ModelSettings | None, keywords: dict[str, Any]) -> ModelSettings | None:
    """Add `extra_body` to the keywords, and check `tool_choice` against their tools."""
    assert settings is not None
    for name, value in (settings.extra_body or {}).items():
        if keywords.get(name) is None:
            keywords[name] = plain(value)
    choice = settings.tool_choice
    names = [tool.get("function", tool).get("name") for tool in keywords.get("tools") or ()]
    if choice is not None and not names:
        return dataclasses.replace(settings, tool_choice=None)  # Vendors refuse it without tools.
    if isinstance(choice, str) and choice not in ("auto", "none", "required", *names):
        raise ValueError(
            f'tool_choice must be "auto", "none", "required" or one of {names}, not {choice!r}.'
        )
    return settings


async def _read_stream(pieces: Any, on_text: OnText) -> LLMResponse:
    response = None
    try:
        async for piece in pieces:
            if isinstance(piece, LLMResponse):
                response = piece
            elif piece:
                await on_text(piece)
    finally:
        if hasattr(pieces, "aclose"):
            await pieces.aclose()
    if response is None:
        raise ProviderError("The stream ended before the reply was complete.")
    return response
