"""`pytest` runs the quick suite. `pytest --all` adds the servers, builds and slow tests."""

import gc
import os
import signal
import sys

import pytest

# Many tests start an interpreter, which would otherwise compile every module that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The workers already use every core.

from hypothesis import HealthCheck, settings  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A shell starts a background job with Ctrl-C ignored, which the tests' own programs would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every test, at its full size")


def pytest_configure(config):
    if not (config.getoption("all") or config.option.markexpr):
        config.option.markexpr = "not integration and not slow"


def pytest_xdist_auto_num_workers():
    """One more than the cores, since many tests wait for a process or a poll."""
    return min((os.cpu_count() or 1) + 1, 8)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection goes through all the SDKs' classes.


@pytest.fixture
def size(request):
    """Chooses between a size for the quick suite, and the full one."""
    return lambda quick, full: full if request.config.getoption("all") else quick


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI every server and extra is there, so a skip means that something is broken."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"Skipped in CI: {report.longrepr}"
    return report
