"""The gateway's ASGI app: check a request, send it on under its key's scope, and pass the reply."""

import asyncio
import contextlib
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping

import httpx2
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Send
from starlette.types import Scope as AsgiScope

from ..backends.http.provider import HTTPProvider
from ..engine.scope import Scope, ThisThreadOnly
from ..errors import LedgerError
from ..integrations.sdk._meter import Meter
from ..integrations.sdk._responses import LiveBody, read_metered, respond
from ..observability import logger
from ..pricing.table import look_up
from ..types import Price
from ._refusals import Refusals, Refused
from .keys import PATTERN
from .upstream import Upstream

# Gives the scope that a key's requests run under, or `None` for a key that is not in use.
FindScope = Callable[[str], Awaitable[Scope | None]]

MOST_BODY_BYTES = 32 * 2**20

_ERROR_EVENT = re.compile(rb'"error": ?[{"]|"type": ?"error"')
_DISCARD_SECONDS = 10
_RECHECK_SECONDS = 0.25  # A request that has waited this long has its key checked again.
_WRONG_KEY = (
    401,
    "invalid_api_key",
    "The key is missing, wrong or revoked. Send the gateway's key, and not the vendor's.",
)


class _NotSent(Refused, httpx2.LocalProtocolError):
    """From its second base, the metered client knows that the vendor has seen nothing."""


class _Meter(Meter):
    """Its price is only for models that have no other."""

    def __init__(self, price: Price | None) -> None:
        super().__init__(None, None, None, None)
        self._usual_price = price

    def _new_provider(self, base_url: str, model: str, is_anthropic: bool) -> HTTPProvider:
        provider = super()._new_provider(base_url, model, is_anthropic)
        may_be_listed = self._usual_price and base_url.startswith("https://")
        if not (may_be_listed and look_up(base_url, model, False)):
            provider.price = self._usual_price
        return provider


class Gateway:
    """An ASGI app. It never logs a request, a reply or a key.

    Args:
        phrases: What to say in place of advice that is for Python.

    Attributes:
        vendor_errors: How many of the vendors' replies had each status of failure.
        requests: How many have come, with or without a key.
        refused: How many of those it has ended with an error of its own.
        first_refusal: The first of those errors, or the first that was for want of budget.
    """

    def __init__(
        self,
        upstreams: dict[str, Upstream],
        find_scope: FindScope,
        price: Price | None,
        phrases: Mapping[str, str],
    ) -> None:
        self._upstreams, self._find_scope, self._meter = upstreams, find_scope, _Meter(price)
        self._phrases, self._open = phrases, set[_Exchange]()
        self.requests = self.refused = 0
        self.vendor_errors = Counter[int]()
        self.first_refusal: Refused | None = None

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        self.requests += 1
        exchange = _Exchange(Request(scope, receive), send, Refusals(scope["path"], self._phrases))
        try:
            await self._answer_until_given_up(exchange)
        except ClientDisconnect:
            return
        except (Refused, LedgerError, httpx2.TransportError) as error:
            await exchange.fail(error)
        except Exception as error:  # Its message and its frames may hold a prompt or a key.
            logger.error("The gateway failed with %s.", type(error).__name__)
            await exchange.fail(Refused(500, "failed", f"It failed with {type(error).__name__}."))
        if given := exchange.refusals.given:
            self.refused += 1
            first = self.first_refusal
            if not first or given.code == "budget_exhausted" != first.code:
                self.first_refusal = given

    async def _answer_until_given_up(self, exchange: "_Exchange") -> None:
        try:
            async with exchange.timer:
                self._open.add(exchange)
                try:
                    await self._answer(exchange)
                finally:
                    self._open.discard(exchange)
                    exchange.end()
        except TimeoutError:
            if not exchange.reason:
                raise
            raise exchange.reason from None
        if exchange.status >= 400 and not exchange.refusals.given:
            self.vendor_errors[exchange.status] += 1

    def stop(self) -> None:
        """Refuse the requests that have not yet been sent. Their clients may try again."""
        for each in self._open:
            if not each.is_posted:
                each.give_up(Refused(503, "stopping", "The gateway is stopping. Nothing was sent."))

    async def _answer(self, exchange: "_Exchange") -> None:
        request = exchange.request
        if "origin" in request.headers or request.headers.get("sec-fetch-site", "none") != "none":
            raise Refused(
                403, "browser", "A web page may not call the gateway. Call it from a server."
            )
        scope, checked_at = await self._scope_of(request), time.monotonic()
        found = re.fullmatch(r"/(openai|anthropic)/v1/(.*?)/?", request.scope["path"], re.DOTALL)
        if not found:
            raise Refused(
                404, "not_served", "The gateway's paths begin /openai/v1/ or /anthropic/v1/."
            )
        exchange.upstream = upstream = self._upstreams[found[1]]
        is_metered = upstream.is_metered(request.method, found[2])
        query, body = request.scope["query_string"].decode("latin-1"), await _read_body(exchange)
        sent = upstream.request(request.method, found[2], query, request.scope["headers"], body)
        if not is_metered:
            exchange.is_posted = True
            await exchange.pass_on(await upstream.send(sent))
            return
        try:
            asked = read_metered(sent, self._meter)
        except ValueError as error:
            raise Refused(400, "refused", f"This request was not sent. {error}") from None
        assert asked

        async def post(ready: httpx2.Request) -> httpx2.Response:
            if time.monotonic() - checked_at > _RECHECK_SECONDS:
                try:
                    await self._scope_of(request)
                except Refused:
                    raise _NotSent(*_WRONG_KEY) from None
                except LedgerError as error:
                    raise _NotSent(503, "ledger_failed", str(error)) from None
            exchange.is_posted = True
            return await upstream.send(ready)

        exchange.watch_client(is_streamed=asked.is_streamed)
        with ThisThreadOnly(scope):
            response = await respond(asked, post, exchange.refusals)
        await exchange.pass_on(response)

    async def _scope_of(self, request: Request) -> Scope:
        """A client may send one key in two headers, or a key of its own in one of them."""
        names = "authorization", "x-api-key", "api-key"
        given = (request.headers.get(each, "").rpartition(" ")[2] for each in names)
        for secret in dict.fromkeys(each for each in given if re.fullmatch(PATTERN, each)):
            if scope := await self._find_scope(secret):
                return scope
        raise Refused(*_WRONG_KEY)

    async def close(self) -> None:
        for each in self._upstreams.values():
            await each.close()


