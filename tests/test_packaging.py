import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """
import executionkit as ek
print(ek.consensus_sync(ek.MockProvider(["Billing", "billing."]), "q"), ek.__file__)
"""

pytestmark = [
    pytest.mark.integration,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not shutil.which("uv"), reason="needs uv"),
]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, text=True, check=True).stdout


def check_install(requirement, folder):
    run("uv", "venv", "--quiet", "--python", sys.executable, "env", cwd=folder)
    run("uv", "pip", "install", "--quiet", "--python", "env", requirement, cwd=folder)
    python = shutil.which(
        "python", path=folder / "env" / ("Scripts" if sys.platform == "win32" else "bin")
    )
    answer, where = run(python, "-I", "-c", PROGRAM, cwd=folder).split(maxsplit=1)
    assert answer == "Billing"
    assert Path(where.strip()).resolve().is_relative_to(folder.resolve())


def test_the_wheel_runs_a_pattern_away_from_the_checkout(tmp_path):
    run("uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, cwd=ROOT)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "executionkit/py.typed" in archive.namelist()
    check_install(wheel, tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_install_runs_a_pattern_away_from_the_checkout(tmp_path):
    check_install(f"git+{ROOT.as_uri()}", tmp_path)
