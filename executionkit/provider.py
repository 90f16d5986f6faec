"""The provider protocols."""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from .types import LLMResponse, RateLimit


class DefaultLimit(int):
    """An output limit that the library chose, and that a batch may therefore lower."""


DEFAULT_MAX_TOKENS: int = DefaultLimit(4096)


@runtime_checkable
class LLMProvider(Protocol):
    """Anything that can answer a list of OpenAI-style messages. This one method is all it needs.

    The library also reads these attributes where they exist: `model`, `base_url`, `price`,
    `rate_limit`, `default_max_tokens`, `count_tokens(messages, tools)`, and `supports_schema`,
    which says that an OpenAI-style `response_format` may be passed. `ModelSettings` arrive in
    `kwargs`, under OpenAI's names.

    If your provider wraps a built-in one, also copy its `profile` and `default_max_tokens`.
    Otherwise the output limit is 4,096, and OpenRouter is not told the highest price to accept.
    """

    async def complete(
        self,
        messages: Sequence[dict[str, Any]],
        *,
        temperature: float | None = None,
        max_tokens: int | None = None,
        tools: Sequence[dict[str, Any]] | None = None,
        **kwargs: Any,
    ) -> LLMResponse:
        """Send one request, with no retries, and honour `max_tokens`."""


@runtime_checkable
class ToolCallingProvider(LLMProvider, Protocol):
    """A provider that passes `tools` to its model, and says so with `supports_tools = True`."""

    @property
    def supports_tools(self) -> bool:
        """True."""


@runtime_checkable
class StreamingProvider(LLMProvider, Protocol):
    """A provider that can give its reply as it is written."""

    def stream(
        self,
        messages: Sequence[dict[str, Any]],
        *,
        temperature: float | None = None,
        max_tokens: int | None = None,
        tools: Sequence[dict[str, Any]] | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[str | LLMResponse]:
        """Yield pieces of text, and then the whole reply."""


@runtime_checkable
class SharedRateLimit(Protocol):
    """A rate limit kept outside this process. It goes wherever a `RateLimit` goes."""

    @property
    def rate_limit(self) -> RateLimit:
        """The limits. The engine applies `max_concurrency` itself, in each process."""

    async def acquire(self, tokens: int) -> Callable[[int], None]:
        """Wait until an attempt of at most `tokens` may be sent, and count it.

        Returns a function that is called once, with the tokens that the attempt did use. That
        function must neither block nor raise.
        """

    def pause(self, seconds: float) -> None:
        """Pause every process after a 429. This must neither block nor raise."""


def check_provider(provider: object) -> None:
    if isinstance(provider, type) or not callable(getattr(provider, "complete", None)):
        raise TypeError(
            f"provider must be an object with an async complete() method, not "
            f'{type(provider).__name__}. For a name, use get_provider("vendor:model").'
        )
