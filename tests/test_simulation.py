"""The budget guarantee under random programs, and proof that the simulation can fail."""

import asyncio
import dataclasses
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executionkit import Budget, _amounts
from executionkit.engine import attempt
from executionkit.engine.budget import reservations
from executionkit.pricing import bounds, reported
from scripts.simulation.plan import Node, draw_plan
from scripts.simulation.world import run_on_threads, run_on_virtual_clock

plans = st.integers(0, 2**64).map(lambda seed: draw_plan(random.Random(seed)))


@pytest.mark.timeout(600)  # With coverage, it takes about a minute.
def test_every_budget_holds_on_one_loop(size):
    @settings(max_examples=size(100, 1000))
    @given(plans)
    def holds(plan):
        run_on_virtual_clock(plan)

    holds()


def test_every_budget_holds_across_threads_and_loops(size):
    @settings(max_examples=size(20, 100))
    @given(plans)
    def holds(plan):
        run_on_threads(plan)

    holds()


def long_loops(seed):
    """Few random programs have a prompt that grows long, and all of these do."""
    trees = (Node("long loop", None, 1000, 8, ()),) * 2
    budget = Budget(usd=0.05 * (1 + seed % 6))
    return dataclasses.replace(draw_plan(random.Random(seed)), trees=trees, budget=budget)


def test_a_budget_holds_for_prompts_that_grow(size):
    for seed in range(size(30, 200)):
        run_on_virtual_clock(long_loops(seed))


# Breaking the engine on purpose is the one job that needs its private names.


def refund_cancelled_calls(patch):
    price = attempt.Attempt._price

    def refunding(self, response, error):
        charge = price(self, response, error)
        return (
            _amounts.Charge(charge.confirmed)
            if isinstance(error, asyncio.CancelledError)
            else charge
        )

    patch.setattr(attempt.Attempt, "_price", refunding)


def skip_the_reservation(patch):
    """Check settled spend and then send, as most libraries do."""

    def clamp_only(self):
        self.max_tokens, self.clamped_by = reservations.clamp(self._worst, self.caps)
        self._need = self._worst.at(self.max_tokens)

    patch.setattr(reservations.Reservation, "_first_full_cap", clamp_only)


def serve_the_newest_first(patch):
    patch.setattr(reservations, "next_priority", itertools.count(10**9, -1).__next__)


def wake_nobody(patch):
    patch.setattr(reservations, "_serve_queues", lambda accounts: None)


def keep_unsent_reservations(patch):
    settle = reservations.Reservation.settle
    patch.setattr(
        reservations.Reservation,
        "settle",
        lambda self, charge: (
            None if charge is _amounts.NOTHING and self.held.calls else settle(self, charge)
        ),
    )


def take_gateway_timeouts_as_free(patch):
    patch.setattr(attempt, "GATEWAY_TIMEOUTS", ())


def keep_replies_cut_by_a_learned_limit(patch):
    start = attempt.Attempt.__init__

    def unaware(self, plan):
        start(self, plan)
        self._is_learned = False

    patch.setattr(attempt.Attempt, "__init__", unaware)


def forget_what_a_prompt_adds(patch):
    added = bounds.added_bound
    patch.setattr(bounds, "added_bound", lambda messages, hidden: added(messages[:1], hidden))


def count_sealed_reasoning_by_its_bytes(patch):
    patch.setattr(reported.Reported, "reasoning_correction", lambda self, messages: 0)


def take_any_prompt_as_an_extension(patch):
    patch.setattr(reported, "_digest", lambda part: 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        (refund_cancelled_calls, "Out of order"),
        (skip_the_reservation, "Out of order"),
        (take_gateway_timeouts_as_free, "Out of order"),
        (keep_replies_cut_by_a_learned_limit, "learned limit cut"),
        (serve_the_newest_first, "overtaken"),
        (wake_nobody, "Every task is waiting"),
        (keep_unsent_reservations, "Still reserved|Every task is waiting"),
    ],
)
def test_the_simulation_catches_a_broken_engine(sabotage, complaint, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):  # noqa: PT012
        for seed in range(1000):
            run_on_virtual_clock(draw_plan(random.Random(seed)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "sabotage",
    [
        forget_what_a_prompt_adds,
        count_sealed_reasoning_by_its_bytes,
        take_any_prompt_as_an_extension,
    ],
)
def test_the_simulation_catches_a_bound_that_is_too_tight(sabotage, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match="Overrun"):  # noqa: PT012
        for seed in range(200):
            run_on_virtual_clock(long_loops(seed))
