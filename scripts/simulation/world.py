"""Running a plan against the vendor, and checking the guarantee afterwards."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import math
import random
import threading
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import executionkit as ek
from executionkit import Budget, BudgetLike, LLMProvider, PatternResult, TokenUsage, TraceEvent
from executionkit.observability import RANDOM
from scripts.simulation.plan import Node, Plan
from scripts.simulation.vendor import BILLS, Bill, Vendor
from scripts.virtual_clock import VirtualLoop

MEASURES = ("llm_calls", "input_tokens", "output_tokens", "total_tokens", "usd")
ASK = [ek.user_message("question")]
HANG_SECONDS = 60
STREAMED = contextvars.ContextVar("streamed", default=False)
IN_BATCH = contextvars.ContextVar("in_batch", default=False)
SET_LIMITS = (20, 60, 150, 250, 4096)  # The plans' limits and the default. Any other is learned.


@dataclass
class Attempt:
    capped_by: frozenset[Bill]
    began: float
    streamed: bool
    in_batch: bool
    is_learned: bool
    waited: float = math.inf
    sent: float = math.inf
    is_cut: bool = False


class World:
    """One run. `share` turns a Kit's or scope's budget into the one that it is given."""

    def __init__(
        self, plan: Plan, tick: float, share: Callable[[Budget], BudgetLike] = lambda each: each
    ) -> None:
        self.plan, self.tick, self.share = plan, tick, share
        self.bills: list[Bill] = []
        self.attempts: list[Attempt] = []
        self.surprises: list[BaseException] = []
        self._current: dict[object, Attempt] = {}
        self.vendors = vendors = [
            Vendor(plan.seed + n, plan.faults, tick, plan.rate_limit, plan.default_max_tokens)
            for n in (0, 1)
        ]
        for vendor in vendors:
            vendor.on_request = self._note_request
        provider = ek.FallbackProvider(*vendors) if plan.fallback else vendors[0]
        retry = ek.RetryConfig(max_retries=2, base_delay=tick)
        self.kit = ek.Kit(provider, max_cost=share(plan.budget), retry=retry, trace=self._listen)
        self.root = self._bill("root", plan.budget, self.kit)

    async def run(self, *trees: Node) -> None:
        BILLS.set((self.root,))
        await self.kit.run(self._all, trees)

    async def _all(self, provider: LLMProvider, nodes: tuple[Node, ...]) -> None:
        async with asyncio.TaskGroup() as group:
            for node in nodes:
                group.create_task(self._survive(provider, node))

    async def _survive(self, provider: LLMProvider, node: Node) -> None:
        try:
            await self._node(provider, node)
        except (ek.ExecutionKitError, TimeoutError):
            pass  # The vendor's faults, spent budgets and our own deadlines are all expected.
        except Exception as error:
            self.surprises.append(error)

    async def _node(self, provider: LLMProvider, node: Node) -> None:
        children = [functools.partial(self._node, provider, each) for each in node.children]
        budget = self.share(node.budget) if node.budget and node.kind in ("scope", "kit") else None
        match node.kind:
            case "gather":
                await self._all(provider, node.children)
            case "fan_out":
                await ek.fan_out(children, max_concurrency=2)
            case "cancel":
                async with asyncio.timeout(node.number * self.tick):
                    await self._all(provider, node.children)
            case "scope":
                with ek.scope(budget) as scope, _under(self._bill("scope", node.budget, scope)):
                    await self._all(provider, node.children)
            case "kit":
                kit = self.kit.child(budget)
                with _under(self._bill("kit", node.budget, kit)):
                    await kit.run(self._all, node.children)
            case "stream":
                async with ek.stream(self._streamed(provider, node.children)) as run:
                    await self._read_some(provider, run, node.number * 4)
            case "own pattern" | "own stream":
                await self._own_pattern(provider, node)
            case _:
                await self._built_in(provider, node)

    async def _streamed(self, provider: LLMProvider, nodes: tuple[Node, ...]) -> None:
        STREAMED.set(True)
        await self._all(provider, nodes)

    async def _read_some(self, provider: LLMProvider, items: Any, count: int) -> None:
        """Read slowly, make a call halfway, and leave early."""
        async for _ in items:
            await asyncio.sleep(self.tick / 4)
            if (count := count - 1) == 6:
                await ek.complete(provider, "from a reader")
            if not count:
                break

    async def _own_pattern(self, provider: LLMProvider, node: Node) -> None:
        tracker = ek.CostTracker()
        bill = self._bill(node.kind, node.budget)
        bill.usage = tracker.to_usage
        arguments = provider, ASK, tracker, node.budget, None
        if node.kind == "own pattern":
            call = functools.partial(ek.checked_complete, *arguments, max_tokens=node.max_tokens)
            with _under(bill):
                await ek.fan_out([call] * node.number)
            return
        async with contextlib.AsyncExitStack() as stack:
            with _under(bill):
                pieces = await stack.enter_async_context(ek.checked_stream(*arguments))
            await self._read_some(provider, pieces, node.number)

    async def _built_in(self, provider: LLMProvider, node: Node) -> None:
        async def step(child: Node, provider: LLMProvider, prompt: str) -> PatternResult[str]:
            await self._node(provider, child)
            return PatternResult("next")

        async def delegate() -> str:
            await self._all(provider, node.children)
            return "done"

        async def item(provider: LLMProvider, number: int) -> PatternResult[str]:
            IN_BATCH.set(True)
            if number < len(steps):
                return await steps[number](provider, "")
            return await self._row(provider)

        def batch(provider: LLMProvider, prompt: str, **options: Any) -> Any:
            if self.tick == 1 and node.number % 2:  # The default policy waits for whole seconds.
                options.update(retry=ek.RetryConfig(), max_outage=node.number * 5)
            width = self.plan.seed % 8 + 1
            return ek.batch(
                provider, range(node.number + 6), item, max_concurrency=width, **options
            )

        async def read() -> str:
            return f"{dice.random()} é" * dice.choice([1, 40, 150])

        dice = random.Random(self.plan.seed + node.number)
        steps = [functools.partial(step, child) for child in node.children]
        tool = ek.Tool("delegate", "", {}, delegate, timeout=node.number * 3 * self.tick)
        patterns: dict[str, Callable[..., Awaitable[PatternResult[Any]]]] = {
            "complete": ek.complete,
            "batch": batch,
            "consensus": functools.partial(ek.consensus, num_samples=node.number),
            "refine": functools.partial(ek.refine_loop, max_iterations=2),
            "react": functools.partial(ek.react_loop, tools=[tool], max_rounds=2),
            "long loop": functools.partial(
                ek.react_loop,
                tools=[ek.Tool("read", "", {}, read)],
                max_rounds=node.number + 1,
                max_history_tokens=dice.choice([None, None, 1500]),
            ),
            "pipe": lambda provider, prompt, **options: ek.pipe(
                provider, prompt, *steps, **options
            ),
        }
        bill, options = self._bill(node.kind, node.budget), {"max_tokens": node.max_tokens}
        ending: Any = None
        try:
            with _under(bill):
                ending = await patterns[node.kind](
                    provider, "é" * 40, max_cost=node.budget, **options
                )
        except BaseException as error:
            ending = error
            raise
        finally:
            cost = getattr(ending, "cost", TokenUsage())
            bill.usage = lambda: cost

    async def _row(self, provider: LLMProvider) -> PatternResult[str]:
        reply = await ek.checked_complete(provider, ASK, None, None, None)
        if reply.was_truncated and self._current[asyncio.current_task()].is_learned:
            self.surprises.append(AssertionError("A learned limit cut an answer"))
        return PatternResult(reply.content)

    def _bill(self, name: str, budget: Budget | None, of: ek.Kit | ek.Scope | None = None) -> Bill:
        self.bills.append(bill := Bill(name, budget))
        if of:
            bill.usage, bill.reserved = lambda: of.usage, lambda: of.reserved
        return bill

    def _listen(self, event: TraceEvent) -> None:
        now, task = asyncio.get_running_loop().time(), asyncio.current_task()
        if event.kind == "llm_call_start":
            capped_by = frozenset(bill for bill in BILLS.get() if bill.budget)
            is_learned = event.payload["max_tokens"] not in SET_LIMITS
            attempt = Attempt(capped_by, now, STREAMED.get(), IN_BATCH.get(), is_learned)
            self._current[task] = attempt
            self.attempts.append(attempt)
        elif event.kind == "llm_call_end":
            self._current[task].is_cut = event.payload["finish_reason"] == "length"
        elif event.kind == "budget_wait":
            self._current[task].waited = now
        elif event.kind == "budget_overrun":
            self.surprises.append(AssertionError(f"Overrun: {event.payload}"))

    def _note_request(self) -> None:
        self._current[asyncio.current_task()].sent = asyncio.get_running_loop().time()

    def check(self) -> None:
        if self.surprises:
            raise self.surprises[0]
        for bill in self.bills:
            usage = bill.usage()
            most = usage + (usage.unconfirmed or TokenUsage())
            assert bill.reserved() == TokenUsage(), f"Still reserved in {bill.name}"
            for name in MEASURES:
                limit = getattr(bill.budget, name, None)
                chain = [getattr(usage, name), bill.billed[name], getattr(most, name)]
                chain += [] if limit is None else [limit]
                assert chain == sorted(chain), f"Out of order: {name} in {bill.name}: {chain}"

    def check_fairness(self) -> None:
        """No waiter is overtaken by a later call that needs all the budgets that it does."""
        if self.plan.rate_limit or "429" in self.plan.faults:
            return  # Pacing may then hold back a call that already has its reservation.
        in_turn = [each for each in self.attempts if not each.in_batch]  # Earlier items go first.
        for waiter in in_turn:
            if waiter.streamed:
                continue  # It joins the queue only once its slow reader has taken `budget_wait`.
            for other in in_turn if max(waiter.waited, waiter.sent) < math.inf else ():
                later = waiter.waited < other.began and waiter.capped_by <= other.capped_by
                assert not (later and other.sent < waiter.sent), "A waiter was overtaken"


@contextlib.contextmanager
def _under(bill: Bill) -> Iterator[None]:
    token = BILLS.set((*BILLS.get(), bill))
    try:
        yield
    finally:
        BILLS.reset(token)


def run_on_virtual_clock(plan: Plan) -> World:
    """One loop, and so exactly repeatable. A hang raises at once."""
    RANDOM.seed(plan.seed)
    world = World(plan, tick=1.0)
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(world.run(*plan.trees))
        assert not asyncio.all_tasks(runner.get_loop()), "A task was left behind"
    world.check()
    world.check_fairness()
    return world


def run_on_threads(
    plan: Plan, share: Callable[[Budget], BudgetLike] = lambda each: each, tick: float = 0.0002
) -> World:
    """Each tree in a thread of its own, by turns on its own loop and through `run_sync`."""
    world, barrier = World(plan, tick, share), threading.Barrier(len(plan.trees))

    def work(number: int, tree: Node) -> None:
        barrier.wait()
        try:
            ek.run_sync(world.run(tree)) if number % 2 else asyncio.run(world.run(tree))
        except BaseException as error:
            world.surprises.append(error)

    threads = [
        threading.Thread(target=contextvars.Context().run, args=(work, *each), daemon=True)
        for each in enumerate(plan.trees)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(HANG_SECONDS)
        assert not thread.is_alive(), "A thread hung"
    world.check()
    return world
