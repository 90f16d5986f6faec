"""The tutorial "Cap a program" prints what its page shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import posix

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "first-cap.md").read_text(encoding="utf-8")

pytestmark = [posix, pytest.mark.slow]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def shell(tmp_path):
    """The options for a reader's shell, which has no key."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = {k: v for k, v in os.environ.items() if not k.startswith(("OPENAI_", "ANTHROPIC_"))}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return {"shell": True, "cwd": tmp_path, "env": env, **output}


def test_each_command_prints_what_the_page_shows(shell):
    _install, start, one_run, one_day, spend, _real_vendor = blocks("sh")
    export, one_run = one_run.split("\n", 1)
    with subprocess.Popen(f"exec {start.strip()} 0", **shell) as vendor:  # Port 0 is any free one.
        try:
            url = vendor.stdout.readline().split()[-1]
            export = export.replace("http://127.0.0.1:8900/v1", url)
            commands = one_run, one_day, one_day, spend
            for command, shown in zip(commands, blocks("text"), strict=True):
                printed = subprocess.run(f"{export}\n{command}", **shell).stdout
                assert " ".join(printed.split()).endswith(" ".join(shown.split())), printed
        finally:
            vendor.terminate()
        bills = vendor.stdout.read().splitlines()
    assert f"`{bills[3]}`" in PAGE
    assert len(bills) == 4 + 3


def test_the_endless_loop_refuses_to_run_with_no_cap(shell):
    done = subprocess.run("python examples/endless_loop.py", **shell)
    assert (done.returncode, "executionkit cap" in done.stdout) == (1, True)
