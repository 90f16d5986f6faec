import pytest


@pytest.fixture(params=["httpx", "aiohttp"])
def transport(request):
    return request.param
