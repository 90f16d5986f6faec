"""A small HTTP server on loopback, and a vendor on it that keeps its own bill."""

import asyncio
import contextlib
import json
import threading
from dataclasses import dataclass, field


@dataclass
class Request:
    path: str
    headers: dict[str, str]
    body: bytes
    writer: asyncio.StreamWriter = field(repr=False)

    @property
    def json(self):
        return json.loads(self.body)

    async def respond(self, body, status=200, headers=None):
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        self.begin(status, {"content-length": len(body), **(headers or {})})
        self.writer.write(body)
        await self.writer.drain()

    def begin(self, status=200, headers=None):
        headers = {"content-type": "application/json", **(headers or {})}
        lines = [f"HTTP/1.1 {status} X", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
        self.writer.write("\r\n".join(lines).encode())

    def begin_chunks(self, status=200, headers=None):
        defaults = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        self.begin(status, {**defaults, **(headers or {})})

    async def chunk(self, data):
        """Send one chunk. An empty one ends the body."""
        self.writer.write(b"%x\r\n%s\r\n" % (len(data), data))
        await self.writer.drain()

    def cut(self):
        self.writer.close()


class Server:
    """Calls `async handler(request)` for each request. Use it with `async with`."""

    def __init__(self, handler):
        self.handler = handler
        self.requests = []
        self.connections = 0
        self._open = {}

    @property
    def open_connections(self):
        return len(self._open)

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=2048)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/v1"
        return self

    async def __aexit__(self, *exc_info):
        await asyncio.sleep(0)  # Let connections that were just accepted reach _serve.
        self._server.close()
        while self._open:
            for task in self._open:
                task.cancel()
            await asyncio.wait(list(self._open))
        await self._server.wait_closed()

    async def _serve(self, reader, writer):
        self.connections += 1
        self._open[asyncio.current_task()] = writer
        try:
            while not writer.is_closing():
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
                headers = {k.lower(): v.strip() for k, _, v in (x.partition(":") for x in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                self.requests.append(request := Request(first.split()[1], headers, body, writer))
                await self.handler(request)
        except (ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass  # The client went away, or the test is over.
        finally:
            writer.close()
            del self._open[asyncio.current_task()]


def completion(text, prompt_tokens=10, completion_tokens=5, finish_reason="stop"):
    message = {"role": "assistant", "content": text}
    return {
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens},
    }


class Vendor(Server):
    """An OpenAI-style server that bills each request as it arrives, and honours `max_tokens`.

    `answer(messages)` gives the text. `before_reply(request)` is awaited after billing.
    """

    def __init__(self, answer=lambda messages: "ok", output_tokens=5, before_reply=None):
        super().__init__(self.serve)
        self.answer, self.output_tokens, self.before_reply = answer, output_tokens, before_reply
        self.billed_calls = self.billed_input = self.billed_output = 0

    async def serve(self, request):
        asked = request.json
        output = min(self.output_tokens, asked["max_tokens"])
        self.billed_calls += 1
        self.billed_input += 10
        self.billed_output += output
        if self.before_reply:
            await self.before_reply(request)
        finish = "stop" if output == self.output_tokens else "length"
        await request.respond(completion(self.answer(asked["messages"]), 10, output, finish))


@contextlib.contextmanager
def in_thread(server):
    """Run a server on a loop of its own, for tests of sync code."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield asyncio.run_coroutine_threadsafe(server.__aenter__(), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(server.__aexit__(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
