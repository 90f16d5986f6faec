"""`executionkit serve`, in a thread of this process, in front of stand-in vendors."""

import contextlib
import os
import signal
import threading
import time

import httpx
import pytest
from click.testing import CliRunner

import executionkit as ek
from executionkit.cli import main
from scripts.vendors import AnthropicVendor, OpenAIVendor, ToolCall, tool_results
from tests.services import free_port

VENDOR_KEY = "sk-vendor-0123456789abcdefghij"
SAID = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "small", "messages": SAID, "max_tokens": 50}
REQUESTS = {
    "chat": ("/openai/v1/chat/completions", CHAT),
    "responses": (
        "/openai/v1/responses",
        {"model": "small", "input": "Hello", "max_output_tokens": 50},
    ),
    "messages": ("/anthropic/v1/messages", CHAT),
}


def answer(body):
    if results := tool_results(body):
        return f"It is {results[0]}."
    return ToolCall("weather", {"city": "Oslo"}) if body.get("tools") else "At nine."


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(autouse=True)
def clean_environment(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def point_at(monkeypatch, openai_url, anthropic_url):
    monkeypatch.setenv("OPENAI_BASE_URL", openai_url)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", anthropic_url.removesuffix("/v1"))
    for name in "OPENAI_API_KEY", "ANTHROPIC_API_KEY":
        monkeypatch.setenv(name, VENDOR_KEY)


class Vendors:
    def __init__(self, openai, anthropic):
        self.openai, self.anthropic = self.both = openai, anthropic

    @property
    def usd(self):
        return self.openai.usd + self.anthropic.usd

    @property
    def requests(self):
        return self.openai.requests + self.anthropic.requests

    def set(self, **changes):
        for each in self.both:
            vars(each).update(changes)


@pytest.fixture
def vendors(monkeypatch):
    with OpenAIVendor(answer, api_key=VENDOR_KEY) as openai:
        with AnthropicVendor(answer, api_key=VENDOR_KEY) as anthropic:
            point_at(monkeypatch, openai.url, anthropic.url)
            yield Vendors(openai, anthropic)


class Team:
    """A ledger with keys, and the address at which a gateway serves it."""

    def __init__(self, path):
        self.path, self.ledger, self.port = path, ek.Ledger(path), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.arguments = [
            "serve",
            "--ledger",
            str(path),
            "--port",
            str(self.port),
            "--price",
            "3,15",
        ]

    def keys(self, *arguments):
        return command("keys", *arguments, "--ledger", self.path)

    def add(self, name="ada", usd=1):
        return self.keys("add", name, "--usd-per-day", usd).stdout.strip()

    def client(self, key):
        headers = {"authorization": f"Bearer {key}", "anthropic-version": "2023-06-01"}
        return httpx.AsyncClient(base_url=self.url, headers=headers, trust_env=False, timeout=60)

    def is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(self.url, trust_env=False).status_code == 401


@pytest.fixture
def team(tmp_path):
    return Team(tmp_path / "spend.db")


@pytest.fixture
def serve(team, monkeypatch):
    """Call it to start the gateway, once the environment names the vendors."""
    handlers, threads, real = {}, [], signal.signal

    def set_handler(number, handler):
        is_main = threading.current_thread() is threading.main_thread()
        return real(number, handler) if is_main else handlers.update({number: handler})

    def serve():
        threads.append(
            threading.Thread(target=main, args=[team.arguments], kwargs={"standalone_mode": False})
        )
        threads[0].start()
        while not team.is_ready():
            assert threads[0].is_alive()
            time.sleep(0.01)

    monkeypatch.setattr(signal, "signal", set_handler)
    yield serve
    for each in threads:
        handlers[signal.SIGTERM]()
        each.join()
