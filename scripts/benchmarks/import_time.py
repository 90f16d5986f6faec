"""The time that `import executionkit` takes in a fresh interpreter, beside `import asyncio`.

Run `python -m scripts.benchmarks.import_time`. It exits with 1 if the ratio is over the limit.

The figure is the median of 21 runs, with bytecode cached.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys

LIMIT = 2.5
PROBE = "import time; t = time.process_time(); import {}; print(time.process_time() - t)"


def milliseconds(module: str) -> float:
    # An installed package has its bytecode, so this one may write it too.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-c", PROBE.format(module)]
    return float(subprocess.check_output(command, env=environment)) * 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=21)
    repeats = parser.parse_args().repeats
    if repeats < 1:
        parser.error("--repeats must be at least 1")
    milliseconds("executionkit")
    runs = [(milliseconds("asyncio"), milliseconds("executionkit")) for _ in range(repeats)]
    base, ours = map(statistics.median, zip(*runs, strict=True))
    print(f"import asyncio       {base:5.1f} ms of CPU")
    print(f"import executionkit  {ours:5.1f} ms of CPU, asyncio included")
    print(f"ratio {ours / base:.2f} (limit {LIMIT}): {'met' if ours <= base * LIMIT else 'MISSED'}")
    return 0 if ours <= base * LIMIT else 1


if __name__ == "__main__":
    raise SystemExit(main())
