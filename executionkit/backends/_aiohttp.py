"""The aiohttp transport."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

import aiohttp
from aiohttp.abc import AbstractStreamWriter

from ..provider import Flight
from ._http import IDLE_SECONDS, Endpoint

Client = aiohttp.ClientSession

_NO_TIMEOUT = aiohttp.ClientTimeout()


class _Body(aiohttp.BytesPayload):
    """Tells the flight when it is written, which is once a connection has been made."""

    def __init__(self, data: bytes, flight: Flight) -> None:
        # The data is set afterwards, since aiohttp warns of any body over a megabyte.
        super().__init__(b"", content_type="application/json")
        self._value, self._size, self._flight = data, len(data), flight

    async def write_with_length(
        self, writer: AbstractStreamWriter, content_length: int | None
    ) -> None:
        self._flight.sending()
        await writer.write(self._value)


class ClientExchange:
    """A request through a session, which may be the user's own."""

    faults: tuple[type[Exception], ...] = (
        OSError,
        aiohttp.ClientError,
        aiohttp.http.HttpProcessingError,
    )

    def __init__(self, client: Client, url: str) -> None:
        self._client, self._url = client, url
        self._response: aiohttp.ClientResponse | None = None

    async def send(
        self, headers: Mapping[str, str], body: bytes, flight: Flight
    ) -> tuple[int, Mapping[str, str]]:
        self._response = response = await self._client.post(
            self._url,
            data=_Body(body, flight),
            headers=headers,
            allow_redirects=False,
            auto_decompress=False,
            raise_for_status=False,
            timeout=_NO_TIMEOUT,
        )
        self._content = response.content
        return response.status, response.headers

    async def read(self) -> bytes:
        return await self._content.readany()

    async def close(self) -> None:
        # aiohttp has already taken the connection back if the whole body arrived.
        if self._response is not None:
            self._response.close()


class Pool:
    def __init__(self, endpoint: Endpoint) -> None:
        self.url = endpoint.url
        self.calls = 0
        self.retired = False
        connector = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=IDLE_SECONDS, ssl=endpoint.tls() or True
        )
        self.session = Client(
            connector=connector, cookie_jar=aiohttp.DummyCookieJar(), proxy=endpoint.proxy
        )

    def exchange(self) -> _PooledExchange:
        return _PooledExchange(self)

    async def retire(self) -> None:
        self.retired = True
        if not self.calls:
            await self.session.close()
            await asyncio.sleep(0)  # Sockets close on the loop's next turn.


class _PooledExchange(ClientExchange):
    def __init__(self, pool: Pool) -> None:
        super().__init__(pool.session, pool.url)
        self._pool = pool
        pool.calls += 1

    async def close(self) -> None:
        await super().close()
        self._pool.calls -= 1
        if self._pool.retired:
            await self._pool.retire()
