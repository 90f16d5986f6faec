"""What the SDK is given: the vendor's reply, a recorded one, or our refusal."""

import datetime
import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import httpx2

from ...engine.attempt import Call
from ...engine.call import run_call
from ...engine.channel import Channel
from ...engine.messages import spent_on_reasoning
from ...engine.retry import RetryConfig
from ...engine.scope import CONTEXT
from ...errors import BudgetExhaustedError, ExecutionKitError, JournalError, PatternError
from ...journal import journal_in
from ...types import LLMResponse
from ._apis import read_body
from ._meter import Meter
from ._relay import Post, Relay
from ._reply import ReplyReader
from ._request import SdkRequest

_SDK_RETRIES = RetryConfig(retryable=())  # The SDK makes each further attempt itself.
_BODY_HEADERS = (b"content-encoding", b"content-length", b"transfer-encoding")


class Refusals(Protocol):
    """Words our errors for the client of one request. `mask` takes the keys out of a text."""

    def response(self, error: Exception, mask: Callable[[str], str] = str) -> httpx2.Response: ...

    def event(self, error: Exception, mask: Callable[[str], str] = str) -> bytes:
        """What ends a stream that has begun."""


def read_metered(request: httpx2.Request, meter: Meter) -> SdkRequest | None:
    """`None` for a free request. Raises `ValueError` for one that cannot be metered."""
    try:
        found = read_body(request)
        return found and SdkRequest(request, *found, meter)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(
            f"The request is not in its API's form: {str(error).rstrip('.')}."
        ) from None


def read_request(request: httpx2.Request, meter: Meter) -> SdkRequest | httpx2.Response | None:
    """A request to meter, a refusal, or `None` if it is to pass as it is."""
    try:
        return read_metered(request, meter)
    except ValueError as error:
        reason = str(error)
    context = CONTEXT.get()
    if not (context.budgets.limits() or ((journal := journal_in(context)) and journal.replay_only)):
        return None
    what = "A budget cannot hold" if context.budgets.limits() else "A journal cannot replay it"
    remedy = "To send it all the same, use a client that is not metered."
    return _ForSdks(request).response(
        ValueError(f"{what}, so this request was not sent. {reason} {remedy}")
    )


async def respond(
    asked: SdkRequest, post: Post, refusals: Refusals | None = None
) -> httpx2.Response:
    refusals = refusals or _ForSdks(asked.original)
    if not asked.is_streamed:
        return await Responder(asked, post, refusals, None).run()
    # The call goes on in its own task, as fast as the vendor writes. If it waited for the app, a
    # stream that the app had dropped, or read slowly, would keep other calls from the budget.
    channel = Channel[Any]()

    async def produce() -> None:
        with channel.unbounded():
            await channel.put(await Responder(asked, post, refusals, channel).run())

    channel.open(produce, holds_reservations=False)
    try:
        first: httpx2.Response = await channel.get()
    except BaseException:
        await channel.close()
        raise
    return first


class LiveBody(httpx2.AsyncByteStream):
    """Closing it cancels a call that has not ended."""

    def __init__(self, channel: Channel[Any]) -> None:
        self._channel = channel

    def __aiter__(self) -> Any:
        return self

    async def __anext__(self) -> bytes:
        try:
            item: bytes | httpx2.Response = await self._channel.get()
        except RuntimeError:
            if not self._channel.is_closed:
                raise
            raise httpx2.ReadError("The stream was closed.") from None
        if not isinstance(item, bytes):
            raise StopAsyncIteration
        return item

    async def aclose(self) -> None:
        await self._channel.close()


