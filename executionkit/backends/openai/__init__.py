"""The provider for any server that speaks OpenAI's APIs."""

from collections.abc import Sequence

from ..._request import ModelRequest
from ...types import LLMResponse
from .. import rules
from ..base import CacheRules, SendObserver
from ..http.adjustments import LIMIT_NAMES
from ..http.api import Api
from ..http.encoder import Target
from ..http.provider import HTTPProvider
from ..profiles import vendor_at
from . import decode, embeddings, encode, responses_decode, responses_encode

CHAT = Api("/chat/completions", encode.encode, decode.OpenAIDecoder)
RESPONSES = Api("/responses", responses_encode.encode, responses_decode.ResponsesDecoder, 16)
EMBEDDINGS = Api("/embeddings", embeddings.encode, embeddings.EmbeddingsDecoder)


class Provider(HTTPProvider):
    """A model on any OpenAI-compatible server. It streams, and takes tools, files and schemas.

    One provider serves any number of threads and event loops. When its server rejects an
    optional parameter, it adjusts the request and remembers. Responses is sent `store: false`. An
    output schema is fitted to the vendor, unless you set `strict` in `response_format` yourself.

    Proxy and certificate variables are read when the provider is made. A loopback address never
    uses a proxy. Only `rate_limit` limits the number of connections.

    Args:
        base_url: The API's root, such as `https://api.openai.com/v1`. A query is kept.
        model: The name that the server knows the model by.
        api_key: Sent as a bearer token, unless it is empty. For a token that expires, give a sync
            or async function, which is called before each request.
        default_temperature: For calls that give none. `None` leaves it to the server.
        default_max_tokens: The output limit of calls that give none: 4,096, or 25,000 while a
            known model reasons. The 25,000 is lowered to a quarter of any `tokens_per_minute`, but
            not below 4,096.
        timeout: Seconds for the whole of a plain request, or between the events of a stream,
            which may take 30 times as long in all. `None` is no limit. It is 120, 600 while
            the model reasons, or 900 on the flex tier.
        price: The model's rates. `None` looks them up by `base_url` and `model`.
        rate_limit: Paces all the calls made through this provider.
        count_tokens: `(messages, tools) -> int`, a tighter bound on a prompt than its size.
        headers: Added to every request.
        extra_body: Fields added to every request. `ModelSettings` win over them. It cannot set
            the model, the prompt, the output limit, `n` or `stream`.
        transport: `"httpx"`, or `"aiohttp"`, which needs that extra.
        http_client: Your own `AsyncClient` of httpx or httpx2, or with `transport="aiohttp"` your
            own `aiohttp.ClientSession`. It is tied to one event loop, and you close it.
        profile: Facts about a model that the library does not know, or knows wrongly.
        api: `"chat"` or `"responses"`. `None` is Chat Completions, unless the profile or a
            rejection says that a call needs Responses.

    Raises:
        ValueError: An argument cannot be used, such as a key with a newline in it.
        ImportError: The transport is not installed.
    """

    _apis = CHAT, RESPONSES, EMBEDDINGS

    def _auth(self, api_key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {api_key}"} if api_key else {}

    def _limit_names(self) -> Sequence[str]:
        # Elsewhere the newer name may be ignored in silence, and then no limit would hold.
        return LIMIT_NAMES[::-1] if vendor_at(self._url.netloc) == "openai" else LIMIT_NAMES

    def _cache_rules(self) -> CacheRules | None:
        least = self.profile.min_cache_tokens
        if least is None or rules.UNMARKED_CACHE in self.profile._rules:
            return None  # Claude behind a gateway would need that gateway's own kind of mark.
        return CacheRules(least, encode.takes_marks(self._adjustments.rejected), True)

    def _choose_api(self, request: ModelRequest, target: Target) -> Api:
        if self._api:
            return RESPONSES if self._api == "responses" else CHAT
        rejected = target.adjustments.rejected
        if rules.RESPONSES_API in rejected:
            return CHAT
        if self.profile.api == "responses" or rules.CHAT_API in rejected:
            return RESPONSES
        if request.tools and (rules.CHAT_TOOLS in rejected or "tools" in target.refused(request)):
            return RESPONSES
        is_openai = self.profile._vendor in ("openai", "azure")
        return RESPONSES if is_openai and responses_encode.is_needed_by(request) else CHAT

    async def _embed(self, request: ModelRequest, observer: SendObserver) -> LLMResponse:
        observer.on_prepare()
        return await (
            await self._prepare(request, observer, streamed=False, api=EMBEDDINGS)
        ).complete()
