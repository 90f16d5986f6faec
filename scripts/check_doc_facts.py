"""Check that the docs and the code say the same things. Exits with 1, listing what differs."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import executionkit
from executionkit import patterns

IN_GUIDES = ("evaluate", "quote", "tune_cascade")  # They are not in the table of patterns.
COMMON = ("system", "max_tokens", "settings", "max_cost", "retry", "trace")
# For each row of the README's figures: its source's heading and column, our row there, and a unit.
README_ROWS = {
    "Output tokens billed for 200 calls at once, under a cap of 1,000": (
        "A burst against a cap",
        "Tokens billed",
        "executionkit",
        "",
    ),
    "Calls answered, of 500 at once against 50 a second": (
        "A burst against a rate limit",
        "Answers",
        "executionkit",
        "",
    ),
    "CPU a call at 256 in flight": ("CPU for a call", "256", "Kit on httpx", " ms"),
}
MAX_WORDS = 28_000
PEERS = "OpenAI SDK", "Pydantic AI"
ROOT = Path(__file__).parents[1]


def problems(root: Path = ROOT) -> Iterator[str]:
    exported = {name: getattr(patterns, name) for name in patterns.__all__}
    in_code = {name for name, each in exported.items() if inspect.iscoroutinefunction(each)}
    in_code |= {"map_rows", "match_rows", "pipe"}
    for name in sorted({*in_code, *IN_GUIDES}):
        if name in executionkit.__all__:
            yield from _check_code(name, getattr(executionkit, name))
        else:
            yield f"{name} is not exported from executionkit."
    yield from _check_listing(root, in_code)
    yield from _check_size(root)
    yield from _check_figures(root)
    reference = "".join(_read(page) for page in (root / "docs").rglob("*.md"))
    for name in executionkit.__all__:
        twin = name.removesuffix("_sync") in (*in_code, *IN_GUIDES) and name.endswith("_sync")
        if not twin and f"::: executionkit.{name}\n" not in reference:
            yield f"No page has the API entry ::: executionkit.{name}."
    for module in sorted((root / "executionkit").rglob("*.py")):
        for node in ast.parse(_read(module)).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                names = ast.literal_eval(node.value)
                if names != sorted(set(names)):
                    yield f"__all__ is out of order in {module.relative_to(root)}."


def _check_figures(root: Path) -> Iterator[str]:
    """The README repeats some figures of the manual, and has none of its own."""
    source, readme = _read(root / "docs/benchmarks.md"), _read(root / "README.md")
    rows = [
        " | ".join([label, *(_cell(source, heading, column, row) + unit for row in (own, *PEERS))])
        + " |"
        for label, (heading, column, own, unit) in README_ROWS.items()
    ]
    share = _cell(source, "The bill after each saving", "Share", "And [vendor batches]")
    saves = _read(root / "docs/fewer-rows.md")
    least, most = (_cell(saves, "What it saves", "Rows asked", e) for e in ("`click", "`polite"))
    for text in *rows, f"[{share} of the strong model's bill]", f"{least} to {most} of the rows":
        if text not in readme:
            yield f"README.md must say, as the manual does: {text}"
    for label in re.findall(r"^\| ([^|]+) \| \d", readme, re.MULTILINE):
        if label not in README_ROWS:
            yield f"This row of README.md has no source in README_ROWS: {label}"


def _cell(page: str, heading: str, column: str, row: str) -> str:
    """From the first table under a heading. `row` is how that row begins."""
    lines = [each for each in _section(page, heading).splitlines() if each.startswith("|")]
    names, *rows = ([cell.strip() for cell in each.split("|")[1:]] for each in lines)
    return next(each[names.index(column)] for each in rows if each[0].startswith(row))


def _section(page: str, heading: str) -> str:
    return page.partition(f"\n## {heading}\n")[2].partition("\n#")[0]


def _check_listing(root: Path, names: set[str]) -> Iterator[str]:
    """The table of patterns links each one to its reference, and each Kit method named exists."""
    folder = root / "docs/patterns"
    rows = re.findall(r"^\| \[`(\w+)`\]\(([^#)]+).*", _read(folder / "index.md"), re.MULTILINE)
    for name in sorted(names ^ dict(rows).keys()):
        yield f"{name} is in only one of the code and docs/patterns/index.md."
    for name, page in rows:
        if f"::: executionkit.{name}\n" not in _read(folder / page):
            yield f"{page} lacks the API entry of {name}."
    for page in (root / "docs").rglob("*.md"):
        for method in re.findall(r"\bkit\.(\w+)", _read(page)):
            if (
                not hasattr(executionkit.Kit(executionkit.MockProvider()), method)
                and method != "md"
            ):
                yield f"{page.name} names kit.{method}, which a Kit lacks."


def _check_size(root: Path) -> Iterator[str]:
    pages = root / "README.md", *(root / "docs").rglob("*.md")
    if (words := sum(len(_read(page).split()) for page in pages)) > MAX_WORDS:
        yield f"The manual has {words:,} words, and may have {MAX_WORDS:,}. Remove edge cases."


def _check_code(name: str, pattern: Callable[..., Any]) -> Iterator[str]:
    twin = getattr(executionkit, f"{name}_sync", None)
    if f"{name}_sync" not in executionkit.__all__ or getattr(twin, "__wrapped__", 0) is not pattern:
        yield f"{name} has no sync twin exported from executionkit."
    parameters = inspect.signature(pattern).parameters
    for each in {*COMMON, "temperature"} - parameters.keys():
        yield f"{name} does not take {each}."
    for each in parameters:
        described = rf"^\s+(\**{each}: |\*\*options: .*`{each}`)"
        if not re.search(described, pattern.__doc__ or "", re.MULTILINE):
            yield f"The docstring of {name} does not describe {each}."


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


if __name__ == "__main__":
    found = list(problems())
    print("\n".join(found) or "The docs and the code agree.")
    sys.exit(bool(found))
