import asyncio
import os

import pytest


@pytest.fixture(params=["httpx", "aiohttp"])
def transport(request):
    return request.param


@pytest.fixture
async def skip(monkeypatch):
    """A function that moves the loop's clock on, so that real sockets need no real waits."""
    loop = asyncio.get_running_loop()
    real, skipped = loop.time, []
    monkeypatch.setattr(loop, "time", lambda: real() + sum(skipped))
    return skipped.append


@pytest.fixture
def bare_environment(monkeypatch):
    """No proxy, authority, key or address that the machine may have set."""
    endings = ("_PROXY", "_API_KEY", "_BASE_URL", "_ENDPOINT", "SSL_CERT_FILE", "SSL_CERT_DIR")
    for name in list(os.environ):
        if name.upper().endswith(endings):
            monkeypatch.delenv(name)
    return monkeypatch