async def _read_body(exchange: "_Exchange") -> bytes:
    request = exchange.request
    if request.headers.get("content-encoding", "identity") != "identity":
        raise Refused(
            415, "refused", "A compressed request cannot be priced. Send it as plain JSON."
        )
    body, stated = bytearray(), int(request.headers.get("content-length", 0))
    if stated <= MOST_BODY_BYTES:
        async with contextlib.aclosing(request.stream()) as pieces:
            async for piece in pieces:
                body += piece
                if len(body) > MOST_BODY_BYTES:
                    break
            else:
                exchange.is_read = True
    if max(stated, len(body)) > MOST_BODY_BYTES:
        limit = MOST_BODY_BYTES >> 20
        raise Refused(413, "too_large", f"A request may have {limit} MB. Send a smaller one.")
    return bytes(body)


class _Exchange:
    """One client's request, and what it has been sent so far.

    Attributes:
        timer: Enter it around the work. It ends that once there is a `reason` to give up.
        status: That of the reply, once it has begun.
    """

    upstream: Upstream
    is_read = is_posted = _is_over = False
    status = 0
    reason: Exception | None = None
    _left: asyncio.Future[Message] | None = None

    def __init__(self, request: Request, send: Send, refusals: Refusals) -> None:
        self.request, self._send, self.refusals = request, send, refusals
        self.timer = asyncio.timeout(None)

    def watch_client(self, *, is_streamed: bool) -> None:
        """A plain call that has been sent is billed in any case, so it goes on to its true cost."""

        def on_leave(_: object) -> None:
            if is_streamed or not self.is_posted:
                self.give_up(ClientDisconnect())

        self._left = asyncio.ensure_future(self.request.receive())
        self._left.add_done_callback(on_leave)

    def give_up(self, reason: Exception) -> None:
        if not (self._is_over or self.reason):
            self.reason = reason
            self.timer.reschedule(0)

    def end(self) -> None:
        self._is_over = True
        if self._left:
            self._left.cancel()

    async def pass_on(self, response: httpx2.Response) -> None:
        try:
            if 300 <= response.status_code < 400:
                raise Refused(
                    502, "redirected", "The vendor redirected. Check the gateway's base URL."
                )
            if not isinstance(response.stream, LiveBody):
                body = await response.aread()
                body = self.upstream.masked(body, is_error=not response.is_success)
                await self._begin(response, {b"content-length": b"%d" % len(body)})
                await self._write(body, is_last=True)
                return
            await self._begin(response, {b"x-accel-buffering": b"no"})
            async for data in response.stream:
                await self._write(
                    self.upstream.masked(data, is_error=bool(_ERROR_EVENT.search(data)))
                )
            await self._write(b"", is_last=True)
        finally:
            await response.aclose()

    async def fail(self, error: Exception) -> None:
        if self.status:  # If it has had its error event, this is for an SDK's own reader.
            await self._write(
                b"" if self.refusals.given else self.refusals.event(error), is_last=True
            )
        else:
            response = self.refusals.response(error)
            await self._send(_start(response.status_code, response.headers.raw))
            await self._write(response.content)
            if not (self.is_read or self.reason or "expect" in self.request.headers):
                await self._discard_body()
            await self._write(b"", is_last=True)

    async def _discard_body(self) -> None:
        """A client that reads only once it has sent everything would see a broken connection."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                while (await self.request.receive()).get("more_body"):
                    pass

    async def _begin(self, response: httpx2.Response, own: dict[bytes, bytes]) -> None:
        self.status = response.status_code
        theirs = (each for each in response.headers.raw if each[0].lower() not in own)
        headers = [(name, self.upstream.masked(value, is_error=True)) for name, value in theirs]
        await self._send(_start(response.status_code, [*headers, *own.items()]))

    async def _write(self, data: bytes, *, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})


def _start(status: int, headers: list[tuple[bytes, bytes]]) -> dict[str, object]:
    return {"type": "http.response.start", "status": status, "headers": headers}
