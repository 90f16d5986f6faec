"""Serving a `Gateway` with uvicorn."""

import contextlib
import logging
import socket

import uvicorn

from .app import Gateway

_KEEP_ALIVE_SECONDS = 120  # Longer than any client's, so that it is the client that closes.
_OPEN_FILES = 65_536  # Each call has two sockets.


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """The socket, and its URL."""
    is_v6 = ":" in host
    family = socket.AF_INET6 if is_v6 else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit that.
    return listener, f"http://{f'[{host}]' if is_v6 else host}:{listener.getsockname()[1]}"


def allow_many_files() -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


class Server(uvicorn.Server):
    """Once it `should_exit`, it takes no new call, and lets those in flight finish.

    Args:
        most_seconds: After that long, it cancels them.
    """

    def __init__(self, gateway: Gateway, most_seconds: int) -> None:
        # Its log may quote a request, and the terminal may belong to another program.
        logging.getLogger("uvicorn.error").disabled = True
        config = uvicorn.Config(
            gateway,
            interface="asgi3",
            lifespan="off",
            http="h11",  # With httptools, `Upgrade: h2c` would lose a request's body.
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=most_seconds,
        )
        super().__init__(config)
        self._gateway = gateway

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._gateway.stop()
        await super().shutdown(sockets)
        await self._gateway.close()
