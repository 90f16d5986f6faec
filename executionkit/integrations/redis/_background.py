"""The one thread for this process's Redis budgets and rate limits."""

from collections import OrderedDict
from typing import Any

from ..._store_thread import StoreThread
from ._connection import Connection


class _RedisThread(StoreThread):
    def __init__(self) -> None:
        super().__init__("Redis")
        # Each budget's totals as last seen. They are kept here because a budget that is made for
        # one call takes its queue with it. A forked child keeps them too.
        self.last_seen: OrderedDict[tuple[str, str], dict[str, Any]] = OrderedDict()

    def reset(self) -> None:
        super().reset()
        self._connections: dict[str, Connection] = {}

    def connection(self, url: str) -> Connection:
        if url not in self._connections:
            self._connections[url] = Connection(url)
        return self._connections[url]

    async def _close(self, queues: list[Any]) -> None:
        for connection in list(self._connections.values()):
            await connection.close()


REDIS_THREAD = _RedisThread()
