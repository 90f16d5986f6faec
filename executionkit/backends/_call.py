"""One HTTP request and its reply, under a timeout and a size limit."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from ..errors import LLMError, PermanentError, ProviderError
from ..provider import Flight
from ..types import LLMResponse
from ._body import MAX_BODY_BYTES, Events, Inflater
from ._failures import Failure
from ._http import Exchange
from ._reader import Reader
from ._secrets import Secrets

T = TypeVar("T")

STREAM_TIMEOUTS = 30  # A whole stream may keep us waiting for this many times `timeout`.
_STREAM_BYTES_A_TOKEN = 512  # Each token has an event, so a long stream needs a higher limit.
_MAX_ERROR_BYTES = 2**20
_LINGER_SECONDS = 0.1  # For the end of the body, after the end marker, to keep the connection.


class Call:
    """Raises `Failure` for an error that the server reports, and `LLMError` for any other.

    Attributes:
        headers: The reply's headers.
        accepted: Whether the status was a success, so that the vendor may bill.
    """

    def __init__(
        self, exchange: Exchange, reader: Reader, secrets: Secrets, host: str, timeout: float | None
    ) -> None:
        self.exchange, self.reader = exchange, reader
        self.headers: Mapping[str, str] = {}
        self.accepted = False
        self._secrets, self._host, self._timeout = secrets, host, timeout or math.inf
        self._loop = asyncio.get_running_loop()
        # Only time spent waiting for the server counts, so a slow consumer cannot time out.
        self._patience, self._overall = self._timeout, self._timeout * STREAM_TIMEOUTS
        self._events = Events()
        self._streamed = self._ended = self._may_hold_secret = False

    async def send(
        self, headers: Mapping[str, str], body: bytes, flight: Flight, streamed_tokens: int
    ) -> None:
        self._flight, self._streamed = flight, bool(streamed_tokens)
        status, self.headers = await self._wait(self.exchange.send(headers, body, flight))
        flight.sending()  # A server may answer without reading the body.
        if status >= 300:
            raise Failure(await self._read_error(), status)
        self.accepted = True
        limit = max(MAX_BODY_BYTES, streamed_tokens * _STREAM_BYTES_A_TOKEN)
        self._inflater = Inflater(self.headers, limit)

    async def advance(self) -> bool:
        """Give the reader the next piece of the body. Returns whether more may follow."""
        try:
            data = await self._wait(self.exchange.read())
        except ProviderError:
            if not self.reader.finish:
                raise
            self.reader.flush()  # The answer is whole and paid for. Only its usage may be lost.
            return False
        self._ended = not data
        events = [each for piece in self._inflater.feed(data) for each in self._events.feed(piece)]
        for event in events if data else self._events.end():
            self._may_hold_secret |= self._secrets.occur_in(event.data)
            self.reader.feed(event)
            if self._streamed:
                self._patience = self._timeout
        if data and not self.reader.done:
            return True
        self.reader.flush()
        return False

    async def response(self) -> LLMResponse:
        response = self.reader.response()
        if not self._ended and self.reader.done:
            self._patience = min(self._patience, _LINGER_SECONDS)
            with contextlib.suppress(ProviderError):
                await self._wait(self.exchange.read())
        # A stream may have split a key between events.
        if self._may_hold_secret or response.raw is None:
            return self._secrets.clean_response(response)
        return response

    async def _read_error(self) -> str:
        """As much of an error's body as comes. The status stands without it."""
        body = bytearray()
        with contextlib.suppress(LLMError):
            inflater = Inflater(self.headers, _MAX_ERROR_BYTES)
            while data := await self._wait(self.exchange.read()):
                for piece in inflater.feed(data):
                    body += piece
        return body.decode(errors="replace").strip().removeprefix("data:")

    async def _wait(self, step: Coroutine[Any, Any, T]) -> T:
        began, allowed = self._loop.time(), min(self._patience, self._overall)
        timer = asyncio.timeout_at(began + allowed if allowed < math.inf else None)
        try:
            if allowed <= 0:  # Data that is always ready would never let the timer fire.
                step.close()
                raise self._timed_out()
            async with timer:
                return await step
        except self.exchange.faults as error:
            raise (self._timed_out() if timer.expired() else self._broken(error)) from None
        finally:
            waited = self._loop.time() - began
            self._patience -= waited
            self._overall -= waited

    def _timed_out(self) -> LLMError:
        seconds = self._timeout
        if not self._flight.sent:
            what = f"No connection to {self._host} was made in"
        elif not self._streamed:
            what = f"{self._host} did not finish its reply in"
        elif self._patience <= self._overall:
            what = f"The stream from {self._host} had no event for"
        else:
            what, seconds = f"The stream from {self._host} ran past", seconds * STREAM_TIMEOUTS
        return ProviderError(
            f"{what} {seconds:g} seconds, and timed out. Raise timeout to wait on."
        )

    def _broken(self, error: Exception) -> LLMError:
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        if self._flight.sent:
            return ProviderError(f"The connection to {self._host} broke. {cause}")
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            return PermanentError(
                f"The certificate of {self._host} is not trusted. For a private authority, set "
                f"SSL_CERT_FILE. {cause}"
            )
        return ProviderError(
            f"Could not connect to {self._host}. Check base_url, that the server is running, and "
            f"any proxy on the way. {cause}"
        )
