"""Every Python block in the manual runs, as does every example, and the stated facts are true."""

import contextlib
import csv
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from executionkit.cli import main
from executionkit.cli.status import Status
from scripts import check_doc_facts
from tests import files, manual, services
from tests.warm import WarmInterpreter

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
BLOCK = re.compile(
    r"(?:<!-- needs: (?P<needs>\w+) -->\n+)?```python\n(?P<code>.*?)^```\n"
    r"(?:\n?```text\n(?P<output>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)
# The credential libraries give "token", and each endpoint takes nothing else.
STAND_IN_CLOUD = """
import functools, sys, unittest.mock
import executionkit
from tests.providers import hosted
library = unittest.mock.Mock(provide_token=lambda region: "token")
library.get_bearer_token_provider = lambda credential, scope: lambda: "token"
library.auth.default = lambda scopes: (library.credentials, "project")
library.credentials.configure_mock(valid=False, token=None)
library.credentials.refresh = lambda request: setattr(library.credentials, "token", "token")
for name in "azure.identity", "aws_bedrock_token_generator", "google.auth.transport.requests":
    sys.modules[name] = library
sys.modules.update({"google": library, "google.auth": library.auth})
def reply(body):
    assert cloud.requests[-1].headers["authorization"] == "Bearer token"
    return hosted.claude() if cloud.apis[-1] == "messages" else hosted.chat()
cloud = hosted.Hosted(reply)
for name in "Provider", "AnthropicProvider":
    kind = getattr(executionkit, name)
    setattr(executionkit, name, functools.partial(kind, http_client=cloud.client))
"""
STAND_IN_BATCHES = """
import functools, executionkit as ek
from scripts.vendors import OpenAIVendor
vendor = OpenAIVendor(lambda body: '{"value": "billing"}').__enter__()
ek.get_provider = functools.partial(ek.get_provider, base_url=vendor.url, api_key=vendor.api_key)
ek.BatchedProvider = functools.partial(ek.BatchedProvider, price=ek.Price(1, 1), poll_seconds=0.05)
"""
STAND_IN_SDK = """
import functools, os, executionkit, executionkit.integrations.sdk as sdk
from scripts.vendors import OpenAIVendor
vendor = OpenAIVendor(lambda body: "At nine.").__enter__()
os.environ.update(OPENAI_BASE_URL=vendor.url, OPENAI_API_KEY=vendor.api_key)
sdk.metered_client = functools.partial(sdk.metered_client, price=executionkit.Price(1, 1))
"""
STAND_INS = {"local": "", "cloud": STAND_IN_CLOUD, "batches": STAND_IN_BATCHES, "sdk": STAND_IN_SDK}
# A block that its stand-in does not cover ends before it looks up a vendor's address.
LOOPBACK_ONLY = f"""
import os, sys
sys.path.append({str(ROOT)!r})
def refuse(event, arguments):
    host = arguments[0] if event == "socket.getaddrinfo" else None
    if host and os.fsdecode(host) not in ("localhost", "127.0.0.1", "::1"):
        os.write(2, f"This block would connect to {{host}}.".encode())
        os._exit(1)
sys.addaudithook(refuse)
"""
SERVERS = {
    "redis": (services.redis_server, "redis://localhost:6379"),
    "temporal": (services.temporal_server, "localhost:7233"),
}
# Each has a test of its own, since it needs a real model or serves until it is stopped.
TESTED_ELSEWHERE = {"quickstart.py", "chat_server.py", "pretend_vendor.py", "endless_loop.py"}
SLOW_NAMES = (
    "langchain",
    "tune_cascade_sync(",
    "match_rows",
)  # A block with one of these takes seconds.


def blocks():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        found = list(BLOCK.finditer(text))
        assert len(found) == text.count("```py"), f"{page} has a block that would not be run."
        for block in found:
            line = text.count("\n", 0, block.start()) + 1
            marks = [pytest.mark.integration] * (block["needs"] in ("local", *SERVERS))
            marks += [pytest.mark.slow] * any(each in block["code"] for each in SLOW_NAMES)
            yield pytest.param(block, id=f"{page.relative_to(ROOT)}:{line}", marks=marks)


@pytest.fixture(scope="module")
def run():
    environment = {k: v for k, v in os.environ.items() if not k.endswith(("_API_KEY", "_URL"))}
    environment.update(OPENAI_API_KEY="test-key", ANTHROPIC_API_KEY="test-key")

    def run(script, folder):
        done = python.run(script, folder)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with contextlib.closing(WarmInterpreter(environment)) as python:
        yield run


def test_a_script_that_fails_is_noticed_and_leaves_nothing_behind(run, tmp_path):
    (tmp_path / "bad.py").write_text("import executionkit; executionkit.Kit = None; 1 / 0")
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        run("bad.py", tmp_path)
    (tmp_path / "good.py").write_text("import executionkit; print(executionkit.Kit.__name__)")
    assert run("good.py", tmp_path) == "Kit\n"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("block", list(blocks()))
def test_a_block_runs_and_prints_what_its_page_says(block, run, tmp_path):
    code, needs = block["code"], block["needs"]
    assert needs in (None, *STAND_INS, *SERVERS)
    if needs == "local" and not importlib.util.find_spec("mistralrs"):
        pytest.skip("needs the local extra")
    (tmp_path / "receipt.png").write_bytes(files.picture())
    (tmp_path / "invoice.pdf").write_bytes(files.pdf())
    shutil.copytree(ROOT / "examples" / "data", tmp_path / "examples" / "data")
    with contextlib.ExitStack() as stack:
        for start, address in SERVERS.values():
            if address in code:
                code = code.replace(address, stack.enter_context(start()).url)
        guard = "" if needs == "local" else LOOPBACK_ONLY  # The local model is downloaded.
        vendor = f"import tests.manual\ntests.manual.stand_in_for({code!r})\n"
        program = guard + STAND_INS.get(needs, vendor) + code
        (tmp_path / "block.py").write_text(program, encoding="utf-8")
        printed = run("block.py", tmp_path)
    assert block["output"] in (None, printed), printed


@pytest.mark.parametrize(
    "name", sorted({each.name for each in ROOT.glob("examples/*.py")} - TESTED_ELSEWHERE)
)
def test_an_example_runs_with_no_key(name, run, tmp_path):
    assert run(ROOT / "examples" / name, tmp_path).strip()


@pytest.mark.integration
@pytest.mark.timeout(600)
@pytest.mark.skipif(not importlib.util.find_spec("mistralrs"), reason="needs the local extra")
def test_the_readmes_command_labels_the_bundled_reviews_with_no_key(tmp_path):
    text = (ROOT / "README.md").read_text(encoding="utf-8").replace("\\\n", " ")
    [line] = re.findall(r"executionkit (run examples/data/reviews\.csv .*)", text)
    arguments = shlex.split(line, comments=True)
    shutil.copytree(ROOT / "examples" / "data", tmp_path / "examples" / "data")
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_API_KEY")}
    command = [Path(sys.executable).with_name("executionkit"), *arguments]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.startswith("8 rows done, 0 failed."), done.stderr
    with (tmp_path / arguments[arguments.index("--out") + 1]).open(newline="") as file:
        pairs = zip(csv.DictReader(file), ["positive", "negative"] * 4, strict=True)
        assert sum(expected == row["answer"] for row, expected in pairs) >= 6


def test_the_commands_page_lists_every_command_and_exit_status():
    page = (ROOT / "docs" / "command.md").read_text(encoding="utf-8")
    assert [name for name in main.commands if f"`{name}`" not in page] == []
    assert set(map(int, re.findall(r"^\| (\d+) \|", page, re.MULTILINE))) == set(Status)


def test_every_flag_in_the_manual_exists_and_has_help():
    commands = [*main.commands.values(), *main.commands["keys"].commands.values()]
    flags = [flag for each in commands for flag in each.params if flag.opts[0].startswith("--")]
    assert [flag.opts for flag in flags if not flag.help] == []
    known = {"--help", *(name for flag in flags for name in flag.opts)}
    for page in PAGES:
        text = page.read_text(encoding="utf-8").replace("\\\n", " ")
        for line in re.findall(r"\bexecutionkit [a-z]+ ([^`\n]*)", text):
            assert set(re.findall(r"--[a-z-]+", line.partition(" -- ")[0])) <= known, page


def test_every_script_for_the_stand_in_belongs_to_an_example():
    examples = [each.values[0]["code"] for each in blocks()]
    assert [piece for piece, _ in manual.scripts() if not any(piece in e for e in examples)] == []


def test_the_docs_and_the_code_agree():
    assert list(check_doc_facts.problems()) == []


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("docs/patterns/chains.md", "::: executionkit.pipe", "", "chains.md lacks"),
        (
            "docs/benchmarks.md",
            "| And [vendor batches](discounts.md#vendor-batches) |",
            "| And [vendor batches] | 1 |",
            "README.md must say",
        ),
        ("README.md", " ms |", "1 ms |", "README.md must say"),
        ("README.md", "| CPU a call", "| More | 1 | 2 | 3 |\n| CPU a call", "no source"),
        ("docs/patterns/index.md", "(cascade.md)", "(x.md)", "x.md lacks"),
        ("docs/patterns/index.md", "[`batch`]", "[`bulk`]", "batch is in only one"),
        ("docs/basics.md", "kit.complete", "kit.ask", "a Kit lacks"),
        ("docs/api/kit.md", "::: executionkit.Kit\n", "", "API entry"),
        pytest.param("docs/index.md", "# exec", "word " * 28_000, "may have", id="too long"),
        ("executionkit/__init__.py", '"ApprovalDeniedError",', '"Z",', "out of order"),
    ],
)
def test_the_fact_check_notices_drift(file, old, new, complaint, tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    (tmp_path / "executionkit").mkdir()
    for each in {"README.md", "mkdocs.yml", file}:
        text = (ROOT / each).read_text(encoding="utf-8")
        (tmp_path / each).write_text(text.replace(old, new) if each == file else text, "utf-8")
    assert complaint in "\n".join(check_doc_facts.problems(tmp_path))


def test_the_fact_check_notices_a_missing_twin(monkeypatch):
    monkeypatch.setattr("executionkit.pipe_sync", len)
    found = "\n".join(check_doc_facts.problems())
    assert "pipe has no sync twin" in found