class Responder:
    """Runs one call. Once a stream has begun, its ending goes to `channel`."""

    _live: httpx2.Response | None = None

    def __init__(
        self, asked: SdkRequest, post: Post, refusals: Refusals, channel: Channel[Any] | None
    ) -> None:
        self._refusals = refusals
        self._asked, self._channel, self._began = asked, channel, time.monotonic()
        self._context = CONTEXT.get().with_defaults(retry=_SDK_RETRIES)
        self._relay = Relay(asked, self._context, post, self._pass_on if channel else None)

    async def run(self) -> httpx2.Response:
        try:
            return await self._answer()
        finally:  # The relay is in cycles of references, and its bodies may be large.
            self._relay.response = self._relay.reader = None

    async def _answer(self) -> httpx2.Response:
        asked, relay = self._asked, self._relay
        try:
            async with relay.timer:
                call = Call(relay, asked.provider, self._context, caller_retries=True)
                reply = await run_call(call)
            self._check_whole(reply)
            if relay.response is None:
                return self._replay(reply)
        except TimeoutError:
            if not relay.timer.expired():
                raise
            raise httpx2.PoolTimeout(
                f"The request waited {asked.wait_seconds:g} seconds for room in a budget or a rate "
                "limit, and was not sent. Raise timeout, or lower the output limit.",
                request=asked.original,
            ) from None
        except (ExecutionKitError, ValueError, TypeError) as error:
            if error is not relay.failure:
                return await self._refuse(error)
        if relay.fault:
            raise relay.fault
        assert relay.response is not None
        if self._live is not None:
            return await self._end_stream(self._live)
        if relay.failure and (content := self._masked(relay.response.content)):
            return self._copy(relay.response, content=content)
        return relay.response

    def _check_whole(self, reply: LLMResponse) -> None:
        asked = self._asked
        if reply.was_truncated and asked.own_limit is None:
            raise PatternError(
                f"The request had no output limit, so it was given {asked.as_ours.max_tokens:,} "
                f"tokens, and the reply was cut there.{spent_on_reasoning(reply)} Give it a higher "
                f"{' or '.join(asked.api.limits)}.",
                partial=reply,
            )
        if self._relay.reader:
            _check_is_stream(self._relay.reader, reply)

    def _replay(self, reply: LLMResponse) -> httpx2.Response:
        if "body" not in reply.echo:
            raise JournalError(
                "The recorded reply held the key, so it was not kept. Take it out of the prompt."
            )
        content, kind = reply.echo["body"].encode(errors="surrogateescape"), "application/json"
        if self._asked.is_streamed:
            reader, kind = ReplyReader(self._asked, 0), "text/event-stream"
            content = reader.feed(content)
            reader.end()
            _check_is_stream(reader, reply)
            content += reader.held
        return self._copy(httpx2.Response(200, headers={"content-type": kind}), content=content)

    async def _pass_on(self, item: httpx2.Response | bytes) -> None:
        assert self._channel
        if isinstance(item, httpx2.Response):
            item = self._live = self._copy(item, stream=LiveBody(self._channel))
        await self._channel.put(item)

    async def _end_stream(self, live: httpx2.Response) -> httpx2.Response:
        reader, failure = self._relay.reader, self._relay.failure
        assert reader
        is_shown = (reader.reports_error or reader.decoder.is_finished) and not reader.lacks_events
        if failure and not is_shown:
            return await self._refuse(failure)  # An SDK would take the end for a whole reply's.
        await self._pass_on((failure and self._masked(reader.held)) or reader.held)
        return live

    async def _refuse(self, error: Exception) -> httpx2.Response:
        mask = self._relay.secrets.clean_text
        if self._live is None:
            return self._refusals.response(error, mask)
        await self._pass_on(self._refusals.event(error, mask))
        raise httpx2.ReadError(str(error))  # For a reader that ignores the event.

    def _masked(self, content: bytes) -> bytes | None:
        """`None` if it holds no key."""
        text = content.decode(errors="surrogateescape")
        clean = self._relay.secrets.clean_text(text)
        return None if clean == text else clean.encode(errors="surrogateescape")

    def _copy(self, response: httpx2.Response, **body: Any) -> httpx2.Response:
        """With another body, which is already decompressed."""
        copy = httpx2.Response(
            response.status_code,
            headers=[each for each in response.headers.raw if each[0].lower() not in _BODY_HEADERS],
            request=self._asked.original,
            extensions=response.extensions,
            **body,
        )
        copy.elapsed = datetime.timedelta(seconds=time.monotonic() - self._began)
        return copy


def _check_is_stream(reader: ReplyReader, reply: LLMResponse) -> None:
    if reader.lacks_events:
        raise PatternError(
            "The server answered a request for a stream with plain JSON, which an SDK would read "
            "as an empty reply. Ask this server without stream.",
            partial=reply,
        )


class _ForSdks(NamedTuple):
    """Refusals in a form that the SDKs of both vendors read."""

    request: httpx2.Request

    def event(self, error: Exception, mask: Callable[[str], str] = str) -> bytes:
        return b"event: error\ndata: %s\n\n" % self.response(error, mask).content

    def response(self, error: Exception, mask: Callable[[str], str] = str) -> httpx2.Response:
        is_budget, message = isinstance(error, BudgetExhaustedError), str(error)
        if "the provider" in message:
            message += " Here, that is an argument of the metered client."
        code = "budget_exhausted" if is_budget else "refused"
        details = {"type": "executionkit", "code": code, "message": message}
        if isinstance(partial := getattr(error, "partial", None), LLMResponse):
            details["partial"] = mask(partial.content)
        status = 402 if is_budget else getattr(error, "status", None) or 400
        response = httpx2.Response(
            status,
            headers={"x-should-retry": "false", "content-type": "application/json"},
            content=json.dumps({"type": "error", "error": details}),
            request=self.request,
        )
        response.elapsed = datetime.timedelta()
        return response
