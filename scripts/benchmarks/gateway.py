"""What the gateway adds to a call and to its first token, and its memory with 500 open streams.

Run `python -m scripts.benchmarks.gateway`. To measure LiteLLM's proxy too, install it in an
environment of its own, and pass `--litellm PATH/bin/litellm`. Everything listens on loopback. It
exits with 1 if the gateway misses a target.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
from aiohttp import web

MOST_CPU_MS, MOST_DELAY_MS, MOST_MEGABYTES, STREAMS = 3, 10, 300, 500
ASK = {"model": "small", "max_tokens": 50, "messages": [{"role": "user", "content": "Ferry?"}]}
USAGE = {"prompt_tokens": 14, "completion_tokens": 6, "total_tokens": 20}
VENDOR_KEY = "sk-vendor-0123456789abcdefghij"
# With these, LiteLLM sends no telemetry, and fetches none of its lists.
LISTS = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS BLOG_POSTS POLICY_TEMPLATES AUTOROUTER_PRESETS"
OFFLINE = {f"LITELLM_LOCAL_{each}": "True" for each in LISTS.split()}
OFFLINE |= {"LITELLM_TELEMETRY_DISABLED": "true", "HF_HUB_OFFLINE": "1"}
OFFLINE |= {"LITELLM_MODE": "PRODUCTION"}  # It then reads no .env file.


class Target(NamedTuple):
    url: str
    key: str
    process: psutil.Process | None = None

    def cpu(self) -> float:
        return sum(self.process.cpu_times()[:2]) if self.process else 0.0


def event(kind: str, text: str, ending: str | None, **more: Any) -> dict[str, Any]:
    choice = {"index": 0, kind: {"role": "assistant", "content": text}, "finish_reason": ending}
    return {"id": "1", "created": 1, "model": "small", "choices": [choice], **more}


async def answer(request: web.Request) -> web.StreamResponse:
    body = await request.json()
    if not body.get("stream"):
        return web.json_response(event("message", "At nine.", "stop", usage=USAGE))
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    await response.write(f"data: {json.dumps(event('delta', 'At', None))}\n\n".encode())
    if body["messages"][0]["content"] == "hold":
        await asyncio.sleep(600)
    last = json.dumps(event("delta", " nine.", "stop", usage=USAGE))
    await response.write_eof(f"data: {last}\n\ndata: [DONE]\n\n".encode())
    return response


def run_vendor(port: int) -> None:
    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    web.run_app(app, host="127.0.0.1", port=port, print=None, backlog=2048, shutdown_timeout=0)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as each:
        return int(each.getsockname()[1])


def wait_for(port: int) -> None:
    for _ in range(1200):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise TimeoutError(f"Nothing listens on port {port}.")


@contextlib.contextmanager
def running(command: Sequence[object], port: int, **env: str) -> Iterator[psutil.Process]:
    words, quiet = [*map(str, command), "--port", str(port)], subprocess.DEVNULL
    with subprocess.Popen(words, env=os.environ | env, stdout=quiet, stderr=quiet) as process:
        try:
            wait_for(port)
            yield psutil.Process(process.pid)
        finally:
            process.kill()


@contextlib.contextmanager
def gateway(vendor: str, folder: Path) -> Iterator[Target]:
    command, ledger = [sys.executable, "-m", "executionkit"], ["--ledger", str(folder / "spend.db")]
    add = [*command, "keys", "add", "ada", "--usd-per-day", "1000", *ledger]
    key, port = subprocess.check_output(add, text=True, stderr=subprocess.DEVNULL), free_port()
    serve = [*command, "serve", *ledger, "--price", "1,5"]
    with running(serve, port, OPENAI_BASE_URL=vendor, OPENAI_API_KEY=VENDOR_KEY) as process:
        yield Target(f"http://127.0.0.1:{port}/openai/v1", key.strip(), process)


@contextlib.contextmanager
def litellm(program: Path, vendor: str, folder: Path) -> Iterator[Target]:
    """It has no database here, and so no budgets."""
    model, port = {"model": "openai/small", "api_base": vendor, "api_key": VENDOR_KEY}, free_port()
    key = f"sk-{os.urandom(20).hex()}"
    config = {
        "model_list": [{"model_name": "small", "litellm_params": model}],
        "general_settings": {"master_key": key},
        "litellm_settings": {"telemetry": False},
    }
    (path := folder / "litellm.yaml").write_text(json.dumps(config))
    with running([program, "--config", path, "--host", "127.0.0.1"], port, **OFFLINE) as process:
        yield Target(f"http://127.0.0.1:{port}/v1", key, process)


async def measure(target: Target) -> list[float]:
    """CPU for a call at 1 and 64 in flight, the median time to a first token, and megabytes."""
    url, headers = f"{target.url}/chat/completions", {"authorization": f"Bearer {target.key}"}
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(headers=headers, connector=connector) as client:

        async def calls(count: int) -> None:
            for _ in range(count):
                async with client.post(url, json=ASK, raise_for_status=True) as reply:
                    await reply.read()

        async def first_token(**more: Any) -> tuple[aiohttp.ClientResponse, float]:
            began = time.perf_counter()
            reply = await client.post(
                url, json=ASK | {"stream": True} | more, raise_for_status=True
            )
            while b"At" not in await reply.content.readline():
                assert not reply.content.at_eof()
            return reply, (time.perf_counter() - began) * 1000

        await calls(50)
        figures, delays = [], []
        for callers in 1, 64:
            before = target.cpu()
            await asyncio.gather(*(calls(1280 // callers) for _ in range(callers)))
            figures.append((target.cpu() - before) * 1000 / 1280)
        for _ in range(200):
            reply, delay = await first_token()
            await reply.read()
            delays.append(delay)
        hold = [{"role": "user", "content": "hold"}]
        streams = await asyncio.gather(*(first_token(messages=hold) for _ in range(STREAMS)))
        megabytes = target.process.memory_info().rss / 2**20 if target.process else 0
        for reply, _ in streams:
            reply.close()
        return [*figures, statistics.median(delays), megabytes]


def main(peer: Path | None) -> bool:
    vendor = multiprocessing.get_context("spawn").Process(
        target=run_vendor, args=[port := free_port()]
    )
    vendor.start()
    try:
        wait_for(port)
        url = f"http://127.0.0.1:{port}/v1"
        direct, found = asyncio.run(measure(Target(url, VENDOR_KEY)))[2], {}
        with tempfile.TemporaryDirectory() as folder:
            starts = {"executionkit serve": gateway(url, Path(folder))}
            starts |= {"LiteLLM": litellm(peer, url, Path(folder))} if peer else {}
            for name, start in starts.items():
                with start as target:
                    found[name] = asyncio.run(measure(target))
    finally:
        vendor.kill()
    print(f"A direct call's first token takes {direct:.2f} ms.")
    print("| | CPU a call | With 64 in flight | Added to the first token | With 500 streams |")
    for name, (one, many, delay, megabytes) in found.items():
        times = " | ".join(f"{each:.1f} ms" for each in (one, many, delay - direct))
        print(f"| {name} | {times} | {megabytes:.0f} MB |")
    one, many, delay, megabytes = found["executionkit serve"]
    is_quick = max(one, many) <= MOST_CPU_MS and delay - direct <= MOST_DELAY_MS
    return is_quick and megabytes < MOST_MEGABYTES


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--litellm", type=Path)
    sys.exit(not main(parser.parse_args().litellm))
