"""`executionkit cap`, around real clients and other programs."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import executionkit as ek
from scripts.vendors import Disconnect
from tests import services
from tests.gateway.conftest import VENDOR_KEY, command
from tests.support import posix

pytestmark = posix

HERE = Path(__file__).parent
CAP = [sys.executable, "-m", "executionkit", "cap", "--price", "3,15"]


def capped(*program, flags=("--usd", "1"), **options):
    return subprocess.run([*CAP, *flags, "--", *program], capture_output=True, text=True, **options)


@pytest.fixture(
    params=[
        pytest.param("python", marks=pytest.mark.slow),
        pytest.param("node", marks=pytest.mark.integration),
    ]
)
def sdk_app(request):
    if request.param == "python":
        return sys.executable, HERE / "client.py"
    if not (shutil.which("node") and os.environ.get("EXECUTIONKIT_TEST_NODE")):
        pytest.skip("EXECUTIONKIT_TEST_NODE is not set. See .ci/install-services.")
    return "node", HERE / "client.mjs"


def test_the_vendors_sdks_work_plain_and_streamed_with_tools(vendors, sdk_app, team):
    done = capped(*sdk_app, flags=["--usd", "1", "--ledger", team.path])
    assert (done.stdout, done.returncode) == ("It is sunny.\n" * 6, 0), done.stderr
    assert done.stderr == f"executionkit: Spent ${vendors.usd:.5f} of $1.00 in 12 calls.\n"
    assert ek.run_sync(team.ledger.report())[0]["usd"] == vendors.usd


def test_each_sdk_stops_at_the_first_refusal(vendors, sdk_app):
    done = capped(*sdk_app, flags=["--usd", "0"])
    assert done.stdout.count("so this request was not sent. Raise --usd.") == 6
    assert ("6 requests ended in an error" in done.stderr, vendors.requests) == (True, [])


def test_each_sdk_raises_the_error_event_of_a_stream_that_is_cut(vendors, sdk_app):
    def cut(name, phase):
        if phase == "during" and len(vendors.requests) in (3, 6, 9):
            raise Disconnect

    vendors.set(on_request=cut)
    lines = capped(*sdk_app).stdout.splitlines()
    assert lines[::2] == ["It is sunny."] * 3
    assert ["executionkit: The vendor failed" in each for each in lines[1::2]] == [True] * 3


@pytest.mark.integration
def test_curl_works_plain_and_streamed_with_tools(vendors):
    done = capped("sh", HERE / "client.sh")
    assert (done.stdout.count('"weather"'), "in 4 calls" in done.stderr) == (4, True)
    assert "4 requests ended" in capped("sh", HERE / "client.sh", flags=["--usd", "0"]).stderr


ASK = """
import json, executionkit as ek
model = ek.get_provider("openai:small")
print(ek.complete_sync(model, "The largest planet is", max_tokens=200, temperature=0).value)
"""
ASK_LLAMA = """
import anthropic, openai
said = {"model": "small", "max_tokens": 8, "messages": [{"role": "user", "content": "Hello"}]}
print(len(list(openai.OpenAI().chat.completions.create(**said, stream=True))))
print(anthropic.Anthropic().messages.create(**said).usage.output_tokens)
"""


@pytest.mark.integration
@pytest.mark.timeout(300)
def test_llama_cpp_is_served_and_counted(monkeypatch):
    with services.llama_server() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        done = capped(sys.executable, "-c", ASK_LLAMA)
    assert min(map(int, done.stdout.split())) > 1, done.stderr
    assert done.stderr.endswith("of $1.00 in 2 calls.\n")


@pytest.mark.slow
def test_runs_of_one_name_share_a_daily_cap(vendors):
    vendors.set(answer=lambda body: "word " * 120)
    daily = "--usd-per-day", "0.004"
    flags = [daily, daily, (*daily, "--name", "other")]
    runs = [capped(sys.executable, "-c", ASK, flags=each) for each in flags]
    assert [each.returncode for each in runs] == [0, 1, 0]
    assert "Raise --usd-per-day" in runs[1].stderr
    assert len(command("spend").stdout.splitlines()) == 4


def test_the_program_has_no_vendors_key_and_a_run_with_no_request_says_so(
    vendors, monkeypatch, tmp_path
):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", VENDOR_KEY)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    script = "import json, os, sys; json.dump(dict(os.environ), open(sys.argv[1], 'w')); exit(7)"
    done = command("cap", "--usd", "1", sys.executable, "-c", script, tmp_path / "env")
    assert (done.exit_code, "that spend was NOT capped" in done.stderr) == (7, True)
    seen = json.loads((tmp_path / "env").read_text())
    assert (VENDOR_KEY in str(seen), seen["NO_PROXY"]) == (False, "127.0.0.1")


@pytest.mark.parametrize(
    ("flags", "changes", "status", "words"),
    [
        (["true"], {}, 2, "Give a cap"),
        (["--usd", "1", "no-such-program"], {}, 127, "no-such-program cannot be run"),
        (["--usd", "1", __file__], {}, 126, "cannot be run"),
        (["--usd", "1", "true"], {"OPENAI_BASE_URL": "localhost"}, 2, "must start with http"),
        (["--usd", "1", "true"], {"OPENAI_BASE_URL": "http://a:secret@[::1]"}, 2, "or password"),
        (["--usd", "1", "true"], {"OPENAI_API_KEY": "a\nsecret"}, 2, "has a space"),
        (
            ["--usd", "1", "true"],
            {"OPENAI_BASE_URL": None, "OPENAI_API_BASE": "x"},
            2,
            "is not read",
        ),
    ],
)
def test_what_cannot_work_is_named(vendors, monkeypatch, flags, changes, status, words):
    for name, value in changes.items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
    done = command("cap", *flags)
    assert (done.exit_code, words in done.stderr, "secret" in done.stderr) == (status, True, False)


def test_with_no_vendor_the_program_is_not_started():
    assert "Export OPENAI_API_KEY" in command("cap", "--usd", "1", "false").stderr


COUNTING = """
import signal, sys
seen = []
for each in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
    signal.signal(each, lambda number, _: print(signal.Signals(number).name, flush=True))
