"""How the CPU and memory of `map_rows(agreement=0.95)` grow with ten times the rows.

Run `python -m scripts.benchmarks.fewer_rows_growth`. It uses the real sentence model on made-up
messages of about 50 characters, in a pandas frame, with a journal. It exits with 1 on a miss.
"""

import argparse
import multiprocessing
import random
import resource
import sys
import tempfile
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd

from executionkit import Journal, LLMResponse, map_rows_sync, scope

MOST_MEGABYTES, MOST_MILLISECONDS, MOST_GROWTH = 2000, 3, 12
SUBJECTS = {
    "card": ["my card", "the new card", "my pin", "the cash machine"],
    "refund": ["my refund", "the money back", "that return", "the repayment"],
    "transfer": ["my transfer", "the wire", "that payment abroad", "the standing order"],
}
FAULTS = "is still missing", "did not work", "is late again", "was refused", "looks wrong"
ENDS = "please help", "what can I do", "can you check", "thanks"


def label_of(text: str) -> str:
    """For 2% of the texts, it is one that no classifier could foresee."""
    if (chance := zlib.crc32(text.encode())) % 100 < 3:
        return list(SUBJECTS)[chance // 100 % 3]
    return next(label for label, each in SUBJECTS.items() if text.startswith(tuple(each)))


class StandIn:
    async def complete(self, messages: Sequence[dict[str, Any]], **options: Any) -> LLMResponse:
        usage = {"input_tokens": 30, "output_tokens": 1}
        return LLMResponse(label_of(messages[-1]["content"]), usage=usage)


def measure(rows: int) -> tuple[float, float, float, float]:
    """Seconds on the clock and of CPU, the process's peak megabytes, and the share asked."""
    pick, subjects = random.Random(0).choice, [each for some in SUBJECTS.values() for each in some]
    texts = (f"{pick(subjects)} {pick(FAULTS)}, {pick(ENDS)} #{n}" for n in range(rows))
    table = pd.DataFrame({"text": texts})
    began, began_cpu = time.perf_counter(), time.process_time()
    with tempfile.TemporaryDirectory() as folder, Journal(Path(folder, "job")) as journal:
        with scope(journal=journal):
            done = map_rows_sync(StandIn(), table, "{text}", labels=list(SUBJECTS), agreement=0.95)
    seconds, cpu = time.perf_counter() - began, time.process_time() - began_cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert (done.value["answer"] == table["text"].map(label_of)).mean() >= 0.95
    megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    return seconds, cpu, megabytes, done.metadata["asked"] / rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="the smaller size")
    rows, times = parser.parse_args().rows, []
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for count in rows, 10 * rows:
            seconds, cpu, megabytes, asked = pool.submit(measure, count).result()
            print(
                f"{count:>9,}: {seconds:.0f} s, {1000 * cpu / count:.2f} ms of CPU a row, peak "
                f"{megabytes:.0f} MB, {asked:.2%} asked",
                flush=True,
            )
            times.append(cpu)
    print(f"Ten times the rows took {(growth := times[1] / times[0]):.1f} times the CPU.")
    is_slow = 1000 * cpu / count > MOST_MILLISECONDS or growth > MOST_GROWTH
    return int(is_slow or megabytes > MOST_MEGABYTES)


if __name__ == "__main__":
    raise SystemExit(main())
