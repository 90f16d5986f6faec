"""How the HTML report's load and interactions slow down as a run grows, in headless Chromium.

Run `python -m scripts.benchmarks.report_page`. It needs playwright, and `chromium` on PATH.

The run is a batch of five-sample votes on `MockProvider`, with content recorded. Each browser
figure is the median of five fresh pages with no GPU, and lasts until the next frame is painted.
"""

from __future__ import annotations

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

import executionkit as ek
from executionkit.integrations.report import Recorder

# Each ends once the next frame has been painted.
TIMED = """async () => {{
    const get = (id) => document.getElementById(id), began = {began};
    {action};
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - began;
}}"""
ACTIONS = {
    "Load": "",
    "Fold or unfold all": "get('fold').click()",
    "Scroll to the end": "get('rows').scrollTop = 1e9",
    "Select a row": "get('sheet').lastChild.click()",
    "Search": "get('search').value = 'ticket 1'; get('search').dispatchEvent(new Event('input'))",
    "Sort by cost": "get('dearest').click()",
    "Change the measure": "get('measures').lastChild.click()",
}


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        path, flags = shutil.which("chromium"), ["--disable-gpu", "--disable-quic"]
        if path is None:
            raise SystemExit("No chromium is on PATH. Install it, as with: apt install chromium")
        with playwright.chromium.launch(executable_path=path, args=flags) as browser:
            yield browser


def record(calls: int) -> Recorder:
    """A batch of votes, of five calls each."""
    recorder = Recorder(include_content=True)
    provider = ek.MockProvider(["billing", "billing", "technical"], price=ek.Price(3, 15))
    tickets = [f"Ticket {number}: I was charged twice." for number in range(calls // 5)]
    with ek.scope(ek.Budget(usd=100), trace=recorder):
        ek.batch_sync(provider, tickets, ek.consensus, max_tokens=20)
    return recorder


def measure(calls: int, folder: Path, repeats: int) -> dict[str, float]:
    recorder, began = record(calls), time.perf_counter()
    path = recorder.save_html(folder / f"{calls}.html")
    figures = {"save_html, ms": (time.perf_counter() - began) * 1000}
    figures["File, kB"] = path.stat().st_size / 1000
    times: dict[str, list[float]] = {name: [] for name in ACTIONS}
    with chromium() as browser:
        for _ in range(repeats):
            with browser.new_page(viewport={"width": 1280, "height": 800}) as page:
                page.goto(path.as_uri())
                for name, action in ACTIONS.items():
                    script = TIMED.format(action=action, began="performance.now()" if action else 0)
                    times[name].append(page.evaluate(script))
    return figures | {f"{name}, ms": statistics.median(each) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if args.calls < 5 or args.repeats < 1:
        parser.error("--calls must be at least 5, and --repeats at least 1")
    with tempfile.TemporaryDirectory() as folder:
        small, large = (measure(calls, Path(folder), args.repeats) for calls in (100, args.calls))
    print(f"{'Calls':24}{100:>8}{args.calls:>8,}{'ratio':>8}")
    for name, base in small.items():
        print(f"{name:24}{base:8,.0f}{large[name]:8,.0f}{large[name] / base:8.1f}")


if __name__ == "__main__":
    main()
