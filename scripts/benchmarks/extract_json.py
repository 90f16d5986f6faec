"""Time `extract_json` on hostile and on valid text, at two sizes. Linear time is a ratio of 4."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable
from functools import partial

from executionkit import extract_json

MEGABYTE = 1_000_000
ROW = json.dumps({"port": "Oban", "berths": 4, "open": True})


def repeated(unit: str, size: int) -> str:
    return unit * (size // len(unit))


def fenced_array(size: int) -> str:
    return f"Here:\n```json\n[{repeated(ROW + ',', size)}{ROW}]\n```"


def seconds(text: str) -> float:
    """Processor time, the least of three runs."""
    runs = []
    for _ in range(3):
        began = time.process_time()
        with contextlib.suppress(ValueError):
            extract_json(text)
        runs.append(time.process_time() - began)
    return min(runs)


def main() -> None:
    texts: dict[str, Callable[[int], str]] = {
        f"`{unit}` repeated": partial(repeated, unit) for unit in ("{", "[", "{x}", "}", "['")
    }
    texts["A valid array, fenced"] = fenced_array
    print("| Text | 1 MB, seconds | 4 MB, seconds | Ratio |\n|---|---|---|---|")
    for name, make in texts.items():
        small, large = seconds(make(MEGABYTE)), seconds(make(4 * MEGABYTE))
        print(f"| {name} | {small:.3f} | {large:.3f} | {large / small:.1f} |")


if __name__ == "__main__":
    main()
