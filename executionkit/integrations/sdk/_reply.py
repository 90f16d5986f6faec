"""Reading a vendor's reply for its usage and its ending, without changing its bytes."""

import dataclasses
import re

from ...backends.http.errors import ServerError
from ...backends.http.sse import MAX_BODY_BYTES, Event, EventParser
from ...backends.openai.decode import CUT
from ...errors import LLMError, ProviderError
from ...types import LLMResponse
from ._apis import EMBEDDINGS, ChoicesDecoder
from ._request import SdkRequest

_END_OF_EVENT = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_VECTOR = re.compile(rb'"embedding":\s*\[[^]]*]')


class ReplyReader:
    """Holds back a stream's last events, so that the app sees no end before the call is settled.

    Attributes:
        body: All that the vendor has sent.
        failure: The error that the reply reports, or what made it unreadable.
        reports_error: Whether it is the first of these.
    """

    failure: LLMError | None = None
    reports_error = False

    def __init__(self, asked: SdkRequest, max_tokens: int) -> None:
        request = asked.as_ours._replace(max_tokens=max_tokens)
        self.decoder = decoder = asked.api.decoder(request, asked.provider._target())
        if isinstance(decoder, ChoicesDecoder):
            decoder.n = asked.n
        self._asked, self._parser, self.body = asked, EventParser(), bytearray()
        self._max_bytes = max(MAX_BODY_BYTES, decoder.max_bytes(True) * asked.n)
        self._read = 0  # How much of the body has been decoded.
        self._held = bytearray()

    def feed(self, data: bytes) -> bytes:
        """Returns the whole events that may be passed on now."""
        searched = max(len(self.body) - 3, self._read)
        self.body += data
        if not self._asked.is_streamed:
            return b""
        if len(self.body) > self._max_bytes:
            raise ValueError(f"The stream passed {self._max_bytes >> 20} MB, and was dropped.")
        ready = bytearray()
        for end in [each.end() for each in _END_OF_EVENT.finditer(self.body, searched)]:
            self._read_to(end)
            if not (self.failure or self.decoder.is_finished):
                ready += self._held
                self._held.clear()
        return bytes(ready)

    def end(self) -> None:
        self._read_to(len(self.body), is_last=True)
        self.decoder.flush()

    @property
    def lacks_events(self) -> bool:
        """Whether a stream was asked for, and one JSON object came in its place."""
        return self._asked.is_streamed and self.decoder.raw is not None

    @property
    def held(self) -> bytes:
        return bytes(self._held)

    def _read_to(self, end: int, is_last: bool = False) -> None:
        block, self._read = bytes(self.body[self._read : end]), end
        if self._asked.api is EMBEDDINGS:  # Only its usage is needed, and floats are slow to read.
            block = _VECTOR.sub(b'"embedding":[]', block)
        events = self._parser.feed(block) + (self._parser.end() if is_last else [])
        are_added = [self._decode(event) for event in events]
        if not any(are_added):
            self._held += block

    def _decode(self, event: Event) -> bool:
        """Returns whether the event came only because we asked for usage."""
        if self.failure:
            return False
        decoder = self.decoder
        try:
            decoder.feed(event)
        except ServerError as error:
            self.failure, self.reports_error = error.to_error({}), True
        except LLMError as error:
            self.failure = error
        if not (self._asked.adds_usage and isinstance(decoder, ChoicesDecoder)):
            return False
        is_added, decoder.had_only_usage = decoder.had_only_usage, False
        return is_added

    def response(self) -> LLMResponse:
        """Raises `LLMError`, with what is known of the usage, if the reply is not whole."""
        decoder, error = self.decoder, self.failure
        if error is None and decoder.is_finished:
            try:
                return decoder.response()
            except LLMError:  # Such as a refusal or a paused turn, which an app handles by itself.
                is_cut = decoder.is_cut if isinstance(decoder, ChoicesDecoder) else False
                ending = "length" if is_cut or decoder.finish.startswith(CUT) else decoder.finish
                return dataclasses.replace(decoder.partial(), finish_reason=ending or "stop")
        error = error or ProviderError("The stream ended before the reply was complete.")
        if decoder.generated or error.status is None:
            error.partial, error.status = decoder.partial(), None
        raise error
