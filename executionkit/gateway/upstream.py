"""A vendor behind the gateway: its address, its key, and which requests may go to it."""

import os
import re
import socket
from collections.abc import AsyncIterator, Iterable
from urllib.parse import quote

import aiohttp
import httpx2
import yarl

from ..backends.base import MASK
from ..backends.http.options import read_endpoints, read_url
from ..backends.http.redaction import Secrets
from ..backends.http.transport import IDLE_SECONDS
from ..backends.registry import url_of
from ._refusals import Refused
from .keys import PATTERN

Headers = Iterable[tuple[bytes, bytes]]

_MODELS = r"models(/\w[\w.:@+-]*){0,4}"
# For each vendor, the paths that are metered, and those of the free POSTs.
_PATHS = {
    "openai": ("chat/completions|responses|embeddings", "responses/input_tokens"),
    "anthropic": ("messages", "messages/count_tokens"),
}
# Other headers could choose another account, or at a proxy, another host.
_PASSED = re.compile(
    rb"accept|user-agent|idempotency-key|http-referer|x-title|x-app|originator|session[-_]id"
    rb"|anthropic-version|.*-beta|(x-stainless|x-claude-code|x-codex)-.*"
)
_NOT_RETURNED = re.compile(
    rb"connection|keep-alive|transfer-encoding|trailer|upgrade|alt-svc|date|server|location"
    rb"|content-(encoding|length)|set-cookie|(access-control|proxy)-.*"
)
_ACCOUNT_HEADERS = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=30, sock_read=900)
_LEAST_MASKED = 8  # Characters. A shorter key may be a word of an error's own.


class Upstream:
    """Only the gateway's environment chooses it. Raises `ValueError` if that is wrong.

    Attributes:
        is_set: Whether the environment has a key or an address for it.
    """

    _session: aiohttp.ClientSession | None = None

    def __init__(self, name: str) -> None:
        self._name, self._variable = name, name.upper()
        key = os.environ.get(f"{self._variable}_API_KEY", "").strip()
        token = os.environ.get("ANTHROPIC_AUTH_TOKEN", "").strip() * (name == "anthropic")
        self.is_set = bool(key or token or os.environ.get(f"{self._variable}_BASE_URL"))
        try:
            self._url = read_url(url_of(name), [])
        except ValueError as error:
            message = str(error).replace("base_url", f"{self._variable}_BASE_URL")
            key_advice = f"Put the key in {self._variable}_API_KEY."
            raise ValueError(message.replace("Use api_key= or headers=.", key_advice)) from None
        if not re.fullmatch(r"[!-~]*", key + token):
            raise ValueError(
                "The key has a space, or a character that is not ASCII. Put only the key in "
                f"{self._variable}_API_KEY."
            )
        if name == "openai":
            if "OPENAI_API_BASE" in os.environ and "OPENAI_BASE_URL" not in os.environ:
                raise ValueError(
                    "OPENAI_API_BASE is not read. Put that address in OPENAI_BASE_URL."
                )
            own = {header: os.environ.get(each) for header, each in _ACCOUNT_HEADERS.items()}
            own["authorization"] = key and f"Bearer {key}"
        else:
            own = {"x-api-key": key, "authorization": token and f"Bearer {token}"}
        self._headers = {header: value for header, value in own.items() if value}
        self._endpoint = read_endpoints("aiohttp", self._url, [""], use_proxy=True)[""]
        self._secrets = Secrets("", self._headers, self._endpoint)
        short = [re.escape(each) for each in (key, token) if len(each) >= _LEAST_MASKED]
        self._in_errors = re.compile("|".join([PATTERN, *short]))

    def is_gateway_at(self, port: int) -> bool:
        """Whether its address is what a gateway on this port gives to its clients."""
        is_near = self._url.hostname in ("127.0.0.1", "localhost", "::1", socket.gethostname())
        return is_near and self._url.port == port and self._url.path == f"/{self._name}/v1"

    def is_metered(self, method: str, path: str) -> bool:
        """Raises `Refused` unless it is that, or free. `path` is decoded, and follows /v1/."""
        metered, free = _PATHS[self._name]
        if not re.fullmatch(
            {"GET": _MODELS, "POST": f"{metered}|{free}"}.get(method, "(?!)"), path
        ):
            served = ", ".join(f"{metered}|{free}|models".split("|"))
            raise Refused(
                404,
                "not_served",
                f"A cap cannot hold for this request, so it was not sent. Under /{self._name}/v1/, "
                f"the gateway serves only these, over HTTP: {served}.",
            )
        if not self.is_set:
            raise Refused(
                400,
                "no_vendor_key",
                f"The gateway has no key for this vendor. Give it {self._variable}_API_KEY.",
            )
        return bool(re.fullmatch(metered, path))

    def request(
        self, method: str, path: str, query: str, headers: Headers, body: bytes
    ) -> httpx2.Request:
        query = "&".join(filter(None, (self._url.query, query)))
        url = self._url._replace(path=f"{self._url.path}/{quote(path, '/:@+')}", query=query)
        passed = [
            (n.decode(), v.decode("ascii", "ignore")) for n, v in headers if _PASSED.fullmatch(n)
        ]
        passed += [*self._headers.items(), *[("content-type", "application/json")] * bool(body)]
        return httpx2.Request(method, url.geturl(), headers=passed, content=body)

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        """It uses aiohttp, since httpx2's pool looks at every connection for every request."""
        if self._session is None:
            tls = self._endpoint.tls() or True
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS, ssl=tls),
                cookie_jar=aiohttp.DummyCookieJar(),
                proxy=self._endpoint.proxy,
                timeout=_TIMEOUT,
            )
        try:
            response = await self._session.request(
                request.method,
                yarl.URL(str(request.url), encoded=True),
                headers=request.headers.multi_items(),
                data=request.content or None,
                allow_redirects=False,
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise httpx2.ConnectError("It could not be reached.") from None
        except (aiohttp.ClientError, TimeoutError):
            raise httpx2.ReadError("It gave no reply.") from None
        headers = [
            each for each in response.raw_headers if not _NOT_RETURNED.fullmatch(each[0].lower())
        ]
        return httpx2.Response(
            response.status, headers=headers, stream=_Body(response), request=request
        )

    def masked(self, data: bytes, *, is_error: bool = False) -> bytes:
        """The vendor's key never reaches a client, even if the vendor repeats it."""
        text = self._secrets.clean_text(data.decode("latin-1"))
        return (self._in_errors.sub(MASK, text) if is_error else text).encode("latin-1")

    async def close(self) -> None:
        if self._session:
            await self._session.close()


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        try:
            data = await self._response.content.readany()
        except (aiohttp.ClientError, TimeoutError):
            raise httpx2.ReadError("Its reply was cut.") from None
        if not data:
            raise StopAsyncIteration
        return data

    async def aclose(self) -> None:
        self._response.close()  # If the whole body has come, the connection is already back.


def read_upstreams() -> dict[str, Upstream]:
    upstreams = {name: Upstream(name) for name in _PATHS}
    if not any(each.is_set for each in upstreams.values()):
        raise ValueError(
            "The gateway needs a vendor's key. Export OPENAI_API_KEY or ANTHROPIC_API_KEY, even if "
            "your program reads it from a file. For a server of your own, set OPENAI_BASE_URL."
        )
    return upstreams
