"""The command, run against a stand-in vendor on loopback."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from executionkit.cli import main
from scripts.vendors import OpenAIVendor, last_user_text


def echo(body):
    """The model says the prompt back, so that an output shows what was sent for each row."""
    return last_user_text(body)


class Command:
    """A flag that a test gives takes the place of the usual one."""

    def __init__(self, vendor):
        self.usual = ["--prompt", "{text}", "--model", "openai:small", "--out", "out.csv"]
        self.usual += ["--base-url", vendor.url, "--price", "3,15", "--usd", "5"]
        self.started = []

    def __call__(self, *arguments):
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    def run(self, file="in.csv", *flags, without=(), name="run"):
        return self(name, file, *self.flags(flags, without))

    def flags(self, own, without=()):
        pairs = zip(self.usual[::2], self.usual[1::2], strict=True)
        return [*(each for pair in pairs if pair[0] not in (*without, *own) for each in pair), *own]

    def start(self, *flags, file="in.csv", setup=None, stderr=subprocess.PIPE, name="run"):
        """A command in a process of its own, which first runs the code in `setup`."""
        program = f"{setup}\nimport runpy; runpy.run_module('executionkit', run_name='__main__')"
        how = ["-c", program] if setup else ["-m", "executionkit"]
        command = [sys.executable, "-W", "error", *how, name, file]
        command += self.flags(flags, ["--prompt"] * (name == "match"))
        pipes = {"stdout": subprocess.PIPE, "stderr": stderr}
        self.started.append(subprocess.Popen(command, text=True, **pipes))
        return self.started[-1]


@pytest.fixture
def vendor():
    with OpenAIVendor(echo) as vendor:
        yield vendor


@pytest.fixture
def command(vendor, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.endswith(("_API_KEY", "_URL"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_API_KEY", vendor.api_key)
    monkeypatch.chdir(tmp_path)
    command = Command(vendor)
    yield command
    for process in command.started:
        with process:
            process.kill()


def write_rows(count):
    texts = [f"row {number:03}" for number in range(count)]
    Path("in.csv").write_text("id,text\n" + "".join(f"{n},{t}\n" for n, t in enumerate(texts)))
    return texts


def read_csv(path="out.csv", **options):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, **options))


def column(name, path="out.csv"):
    return [row[name] for row in read_csv(path)]


def assert_refused(result, vendor, *words):
    """Nothing was sent or made, and the message has these words."""
    assert result.exit_code == 2, result.output
    for each in words:
        assert each in result.stderr
    assert not vendor.requests
    assert not [*Path().glob("*.journal"), *Path().glob(".*")]
