"""The connections to one Redis server or cluster."""

import asyncio
import functools
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any
from urllib.parse import quote, urlsplit

from ..._util.checks import check_type
from ..._util.process import require_extra
from ...errors import FatalError
from ...observability import logger

TIMEOUT_SECONDS = 2.0
MAX_CONNECTIONS = 16
MAX_NAME_CHARS = 512
FORMAT = "v1"

_warned_servers: set[str] = set()  # Several URLs can lead to one server.


class RedisUnavailableError(FatalError):
    """Redis could not be reached or refused to work, so no call was sent. Never retried."""


@functools.lru_cache(maxsize=64)
def address_of(url: str) -> str:
    """Check a URL, and give it without its credentials and options."""
    require_extra("redis", "redis")
    from redis.asyncio.connection import parse_url

    check_type("url", url, str, optional=False)
    try:
        parts, options = urlsplit(url), parse_url(url)
        # An @ further on is the end of a password that was not escaped.
        stray = "@" in parts.path + parts.query + parts.fragment
        valid = ("host" in options or "path" in options) and not stray
    except ValueError:  # Its message may quote the password.
        valid = False
    if not valid:
        raise ValueError(
            "url must be like redis://host:6379/0, rediss://user:password@host or unix:///path, "
            "with any password percent-encoded."
        )
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def key_prefix(kind: str, name: str) -> str:
    """The braces put a name's keys in one slot of a cluster. Escaping keeps names apart."""
    check_type("name", name, str, optional=False)
    if not 1 <= len(name) <= MAX_NAME_CHARS:
        raise ValueError(f"name must have 1 to {MAX_NAME_CHARS} characters, not {len(name):,}.")
    return f"executionkit:{FORMAT}:{kind}:{{{quote(name, safe='', errors='surrogatepass')}}}"


@functools.cache
def load_script(name: str) -> tuple[str, str]:
    """A script's text and its SHA-1."""
    parts = [name] if name == "records" else ["line", name]
    text = "".join((files(__package__) / f"{each}.lua").read_text() for each in parts)
    return text, hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()


class Connection:
    """Used only on one store thread's loop."""

    def __init__(self, url: str) -> None:
        from redis.asyncio import Redis

        self._url = url
        self._server: Any = Redis.from_url(url, protocol=2)
        self._cluster: Any = None
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)
        self._is_reachable = False
        self._checked_client: Any = None
        self._policies: dict[str, str] = {}  # The eviction policy of each server with a maxmemory.

    async def check(self) -> None:
        """After a failure, ask something harmless first, so that fewer requests are in doubt."""
        if not self._is_reachable and not self._cluster:
            async with asyncio.timeout(TIMEOUT_SECONDS), self._slots:
                await self._server.ping()

    async def warn_of_eviction(self, keys_expire: bool) -> None:
        """Warn once for each server that may evict the caller's keys. This never fails."""
        # A cluster is found only when a request is redirected, and its nodes are checked then.
        if (client := self._cluster or self._server) is not self._checked_client:
            self._checked_client = client
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS), self._slots:
                    await self._read_policies()
            except Exception as error:  # Its message may quote the password.
                logger.info(
                    "Could not read the eviction policy of Redis at %s (%s). Calls go on.",
                    address_of(self._url),
                    type(error).__name__,
                )
        for server, policy in self._policies.items():
            is_safe = policy == "noeviction" or (policy.startswith("volatile") and not keys_expire)
            if not is_safe and server not in _warned_servers:
                _warned_servers.add(server)
                logger.warning(
                    "Redis at %s has a maxmemory and maxmemory-policy %s. When it is full, it may "
                    "evict budgets and rate limits, and so forget what was spent. Set "
                    "maxmemory-policy to noeviction, or use a separate server.",
                    server,
                    policy,
                )

    async def _read_policies(self) -> None:
        """Read them with INFO, since hosted servers often disable CONFIG."""
        if self._cluster:
            replies = {
                node.name: await self._cluster.info("memory", target_nodes=node)
                for node in self._cluster.get_primaries()
            }
        else:
            options = {"port": 6379, **self._server.get_connection_kwargs()}
            server = options.get("path") or f"{options['host']}:{options['port']}"
            replies = {server: await self._server.info("memory")}
        self._policies = {
            server: memory["maxmemory_policy"]
            for server, memory in replies.items()
            if memory["maxmemory"]
        }

    async def run(self, script: str, keys: Sequence[str], request: str) -> Any:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), self._slots:
                reply = await self._evaluate(script, len(keys), *keys, request)
        except Exception:
            self._is_reachable = False
            raise
        self._is_reachable = True
        return reply

    async def _evaluate(self, script: str, *arguments: object) -> Any:
        from redis.asyncio import RedisCluster
        from redis.exceptions import AskError, NoScriptError, ReadOnlyError

        text, sha = load_script(script)
        client = self._cluster or self._server
        try:
            try:
                return await client.evalsha(sha, *arguments)
            except NoScriptError:
                return await client.eval(text, *arguments)
        except ReadOnlyError:
            # After a failover, redis-py stays with the old primary. The name leads to the new one.
            await self._server.connection_pool.disconnect()
            raise
        except AskError:  # Or its subclass, MOVED: the server is one node of a cluster.
            self._cluster = self._cluster or RedisCluster.from_url(self._url, protocol=2)
            return await self._cluster.eval(text, *arguments)

    async def close(self) -> None:
        for client in filter(None, (self._server, self._cluster)):
            await client.aclose()


def unavailable(url: str, what: str, cause: Exception) -> RedisUnavailableError:
    from redis.asyncio.connection import parse_url

    reason = str(cause).rstrip(".") or f"no answer in {TIMEOUT_SECONDS:g} s"
    if password := parse_url(url).get("password"):
        reason = reason.replace(password, "[redacted]")
    return RedisUnavailableError(
        f"Redis at {address_of(url)} could not be reached or used for {what} ({reason}). No call "
        "is sent without it. Check the server and the url."
    )