print("ready", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def started(*program):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    words = [*CAP, "--usd", "1", "--", *program]
    with subprocess.Popen(words, text=True, start_new_session=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("setup", ["", "import os; os.setpgid(0, 0)"])
def test_a_signal_reaches_the_program_once_whichever_process_it_went_to(vendors, send, setup):
    with started(sys.executable, "-c", setup + COUNTING) as process:
        send(process.pid, signal.SIGINT)
        assert process.stdout.readline() == "SIGINT\n"
        os.kill(process.pid, signal.SIGUSR1)
        assert process.stdout.readline() == "SIGUSR1\n"
        assert (process.communicate("")[0], process.returncode) == ("", 0)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_dies_of_the_signal_that_its_program_died_of(vendors, number):
    with started("sh", "-c", "echo ready; exec sleep 100") as process:
        process.send_signal(number)
        assert "No request came" in process.communicate()[1]
    assert process.returncode == -number


@pytest.mark.slow
def test_the_program_has_the_terminal(vendors):
    import pty

    ours, theirs = pty.openpty()
    script = "import os; print(os.isatty(0), os.isatty(1), input())"
    with open(ours, "r+b", 0) as terminal, open(theirs, "r+b", 0) as other:
        terminal.write(b"typed\n")
        words = [*CAP, "--usd", "1", sys.executable, "-c", script]
        subprocess.run(words, stdin=other, stdout=other, stderr=subprocess.DEVNULL, check=True)
        assert b"True True typed" in terminal.read(1000)


@pytest.mark.slow
def test_a_program_that_stops_itself_stops_the_job_and_goes_on_with_it(vendors):
    import pty

    ours, theirs = pty.openpty()
    # It takes the terminal for its own, as a shell's job has it, and then becomes `cap`.
    job = "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY)\n"
    job += "os.execv(sys.argv[1], sys.argv[1:])"
    words = [sys.executable, "-c", job, *CAP, "--usd", "1", "sh", "-c", "kill -STOP $$; exit 5"]
    with open(ours, "rb", 0), open(theirs, "rb", 0) as terminal:
        with subprocess.Popen(words, stdin=terminal, start_new_session=True) as process:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            process.send_signal(signal.SIGCONT)
    assert process.returncode == 5
