"""How costs grow with linked items, a long history and many tools.

Run `python -m scripts.benchmarks.large_inputs`.

Each measure is taken once, in one process.
"""

import asyncio
import functools
import itertools
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from executionkit import Journal, Kit, MockProvider, batch, complete, react_loop

TURNS = 50


async def cpu_of(work: Awaitable[object]) -> float:
    began = time.process_time()
    await work
    return (time.process_time() - began) * 1000


async def linked_items(path: Path, count: int) -> float:
    parent: dict[str, Any] = {}
    parent["rows"] = [{"text": f"Ticket {n}", "parent": parent} for n in range(count)]
    with Journal(path) as journal:
        kit = Kit(MockProvider("ok"), journal=journal)
        return await cpu_of(kit.run(batch, parent["rows"], lambda p, row: complete(p, row["text"])))


async def history(path: Path, count: int) -> float:
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": next(roles), "content": f"Message {n}"} for n in range(count)]
    sizes = []
    for turns in 1, TURNS:
        with Journal(f"{path}-{turns}") as journal:
            kit = Kit(MockProvider("ok"), journal=journal, messages=messages)
            for _ in range(turns):
                await kit.turn("Go on.")
        sizes.append(journal.path.stat().st_size)
    return (sizes[1] - sizes[0]) / (TURNS - 1)


def new_tool(number: int) -> Callable[..., str]:
    def look_up(city: str, days: int = 1) -> str:
        """Look up a forecast."""
        return city

    look_up.__name__ = f"look_up_{number}"
    return look_up


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        await linked_items(Path(folder, "warm-up"), 10)
        for title, measure, sizes in (
            ("ms of CPU for linked items under a journal", linked_items, (1000, 10_000)),
            ("bytes of journal a turn, by the history's messages", history, (10, 10_000)),
        ):
            small, large = [await measure(Path(folder, f"{title}{n}"), n) for n in sizes]
            print(f"{title}, {sizes}: {small:,.0f} and {large:,.0f}, ratio {large / small:.2f}")
    await react_loop(MockProvider("ok"), "q", [new_tool(0)])
    loop = functools.partial(react_loop, MockProvider("ok"), "q", list(map(new_tool, range(500))))
    first, later = await cpu_of(loop()), sum([await cpu_of(loop()) for _ in range(10)]) / 10
    print(f"ms of CPU for a first and a later loop with 500 tools: {first:.0f} and {later:.0f}")


if __name__ == "__main__":
    asyncio.run(main())
