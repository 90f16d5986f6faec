"""Replay recorded votes through `consensus` and `cascade`: accuracy against calls.

    python scripts/benchmarks/votes.py FOLDER [--shuffles 10] [--plot docs/img/votes.png]

FOLDER holds these files, each ending in .jsonl: gsm8k_gpt4omini, date_gpt35, date_gpt35_pot (the
second prompt), letters_gpt35, math500_nemotron9b, gpqa_nemotron9b and aime_nemotron9b. Missing sets
are left out. A line is
`{"gold": ..., "samples": [...], "strong": ...}`: the right answer, each sample's answer (`null`
if it had none), and optionally a stronger model's. docs/benchmarks.md names the sources.

Each figure is the mean over seeded shuffles of each question's samples. The answers are already
extracted, at most 80 a question, so this measures the voting rules and not the answer keys. A tie
counts as its first answer.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from executionkit import ConsensusFailedError, LLMResponse, PatternError, cascade, consensus

SETS = {
    "GSM8K": "gsm8k_gpt4omini",
    "Date": "date_gpt35",
    "Letters": "letters_gpt35",
    "MATH": "math500_nemotron9b",
    "GPQA": "gpqa_nemotron9b",
    "AIME": "aime_nemotron9b",
}
SECOND_PROMPT = {"Date": "date_gpt35_pot"}  # The same questions, asked another way.
CAP = 40
FIXED = (1, 3, 5, 10, CAP)
CONFIDENCES = (0.8, 0.9, 0.95, 0.99)


class Question(NamedTuple):
    gold: str
    samples: list[str | None]
    strong: str | None


class Point(NamedTuple):
    accuracy: float  # In percent.
    cost: float  # Calls a question for a vote, and percent escalated for a cascade.


class Replay:
    """A provider that gives recorded answers in turn. A missing answer is an empty reply."""

    def __init__(self, answers: Iterable[str | None]) -> None:
        self._answers = iter(answers)

    async def complete(self, messages: Sequence[dict[str, Any]], **options: Any) -> LLMResponse:
        return LLMResponse(next(self._answers) or "", usage={"input_tokens": 1, "output_tokens": 1})


def load(path: Path, shuffles: int) -> Iterator[Question]:
    """Each question once for each shuffle. Every rule is given the same shuffles."""
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    for seed in range(shuffles):
        rng = random.Random(f"{path.stem}/{seed}")
        for row in rows:
            samples = rng.sample(row["samples"], min(CAP, len(row["samples"])))
            yield Question(row["gold"], samples, row.get("strong"))


async def vote(questions: list[Question], cap: int, confidence: float | None = None) -> Point:
    right = calls = 0
    for gold, samples, _ in questions:
        try:
            # The recorded answers are already in one spelling, so each is its own key.
            result = await consensus(
                Replay(samples),
                "?",
                num_samples=min(cap, len(samples)),
                key=str,
                confidence=confidence,
                min_agreement=0,
            )
        except ConsensusFailedError as error:
            calls += error.cost.llm_calls
        else:
            right += result.value == gold
            calls += result.cost.llm_calls
    return Point(100 * right / len(questions), calls / len(questions))


async def escalate(questions: list[Question], num_samples: int) -> Point:
    right = escalated = 0
    for gold, samples, strong in questions:
        tiers = [Replay(samples), Replay([strong])]
        try:
            result = await cascade(tiers, "?", key=str, num_samples=num_samples)
        except PatternError:  # The strong model had no answer either.
            escalated += 1
        else:
            right += result.value == gold
            escalated += result.metadata["tier"]
    return Point(100 * right / len(questions), 100 * escalated / len(questions))


async def cascade_row(name: str, questions: list[Question], num_samples: int) -> str:
    accuracy, escalated = await escalate(questions, num_samples)
    strong = 100 * mean(each.strong == each.gold for each in questions)
    return f"| {name} | {num_samples} | {accuracy:.1f} | {escalated:.1f} | {strong:.1f} |"


def plot(curves: dict[str, tuple[list[Point], list[Point]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.6), layout="constrained")
    for index, (name, (fixed, adaptive)) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(2, 3, index, title=name, xscale="log")
        lines = [
            (fixed, "s--", "#777777", "Fixed: " + ", ".join(map(str, FIXED)) + " samples"),
            (adaptive, "o-", "#0b62a4", "Adaptive: confidence " + ", ".join(map(str, CONFIDENCES))),
        ]
        for points, style, color, label in lines:
            accuracies, calls = zip(*points, strict=True)
            axes.plot(calls, accuracies, style, color=color, label=label, markersize=4)
        accuracy, cost = adaptive[CONFIDENCES.index(0.95)]
        axes.plot(
            cost, accuracy, "o", color="#d95f02", markersize=9, fillstyle="none", label="0.95"
        )
        axes.set_xticks(FIXED, [str(each) for each in FIXED])
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    figure.supxlabel("Mean calls a question (log scale)", fontsize=11)
    figure.supylabel("Accuracy, %", fontsize=11)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=110)


async def report(files: dict[str, Path], shuffles: int, plot_path: Path | None) -> None:
    curves, cascades = {}, []
    print(f"| Set | Questions | 1 sample | {CAP} samples | `confidence=0.95` | Its calls |")
    print("|---|---|---|---|---|---|")
    for name, path in files.items():
        questions = list(load(path, shuffles))
        fixed = [await vote(questions, n) for n in (FIXED if plot_path else (1, CAP))]
        adaptive = {
            c: await vote(questions, CAP, c) for c in (CONFIDENCES if plot_path else [0.95])
        }
        curves[name] = fixed, list(adaptive.values())
        figures = (fixed[0].accuracy, fixed[-1].accuracy, *adaptive[0.95])
        cells = " | ".join(f"{each:.2f}" for each in figures)
        print(f"| {name} | {len(questions) // shuffles:,} | {cells} |", flush=True)
        if any(each.strong for each in questions):
            cascades.append(await cascade_row(name, questions, 3))
        if name in SECOND_PROMPT and (other := path.with_stem(SECOND_PROMPT[name])).exists():
            pairs = zip(questions, load(other, shuffles), strict=True)
            mixed = [a._replace(samples=[a.samples[0], b.samples[0]]) for a, b in pairs]
            cascades.append(await cascade_row(f"{name}, two prompts", mixed, 2))
    print("\n| Set | Cheap samples | Cascade | Escalated, % | Strong model alone |")
    print("|---|---|---|---|---|", *cascades, sep="\n")
    if plot_path:
        plot(curves, plot_path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shuffles", type=int, default=10)
    parser.add_argument("--plot", type=Path, help="also run more settings, and draw them here")
    args = parser.parse_args()
    paths = {name: args.folder / f"{stem}.jsonl" for name, stem in SETS.items()}
    files = {name: path for name, path in paths.items() if path.exists()}
    if not files:
        parser.error(f"{args.folder} holds none of: {', '.join(p.name for p in paths.values())}")
    if args.shuffles < 1:
        parser.error("--shuffles must be at least 1")
    asyncio.run(report(files, args.shuffles, args.plot))


if __name__ == "__main__":
    main()
