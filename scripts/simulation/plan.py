"""Random trees of Kits, scopes, pipes and patterns."""

from __future__ import annotations

import random
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from executionkit import Budget, RateLimit
from scripts.simulation.vendor import FAULTS

LEAVES = ("complete", "consensus", "refine", "own pattern", "own stream", "batch", "long loop")
BRANCHES = ("gather", "fan_out", "scope", "kit", "pipe", "react", "cancel", "stream", "batch")
_LIMITS: dict[str, list[Any]] = {
    "usd": [Decimal(amount) for amount in ("0.3", "0.08", "0.02", "0.008", "0.003", "0.0005")],
    "llm_calls": [60, 20, 6, 2, 0],
    "input_tokens": [15000, 5000, 1500, 400],
    "output_tokens": [4000, 1000, 400, 160, 30],
    "total_tokens": [20000, 6000, 2000, 700],
}


@dataclass(frozen=True)
class Node:
    kind: str
    budget: Budget | None
    max_tokens: int | None
    number: int  # Samples, items, ticks before cancelling, or events read: it depends on the kind.
    children: tuple[Node, ...]


@dataclass(frozen=True)
class Plan:
    budget: Budget
    trees: tuple[Node, ...]
    faults: tuple[str, ...]
    rate_limit: RateLimit | None
    fallback: bool
    default_max_tokens: int | None  # With `None`, a batch learns its limits.
    seed: int  # For the vendor's own choices.


def draw_plan(dice: random.Random) -> Plan:
    limits = [RateLimit(max_concurrency=2), RateLimit(requests_per_minute=600_000)]
    return Plan(
        budget=_draw_budget(dice),
        trees=tuple(_draw_node(dice, 0) for _ in range(dice.randint(2, 4))),
        faults=tuple(fault for fault in FAULTS if dice.randrange(2)),
        rate_limit=dice.choice([None, None, None, *limits]),
        fallback=dice.randrange(5) == 4,
        default_max_tokens=dice.choice([150, None]),
        seed=dice.randrange(2**32),
    )


def _draw_budget(dice: random.Random) -> Budget:
    names = [dice.choice(list(_LIMITS)) for _ in range(dice.randint(1, 2))]
    return Budget(**{name: dice.choice(_LIMITS[name]) for name in names})


def _draw_node(dice: random.Random, depth: int) -> Node:
    leaf = dice.randrange(4) <= depth
    kind = dice.choice(LEAVES if leaf else BRANCHES)
    return Node(
        kind=kind,
        budget=_draw_budget(dice) if dice.randrange(3) == 2 else None,
        max_tokens=dice.choice([60, None, None, None] if kind == "batch" else [60, None, 20, 250]),
        number=dice.randint(1, 8),
        children=tuple(
            _draw_node(dice, depth + 1) for _ in range(0 if leaf else dice.randint(1, 3))
        ),
    )
