"""Real servers for integration tests, on loopback. `.ci/install-services` installs them.

Each function gives a `Service` to use in a `with` block, or skips the test if its program is
missing.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

HOST = "127.0.0.1"
LLAMA_CONTEXT = 4096
START_SECONDS = 60
STOP_SECONDS = 10


class Service:
    """A server's process. After `stop` or `kill`, `start` runs it again on the same port."""

    def __init__(self, command, port, url, is_ready, env=None):
        self.port, self.url = port, url
        self._command = [str(word) for word in command]
        self._is_ready = is_ready
        self._env = {**os.environ, **(env or {})}
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    @property
    def pid(self):
        return self._process.pid

    def start(self):
        assert self._process is None or self._process.poll() is not None, "It is running already."
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self._env
            )
            try:
                self._wait_until_ready(log)
            except BaseException:
                self.kill()
                raise

    def stop(self):
        """Let it shut down in good order."""
        self._process.terminate()
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self):
        """End it as a crash would."""
        self._process.kill()
        self._process.wait()

    def _wait_until_ready(self, log):
        deadline = time.monotonic() + START_SECONDS
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                output = log.read()[-4000:].decode(errors="replace")
                pytest.fail(f"{' '.join(self._command)} did not start:\n{output}", pytrace=False)
            time.sleep(0.05)


def llama_server(*args):
    """llama.cpp with a small real model, and a template for tools. `url` ends in /v1."""
    program, model = _find("llama-server"), os.environ.get("EXECUTIONKIT_TEST_GGUF")
    if not model:
        pytest.skip("EXECUTIONKIT_TEST_GGUF is not set. See .ci/install-services.")
    port = free_port()
    command = [
        *(program, "--model", model, "--host", HOST, "--port", port, "--offline", "--no-ui"),
        *("--ctx-size", LLAMA_CONTEXT, "--parallel", 8, "--kv-unified"),
        *("--threads", 1),  # Its threads spin, so more of them crawl on a busy machine.
        *("--chat-template-file", Path(__file__).parent / "data" / "tools.jinja", *args),
    ]

    def is_ready():
        try:
            return httpx.get(f"http://{HOST}:{port}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    return Service(command, port, f"http://{HOST}:{port}/v1", is_ready)


@contextmanager
def redis_server(*args, data_dir=None):
    """Redis, which saves nothing unless `args` say so, as with `"--appendonly", "yes"`.

    It keeps its files in `data_dir`, or else in a folder that lasts for the `with` block.
    """
    program, port = _find("redis-server"), free_port()

    def is_ready():
        try:
            with socket.create_connection((HOST, port), timeout=1) as connection:
                connection.sendall(b"PING\r\n")
                return connection.recv(64).startswith((b"+PONG", b"-NOAUTH"))
        except OSError:
            return False

    with tempfile.TemporaryDirectory() as folder:
        command = [
            *(program, "--bind", HOST, "--port", port, "--dir", data_dir or folder),
            *("--save", "", "--appendonly", "no", *args),
        ]
        with Service(command, port, f"redis://{HOST}:{port}", is_ready) as service:
            yield service


def temporal_server(*args):
    """Temporal's development server. `url` is the host:port that `Client.connect` takes.

    Its state is in memory, unless `args` hold `"--db-filename", path`.
    """
    program, port = _find("temporal"), free_port()
    address = f"{HOST}:{port}"
    env = {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    command = [program, "server", "start-dev", "--headless", "--ip", HOST, "--port", port, *args]

    def is_ready():
        # The port opens before the default namespace can be used.
        ask = [program, "workflow", "count", "--address", address, "--command-timeout", "5s"]
        return subprocess.run(ask, capture_output=True, env={**os.environ, **env}).returncode == 0

    return Service(command, port, address, is_ready, env)


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def _find(program):
    return shutil.which(program) or pytest.skip(
        f"{program} is not on PATH. See .ci/install-services."
    )
