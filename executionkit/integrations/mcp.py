"""The tools of a Model Context Protocol server, as `Tool`s. Needs the `mcp` extra."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import hashlib
import json
import os
import re
import shlex
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from .._attachments import Content, Document, Image, has_attachment
from .._background import BACKGROUND
from .._util.checks import check_number, check_type
from ..engine.tasks import cancel_all
from ..errors import NoReplyError, ToolError
from ..observability import logger
from ..tools import check_tool
from ..types import Tool

if TYPE_CHECKING:
    import mcp
    import mcp.types

__all__ = ["mcp_tools"]

T = TypeVar("T")

_MAX_PAGES = 1000
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@asynccontextmanager
async def mcp_tools(
    server: str | Sequence[str | os.PathLike[str]],
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    headers: Mapping[str, str] | None = None,
    prefix: str = "",
    timeout: float | None = 30.0,
    connect_timeout: float | None = 60.0,
) -> AsyncIterator[list[Tool]]:
    """Connect to an MCP server, and give its tools. Use it with `async with`.

    The tools are listed once. They work from any thread or event loop until the block ends, which
    also stops a server that it started. A result that the server marks as an error, or a lost
    connection, raises `ToolError` in the tool, so the model sees it. Images and PDFs reach the
    model, and other binary data becomes a note that says what was left out. A tool whose schema
    cannot be used is left out, with a warning. A tool is `idempotent` if the server says that it
    is, or that it is read-only.

    Args:
        server: An http(s) URL, for streamable HTTP. Or a command, for stdio: a list of
            arguments, or a string to split at spaces and quotes. No shell runs it.
        env: For a command. It inherits only a few variables, such as `PATH`, and gets these too.
        cwd: For a command, the folder to run it in.
        headers: For a URL, sent with each request.
        prefix: Put before each name, to keep two servers' tools apart. In a name, characters that
            vendors refuse become `_`, and one that is then too long or taken ends in a hash.
        timeout: Seconds for each tool call, or `None` for no limit.
        connect_timeout: Seconds to start, connect and list the tools, or `None` for no limit.

    Raises:
        ConnectionError: The server could not be started or reached, or did not list its tools.
        ImportError: The `mcp` extra is not installed.
    """
    check_type("prefix", prefix, str, optional=False)
    check_number("timeout", timeout, optional=True, exclusive=True)
    check_number("connect_timeout", connect_timeout, optional=True, exclusive=True)
    try:
        from mcp import Client  # noqa: F401
    except ImportError as error:
        raise ImportError(
            'mcp_tools needs version 2 of the MCP SDK. From a checkout: pip install ".[mcp]"'
        ) from error
    if isinstance(server, str) and re.match(r"https?://", server, re.IGNORECASE):
        if env is not None or cwd is not None:
            raise ValueError("env and cwd are for a command. With a URL, use headers.")
        # Errors name only the host or the program, since the rest may hold a key.
        connection = _Connection(urlsplit(server).netloc.rpartition("@")[2], _http(server, headers))
    else:
        if headers is not None:
            raise ValueError("headers are for an http(s) URL. With a command, use env.")
        command = _read_command(server)
        connection = _Connection(command[0], _stdio(command, env, cwd))
    try:
        listed = await connection.open(connect_timeout)
        names = _safe_names([prefix + each.name for each in listed])
        tools = (connection.tool(e, name, timeout) for e, name in zip(listed, names, strict=True))
        yield [tool for tool in tools if _is_usable(tool)]
    finally:
        await connection.close()


def _read_command(server: object) -> list[str]:
    if isinstance(server, str):
        server = shlex.split(server.replace("\\", "\\\\") if os.name == "nt" else server)
    if not isinstance(server, list | tuple):
        raise TypeError(f"server must be a URL or a command, not {type(server).__name__}.")
    if not server:
        raise ValueError('server is empty. Give a URL, or a command such as ["python", "app.py"].')
    return list(map(os.fspath, server))


@asynccontextmanager
async def _stdio(
    command: list[str], env: Mapping[str, str] | None, cwd: str | os.PathLike[str] | None
) -> AsyncIterator[mcp.Client]:
    from mcp import Client, StdioServerParameters

    program, *args = command
    folder = None if cwd is None else os.fspath(cwd)
    process = StdioServerParameters(command=program, args=args, env=dict(env or {}), cwd=folder)
    async with Client(process) as client:
        yield client


@asynccontextmanager
async def _http(url: str, headers: Mapping[str, str] | None) -> AsyncIterator[mcp.Client]:
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    # No limit on reading: each tool's own timeout bounds its call.
    async with httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(30, read=None)) as http:
        transport = streamable_http_client(url, http_client=http, keep_open_on_network_error=True)
        async with Client(transport) as client:
            yield client


class _Connection:
    """A client, held open in a task of its own, on the loop that runs the sync wrappers.

    In the caller's task, the SDK's task groups would wrap the caller's errors in an
    `ExceptionGroup`, and cancel the caller if the server went away. On the caller's loop, a sync
    wrapper would block the very connection that its tools wait for.
    """

    def __init__(self, title: str, connect: AbstractAsyncContextManager[mcp.Client]) -> None:
        self._title, self._connect = title, connect
        self._loop = BACKGROUND.loop()
        self._listed: asyncio.Future[list[mcp.types.Tool]] = self._loop.create_future()
        self._closing = asyncio.Event()
        self._client: mcp.Client | None = None
        self._task: asyncio.Task[str | None] | None = None

    async def open(self, timeout: float | None) -> list[mcp.types.Tool]:
        return await self._on_loop(self._open(timeout))

    async def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)  # Even if the rest is cancelled.
        await self._on_loop(self._close())

    async def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _open(self, timeout: float | None) -> list[mcp.types.Tool]:
        self._task = asyncio.create_task(self._hold())
        either: list[asyncio.Future[Any]] = [self._listed, self._task]
        await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if self._listed.done():
            return self._listed.result()
        why = self._task.result() if self._task.done() else f"no answer in {timeout} seconds"
        raise ConnectionError(
            f"The MCP server {self._title!r} gave no tools: {why}. Check the command or URL, any "
            "credentials, and connect_timeout."
        )

    async def _close(self) -> None:
        if self._task is None:  # Cancelled before it began to connect.
            return
        try:
            if self._listed.done():
                await asyncio.wait([self._task])
        finally:
            await cancel_all([self._task])

    async def _hold(self) -> str | None:
        """Returns what went wrong, if anything did."""
        try:
            async with self._connect as self._client:
                self._listed.set_result(await _list_tools(self._client))
                await self._closing.wait()
        except Exception as error:
            if self._listed.done():
                logger.warning("The MCP server %r was lost: %s", self._title, _describe(error))
            return _describe(error)
        finally:
            self._client = None
        return None

    def tool(self, listed: mcp.types.Tool, name: str, timeout: float | None) -> Tool:
        async def execute(**arguments: Any) -> Content:
            if self._client is None:
                raise ToolError(f"the connection to the MCP server of {name} is closed.")
            return await self._on_loop(_call(self._client, listed.name, arguments))

        hints = listed.annotations
        repeatable = bool(hints and (hints.read_only_hint or hints.idempotent_hint))
        schema = {"type": "object", "properties": {}, **listed.input_schema}  # Vendors want both.
        description = listed.description or listed.title or ""
        return Tool(name, description, schema, execute, timeout, idempotent=repeatable)


async def _list_tools(client: mcp.Client) -> list[mcp.types.Tool]:
    tools: dict[str, mcp.types.Tool] = {}
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools.update((tool.name, tool) for tool in page.tools)
        # An empty cursor is a cursor, but some servers give one with their last page, every time.
        if page.next_cursor is None or page.next_cursor == cursor == "":
            return list(filter(_is_for_model, tools.values()))
        cursor = page.next_cursor
    raise ToolError(f"its list was not over after {_MAX_PAGES:,} pages")


def _is_for_model(tool: mcp.types.Tool) -> bool:
    """A server may keep a tool for the buttons of its own app, such as one that confirms a sale."""
    match tool.meta:
        case {"ui": {"visibility": visibility}} if visibility is not None:
            return "model" in (visibility if isinstance(visibility, list) else [visibility])
    return True


async def _call(client: mcp.Client, name: str, arguments: dict[str, Any]) -> Content:
    from mcp import MCPError
    from mcp.types import CONNECTION_CLOSED, REQUEST_TIMEOUT

    try:
        result = await client.call_tool(name, arguments)
    except MCPError as error:
        kind = NoReplyError if error.code in (CONNECTION_CLOSED, REQUEST_TIMEOUT) else ToolError
        raise kind(f"the MCP server failed: {_describe(error)}") from error
    parts = list(map(_content_of, result.content))
    data, texts = result.structured_content, [b.text for b in result.content if b.type == "text"]
    if data is not None and not _is_said_by(data, texts):
        parts.append(json.dumps(data, ensure_ascii=False))
    text = "\n".join(each for each in parts if isinstance(each, str))
    if result.is_error:
        raise ToolError(text or "the tool failed, and gave no reason.")
    return parts if has_attachment(parts) else text


def _is_said_by(data: Any, texts: Sequence[str]) -> bool:
    """Servers often repeat their structured data as text, with a block for each item of a list."""

    def is_written(value: Any, text: str) -> bool:
        with contextlib.suppress(ValueError, RecursionError):
            return bool(value == text or value == json.loads(text))
        return False

    value = data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data
    is_listed = isinstance(value, list) and 0 < len(value) == len(texts)
    if is_listed and all(map(is_written, value, texts)):
        return True
    return any(is_written(data, text) or is_written(value, text) for text in texts)


def _content_of(block: mcp.types.ContentBlock) -> str | Image | Document:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[link to {block.name}: {block.uri}]"
    item = block.resource if block.type == "resource" else block
    text: str | None = getattr(item, "text", None)
    if text is not None:
        return text
    why = "only text, images and PDFs can be shown"
    kind = Document if item.mime_type == "application/pdf" else Image
    if kind is Document or str(item.mime_type).startswith("image/"):
        try:
            return kind(base64.b64decode(getattr(item, "blob", None) or getattr(item, "data", "")))
        except ValueError as error:
            why = str(error)
    return f"[{block.type} ({item.mime_type or 'binary'}) left out: {why}]"


def _safe_names(names: Sequence[str]) -> list[str]:
    """Names that vendors take. One that is fine already never changes."""
    taken = {name for name in names if _NAME.fullmatch(name)}
    safe = []
    for name in names:
        new = re.sub(r"[^A-Za-z0-9_-]", "_", name)
        if not _NAME.fullmatch(name) and (new in taken or not _NAME.fullmatch(new)):
            new = f"{new[:55]}_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
        taken.add(new)
        safe.append(new)
    return safe


def _is_usable(tool: Tool) -> bool:
    try:
        check_tool(tool)
    except ValueError as error:
        logger.warning("An MCP tool is left out. %s", error)
        return False
    return True


def _describe(error: BaseException) -> str:
    """An error in words, but for those of the HTTP client, which may quote a URL or a header."""
    from mcp import MCPError

    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, MCPError | ToolError):
        return str(error)
    return getattr(error, "strerror", None) or type(error).__name__
