"""The operation that sends an SDK's request on, as one attempt of the engine's."""

import asyncio
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import httpx2

from ..._amounts import ZERO, Spend
from ...backends.base import SendObserver
from ...backends.http.adjustments import Sent
from ...backends.http.errors import ServerError
from ...backends.http.redaction import Secrets
from ...backends.http.transport import Endpoint
from ...engine import billing
from ...engine.provider_info import ProviderInfo
from ...engine.request import OnText, Operation
from ...engine.scope import Context
from ...errors import LLMError, ProviderError
from ...journal import journal_in
from ...pricing.rates import WorstCase, worst_case
from ...types import LLMResponse
from ._apis import EMBEDDINGS
from ._reply import ReplyReader
from ._request import SdkRequest

Post = Callable[[httpx2.Request], Awaitable[httpx2.Response]]
OnLive = Callable[[httpx2.Response | bytes], Awaitable[None]]

_NEVER_LEFT = (
    *(httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout),
    *(httpx2.ProxyError, httpx2.UnsupportedProtocol, httpx2.LocalProtocolError),
)
_END_OF_BODY_SECONDS = 0.1  # Waited after a stream's end marker, to keep the connection.


class Relay(Operation):
    """Makes one attempt, and another only if the server rejects a field that we added.

    Args:
        on_live: For a stream, it is given the vendor's response, and then its events.

    Attributes:
        timer: Enter it around the call. It ends a wait for a budget or a rate limit.
        response: The vendor's, once its head has come.
        reader: Of its body, if its status is a success.
        fault: What the HTTP client raised.
        failure: What the engine was told, if the attempt failed.
    """

    response: httpx2.Response | None = None
    reader: ReplyReader | None = None
    fault: Exception | None = None
    failure: LLMError | None = None

    def __init__(
        self, asked: SdkRequest, context: Context, post: Post, on_live: OnLive | None
    ) -> None:
        self.timer = asyncio.timeout(None)
        self._asked, self._context, self._post, self._on_live = asked, context, post, on_live
        self.request = asked.as_ours
        self.about: Mapping[str, Any] = {"operation": "embeddings"} if self._only_reads else {}

    @property
    def _only_reads(self) -> bool:
        return self._asked.api is EMBEDDINGS

    @functools.cached_property
    def secrets(self) -> Secrets:
        original = self._asked.original
        return Secrets("", original.headers, Endpoint("", str(original.url), None, (None, None)))

    async def worst_case(self, info: ProviderInfo) -> WorstCase:
        asked, request, limit = self._asked, self.request, self.request.max_tokens or 1
        stored = list(asked.stored_input())
        demand = await billing.demand_of(request, info, self._context.budgets.limits(), stored)
        rates = billing.possible_rates(request, info, demand.input)
        worst = worst_case(rates, demand._replace(output=demand.output * asked.n), limit)
        if asked.wait_seconds is not None:  # The attempt, and so its waiting, begins now.
            self.timer.reschedule(asyncio.get_running_loop().time() + asked.wait_seconds)
        if self._only_reads:
            return worst._replace(per_token=ZERO)
        limits = info.output_limits(request)
        least = min(max(asked.api.least, limits.least, limits.thinking + 1), limit)
        return worst._replace(per_token=Spend(*(asked.n * n for n in worst.per_token)), least=least)

    async def send(
        self, info: ProviderInfo, max_tokens: int, observer: SendObserver, on_text: OnText | None
    ) -> LLMResponse:
        self.timer.reschedule(None)
        observer.on_prepare()
        fields = billing.within_price(self.request, info, self._context.budgets.limits()).fields
        added = self._asked.additions(max_tokens)
        request = self._asked.to_send(max_tokens, added, fields)
        self.response = self.failure = None
        try:
            await self._exchange(request, max_tokens)
        except Exception as error:
            self.fault = error
        finally:
            if not isinstance(self.fault, _NEVER_LEFT):
                observer.on_send()
        try:
            reply = self._outcome(added, max_tokens)
        except LLMError as error:
            self.secrets.clean_error(error)
            self.failure = error
            raise
        if not self._only_reads:  # Here, while the reply still has its sealed reasoning.
            billing.note_counts(self.request, info, reply)
        return (
            self._to_keep(reply)
            if journal_in(self._context) or self._context.trace.listeners
            else reply
        )

    async def _exchange(self, request: httpx2.Request, max_tokens: int) -> None:
        self.response = response = await self._post(request)
        try:
            if not response.is_success:
                await response.aread()
                return
            self.reader = reader = ReplyReader(self._asked, max_tokens)
            if self._on_live is None:
                reader.feed(await response.aread())
                return
            await self._on_live(response)
            async with asyncio.timeout(None) as timer:
                async for data in response.aiter_bytes():
                    if ready := reader.feed(data):
                        await self._on_live(ready)
                    if reader.decoder.done and timer.when() is None:
                        timer.reschedule(asyncio.get_running_loop().time() + _END_OF_BODY_SECONDS)
        finally:
            if not response.is_closed:
                await response.aclose()

    def _outcome(self, added: Mapping[str, Any], max_tokens: int) -> LLMResponse:
        response, reader = self.response, self.reader
        if response is not None and not response.is_success:
            rejection = ServerError("" if self.fault else response.text, response.status_code)
            error, asked = rejection.to_error(response.headers), self._asked
            if any(map(rejection.says, added)):
                sent = Sent((), {"model": asked.body["model"], **added}, None, False)
                again = asked.provider._adjustments.resend_error(rejection, error, sent)
                if again and asked.additions(max_tokens) != added:
                    raise again
            raise error
        if reader and (reader.decoder.is_finished or not self.fault):
            self.fault = None  # An answer is enough without its usage.
            reader.end()
            return reader.response()
        # Only the fault's type is told, since its message may hold a header.
        raise ProviderError(f"The request failed with {type(self.fault).__name__}.")

    def _to_keep(self, reply: LLMResponse) -> LLMResponse:
        """It without keys, and for a journal, with the vendor's own text unless that has a key."""
        assert self.reader
        body, secrets = self.reader.body.decode(errors="surrogateescape"), self.secrets
        clean = secrets.clean_response(dataclasses.replace(reply, raw=None, echo={}))
        # A stream may have split a key between events.
        texts = body, reply.content, reply.reasoning, repr(reply.tool_calls)
        if not journal_in(self._context) or any(secrets.clean_text(each) != each for each in texts):
            return clean
        return dataclasses.replace(clean, echo={"body": body})
