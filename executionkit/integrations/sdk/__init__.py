"""HTTP clients that put the vendors' SDKs, and the frameworks on them, under budgets."""

from collections.abc import Mapping

from ..._profile import ModelProfile
from ..._util.process import require_extra
from ...engine.scope import Scope
from ...kit import Kit
from ...provider import SharedRateLimit
from ...types import Price, RateLimit

require_extra("httpx2", "sdk")

import httpx2  # noqa: E402

from ._clients import MeteredAsyncClient, MeteredClient  # noqa: E402
from ._meter import Meter  # noqa: E402

__all__ = ["metered_async_client", "metered_client"]


def metered_async_client(
    kit: Kit | Scope | None = None,
    *,
    price: Price | Mapping[str, Price] | None = None,
    rate_limit: RateLimit | SharedRateLimit | None = None,
    profile: ModelProfile | None = None,
) -> httpx2.AsyncClient:
    """An `http_client` for `AsyncOpenAI` or `AsyncAnthropic`.

    Each request to a model is reserved, paced, traced and journalled under the scopes in force
    where it is made. A refusal reaches the SDK as a status error that it does not retry: 402 from
    a budget, and otherwise 400. The text of a cut reply is in the error's body, as `partial`. A
    request waits for a budget or a rate limit for at most the SDK's `timeout`, and then raises
    `APITimeoutError` without being sent. A stream that ends with no final event raises an error.

    A journal finds a request by its body, without its output limit, cache settings, `service_tier`,
    `stream_options`, `metadata`, `user` and `safety_identifier`. Replay skips failed attempts, and
    has no headers. A reply that contains the API key is not stored, and replays as an error.

    Args:
        kit: A Kit or a `scope(...)` that every request also runs under, in any thread. A Kit's
            provider and settings are not used.
        price: The rates of every model, or of some by name. The others are looked up by the
            request's host and model.
        rate_limit: Paces each model's requests. Each client counts a `RateLimit` separately.
        profile: Facts about the models that the library lacks, such as an `extra_cost`.
    """
    return MeteredAsyncClient(Meter(kit, price, rate_limit, profile))


def metered_client(
    kit: Kit | Scope | None = None,
    *,
    price: Price | Mapping[str, Price] | None = None,
    rate_limit: RateLimit | SharedRateLimit | None = None,
    profile: ModelProfile | None = None,
) -> httpx2.Client:
    """`metered_async_client`, for `OpenAI` or `Anthropic`. Threads may share it.

    Do not use it in async code. It blocks the event loop, so that loop's calls in flight cannot end
    and free their part of the budget.
    """
    return MeteredClient(Meter(kit, price, rate_limit, profile))
