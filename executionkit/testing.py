"""The contract that every pattern keeps, as checks that yours can be run through."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import os
import tempfile
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ._request import ModelRequest
from ._resume import Journal
from .backends.base import SendObserver
from .backends.mock import MockProvider
from .cost import CostTracker
from .engine.retry import RetryConfig
from .engine.scope import scope
from .errors import BudgetExhaustedError, ExecutionKitError, PermanentError, ProviderError
from .observability import TraceEvent
from .types import Budget, LLMResponse, PatternResult, Price, TokenUsage

__all__ = ["CHECKS", "Contract"]

_PRICE = Price(1, 2)


@dataclass(frozen=True)
class Contract:
    """What a pattern promises about one example run. The checks need no network.

    Attributes:
        run: `(provider, **options)`, which calls the pattern and passes the options on. They
            are `max_tokens`, `max_cost`, `retry`, `trace`, and those of `bad_arguments`.
        calls: The number of calls that the run makes.
        reply: The model's answer: text, an `LLMResponse`, or a function of the messages that
            gives one. It must not depend on the order of the calls.
        max_concurrency: The most calls in flight at once.
        metadata: Keys that the result has, besides `termination_reason`.
        bad_arguments: Sets of options that must be refused before any call.
    """

    run: Callable[..., Awaitable[PatternResult[Any]]]
    _: KW_ONLY
    calls: int
    reply: str | LLMResponse | Callable[[list[dict[str, Any]]], str | LLMResponse] = "an answer"
    max_concurrency: int = 1
    metadata: Collection[str] = ()
    bad_arguments: Sequence[Mapping[str, Any]] = ()

    async def check(self, name: str | None = None) -> None:
        """Run one of `CHECKS`, or all of them.

        Raises:
            AssertionError: The pattern broke the contract. The message says how.
        """
        if name is not None and name not in CHECKS:
            raise ValueError(f"There is no check named {name!r}. They are: {', '.join(CHECKS)}.")
        for each in [name] if name else CHECKS:
            await _CHECKS[each](self)


class _Trial:
    """One run, on a model that keeps its own bill. `fault` may break its calls, numbered from 1."""

    def __init__(
        self, contract: Contract, fault: Callable[[int, _Trial], object] = lambda *_: None
    ) -> None:
        self._contract, self._fault = contract, fault
        self._model = MockProvider([contract.reply])
        self.model, self.price, self.supports_tools = "mock", _PRICE, True
        self.bill = CostTracker()
        self.limits: list[int] = []
        self.in_flight = self.peak = 0

    async def complete(self, messages: Sequence[dict[str, Any]], **options: Any) -> LLMResponse:
        reply = functools.partial(self._model.complete, messages, **options)
        return await self._answer(options["max_tokens"], reply)

    async def _embed(self, request: ModelRequest, observer: SendObserver) -> LLMResponse:
        return await self._answer(0, functools.partial(self._model._embed, request, observer))

    async def _answer(self, limit: int, reply: Callable[[], Awaitable[LLMResponse]]) -> LLMResponse:
        self.bill.reserve_call()
        self.limits.append(limit)
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            fault = self._fault(len(self.limits), self)
            for _ in range(20):  # Long enough for every other branch to start its call.
                await asyncio.sleep(0)
        finally:
            self.in_flight -= 1
        if isinstance(fault, Exception):
            raise fault
        response = await reply()
        if not response.usage:
            response = dataclasses.replace(response, usage={"input_tokens": 1, "output_tokens": 1})
        self.bill.record(response, price=_PRICE)
        return dataclasses.replace(response, finish_reason="length") if fault == "cut" else response

    async def run_once(
        self, around: Budget | None = None, journal: Journal | None = None, **options: Any
    ) -> _Trial:
        async def run() -> PatternResult[Any]:
            return await self._contract.run(self, **{"retry": RetryConfig(base_delay=0), **options})

        before = asyncio.all_tasks()
        with scope(around, journal=journal) as self.scope:
            self.task = asyncio.create_task(run())
        [self.outcome] = await asyncio.gather(self.task, return_exceptions=True)
        _expect(asyncio.all_tasks() <= before, "It left a task running. Use fan_out.")
        _expect(self.scope.reserved == TokenUsage(), "It left a call in flight.")
        return self

    @property
    def result(self) -> PatternResult[Any]:
        if isinstance(self.outcome, BaseException):
            raise AssertionError(f"It raised {self.outcome!r}.") from self.outcome
        _expect(isinstance(self.outcome, PatternResult), "It did not return a PatternResult.")
        return self.outcome

    def expect_error(self, kind: type[BaseException] | tuple[type, ...], when: str) -> None:
        _expect(isinstance(self.outcome, kind), f"{when}, it gave {self.outcome!r:.200}.")

    def expect_exact_cost(self) -> None:
        billed, cost = self.bill.to_usage(), getattr(self.outcome, "cost", None)
        _expect(self.scope.usage == billed, "It made a call outside checked_complete.")
        _expect(cost == billed, f"It reported a cost of ({cost}), but was billed ({billed}).")


def _expect(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


async def _usage(contract: Contract) -> None:
    trial = await _Trial(contract).run_once(max_tokens=999)
    calls = trial.result.cost.llm_calls
    trial.expect_exact_cost()
    _expect(calls == contract.calls, f"It made {calls} calls, not {contract.calls}.")
    _expect(max(trial.limits) <= 999, "It did not pass max_tokens on.")


async def _bad_arguments(contract: Contract) -> None:
    for options in ({"max_tokens": 0}, {"max_cost": 5}, {"retry": 3}, *contract.bad_arguments):
        trial = await _Trial(contract).run_once(**options)
        trial.expect_error((TypeError, ValueError), f"With {options}")
        _expect(not trial.limits, f"It made a call before refusing {options}.")


async def _retry(contract: Contract) -> None:
    trial = await _Trial(
        contract, lambda n, _: n == 1 and ProviderError("Busy.", status=503)
    ).run_once()
    _expect(trial.result.cost.llm_calls == contract.calls + 1, "It did not retry exactly once.")
    trial.expect_exact_cost()


def _failing_from(first: int) -> Callable[[int, _Trial], object]:
    return lambda number, _: number >= first and PermanentError("Bad key.", status=401)


async def _partial_cost(contract: Contract) -> None:
    for first in range(1, contract.calls + 1):
        trial = await _Trial(contract, _failing_from(first)).run_once()
        allowed = ExecutionKitError if first == 1 else (ExecutionKitError, PatternResult)
        trial.expect_error(allowed, f"With the provider failing from call {first}")
        trial.expect_exact_cost()


async def _under_budget(contract: Contract, measure: str, limit: int) -> None:
    budget = Budget(**{measure: limit})
    ways: list[dict[str, Any]] = [{"max_cost": budget}, {"around": budget}]
    for options in ways:
        trial = await _Trial(contract).run_once(**options)
        billed = getattr(trial.bill.to_usage(), measure)
        _expect(billed <= limit, f"It was billed {billed} {measure} under {budget}.")
        trial.expect_error(BudgetExhaustedError, f"Under {budget}")
        trial.expect_exact_cost()


async def _call_budget(contract: Contract) -> None:
    for limit in range(contract.calls):
        await _under_budget(contract, "llm_calls", limit)
    enough = await _Trial(contract).run_once(max_cost=Budget(llm_calls=contract.calls))
    _expect(enough.result.cost.llm_calls == contract.calls, "A budget that suffices changed it.")


async def _token_budget(contract: Contract) -> None:
    cost = (await _Trial(contract).run_once()).result.cost
    measure = "output_tokens" if cost.output_tokens else "input_tokens"  # As for embeddings.
    await _under_budget(contract, measure, getattr(cost, measure) // 2)


async def _concurrency(contract: Contract) -> None:
    trial = await _Trial(contract).run_once()
    most = contract.max_concurrency
    _expect(trial.result and trial.peak <= most, f"It ran {trial.peak} calls at once, not {most}.")


def _cancelling_at(number: int) -> Callable[[int, _Trial], object]:
    return lambda each, trial: each == number and trial.task.cancel()


async def _cancellation(contract: Contract) -> None:
    for number in range(1, contract.calls + 1):
        trial = await _Trial(contract, _cancelling_at(number)).run_once()
        trial.expect_error(asyncio.CancelledError, f"Cancelled during call {number}")
        counted = trial.scope.usage.llm_calls
        _expect(counted == len(trial.limits), f"{counted} calls were counted, not those sent.")


async def _truncation(contract: Contract) -> None:
    trial = await _Trial(contract, lambda *_: "cut").run_once()
    if not any(trial.limits):  # It asked only for embeddings, which have no limit to be cut at.
        trial.expect_error((PatternResult,), "With no reply that could be cut")
    elif isinstance(trial.outcome, PatternResult):
        whole = (await _Trial(contract).run_once()).result
        _expect(trial.result.value != whole.value, "It gave a cut reply as its value.")
    else:
        trial.expect_error(ExecutionKitError, "With every reply cut")
    trial.expect_exact_cost()


async def _metadata(contract: Contract) -> None:
    events: list[TraceEvent] = []
    result = (await _Trial(contract).run_once(trace=events.append)).result
    missing = {"termination_reason", *contract.metadata} - result.metadata.keys()
    _expect(not missing, f"Its metadata lacks {sorted(missing)}.")
    traced = sum(event.kind == "llm_call_end" for event in events)
    _expect(traced == contract.calls, f"Its trace got {traced} of {contract.calls} calls.")


async def _resume(contract: Contract) -> None:
    whole = (await _Trial(contract).run_once()).result
    with tempfile.TemporaryDirectory() as folder, Journal(os.path.join(folder, "j")) as journal:
        half = Budget(llm_calls=contract.calls // 2)
        trials = [await _Trial(contract).run_once(cap, journal) for cap in (half, None, None)]
    sent = [len(trial.limits) for trial in trials]
    _expect(sent[0] + sent[1] == contract.calls and not sent[2], f"Three runs sent {sent} calls.")
    for resumed in (trial.result for trial in trials[1:]):
        same = all(getattr(resumed, n) == getattr(whole, n) for n in ("value", "score", "cost"))
        _expect(same, f"Resumed, it gave {resumed!r:.200}, and not {whole!r:.200}.")


_IN_ORDER = (
    *(_usage, _bad_arguments, _retry, _partial_cost, _call_budget, _token_budget),
    *(_concurrency, _cancellation, _truncation, _metadata, _resume),
)
_CHECKS = {check.__name__.removeprefix("_"): check for check in _IN_ORDER}

CHECKS: tuple[str, ...] = tuple(_CHECKS)
"""The names of the checks, to parametrize a test with.

Each check demands that the pattern does the following:

- `usage`: It makes the stated calls, passes `max_tokens` on, and reports what was billed.
- `bad_arguments`: It raises `ValueError` or `TypeError` before any call.
- `retry`: It survives a transient error, and counts the retry.
- `partial_cost`: It reports what was billed, whichever call fails.
- `call_budget` and `token_budget`: It stays within its own budget and an enclosing budget, and
  raises `BudgetExhaustedError`.
- `concurrency`: It stays within `max_concurrency`.
- `cancellation`: It stops during any call, and leaves no task or reservation.
- `truncation`: It never returns a cut reply as its value.
- `metadata`: It gives the stated keys and `termination_reason`, and passes `trace` on.
- `resume`: It gives the same result from a journal, and pays for no call twice.
"""
