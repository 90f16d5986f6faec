"""What every pattern gets from its base."""

import asyncio
import contextlib
import threading

import pytest

from executionkit import (
    Budget,
    Journal,
    MockProvider,
    PatternError,
    PermanentError,
    Price,
    TokenUsage,
    batch,
    complete,
    consensus,
    pipe,
    run_sync,
    scope,
    system_message,
    user_message,
)
from executionkit.agents import (
    Agent,
    Context,
    ContextLedger,
    FanOutFanIn,
    Message,
    MessageCompressor,
    Pipeline,
    Result,
)
from tests.agents.cast import ASK, Shout, heard, kinds, listening, says
from tests.support import Held, asks, cut, on_virtual_clock, reply, settle

PRICE = Price(1, 2)


async def pieces(pattern):
    return [text async for text in pattern.stream("q")]


async def test_a_users_subclass_gets_timing_cost_events_and_streaming():
    bus, events = listening()
    pattern = Shout(says("ann", reply("a b"), price=PRICE)).set_trace_bus(bus)
    result = await pattern.run("q")
    assert (str(result), result.messages) == ("A B", [Message.assistant("a b", "ann")])
    assert result.metadata == {"pattern_type": "shout", "termination_reason": "natural"}
    assert (result.token_estimate, result.cost_estimate) == (15, 0.00002)
    assert result.usage == events[-1].payload["cost"] == TokenUsage(10, 5, 1, usd=0.00002)
    assert result.duration_seconds >= events[-2].payload["duration"] > 0
    assert " ".join(kinds(events)) == (
        "pattern_start agent_start llm_call_start llm_call_end agent_end pattern_end"
    )
    assert events[1].parent_id == events[0].span_id
    assert await pieces(pattern) == ["A B"]


def test_a_pattern_runs_from_sync_code():
    assert run_sync(Shout(says("ann")).run("q")).output == "ANN"


async def test_a_bus_set_at_every_level_hears_each_event_once():
    bus, events = listening()
    inner = Shout(says("ann").set_trace_bus(bus)).set_trace_bus(bus)
    with scope(trace=bus):
        await Pipeline([inner]).set_trace_bus(bus).run("q")
    assert len(events) == len({(event.kind, event.span_id) for event in events}) == 8


async def test_a_call_with_no_price_does_not_hide_the_dollars_of_the_others():
    result = await Pipeline([says("a", reply(), price=PRICE), says("b", reply())]).run("q")
    assert (result.cost_estimate, result.usage.usd) == (0.00002, None)


async def test_a_missing_price_is_refused_before_anyone_is_paid():
    first = says("a", price=PRICE)
    with scope(Budget(usd=1)), pytest.raises(ValueError, match="No price"):
        await Pipeline([first, Pipeline([says("b")])]).run("q")
    assert first.llm.call_count == 0


async def test_a_reused_context_runs_the_new_task():
    agent, context = says("ann"), Context("stale")
    for task in ("one", "two"):
        result = await Pipeline([Shout(agent)]).run(task, context)
    assert (heard(agent), context.task, len(result.messages)) == ("two", "two", 1)
    assert [message.content for message in context.messages] == ["one", "ann", "two", "ann"]


def test_a_child_context_shares_nothing_that_can_be_copied():
    lock = threading.Lock()
    parent = Context("task", list(ASK), {"tags": ["a"], "held": [lock]})
    child = parent.child()
    child.messages.clear()
    child.metadata["tags"].append("b")
    assert child.metadata["held"].pop() is lock
    assert (parent.messages, parent.metadata) == (ASK, {"tags": ["a"], "held": [lock]})
    assert (child.task, child.parent_id, parent.child("new").task) == ("task", parent.id, "new")
    assert child.id != parent.id


async def test_an_error_keeps_the_messages_and_the_cost_so_far():
    bus, events = listening()
    inner = FanOutFanIn([says("b", cut("Half")), says("c", reply("C"))], says("never"))
    with pytest.raises(PatternError) as caught:
        await Pipeline([says("a", reply("A")), inner]).set_trace_bus(bus).run("q")
    assert [message.content for message in caught.value.partial] == ["A", "C"]
    assert caught.value.metadata["inner_partials"][0] == "Half"
    assert caught.value.cost == TokenUsage(30, 15, 3)
    assert events[-1].kind == "pattern_error"


async def test_an_agent_run_by_a_tool_is_counted_but_is_no_speaker():
    async def consult() -> str:
        return (await says("aide").run(ASK)).content

    agent = Agent("ann", MockProvider([asks(("consult", {})), "done"]), tools=[consult])
    result = await Pipeline([agent]).run("q")
    assert ([message.name for message in result.messages], result.usage.llm_calls) == (["ann"], 3)


async def test_bad_tasks_and_results_are_refused():
    class Careless(Shout):
        async def _execute(self, ctx):
            return "text"

    with pytest.raises(TypeError, match="must be a Result"):
        await Careless(None).run("q")
    with pytest.raises(ValueError, match="task is empty"):
        await Careless(None).run(" ")


class Drip:
    """Streams one word, and then waits."""

    def __init__(self):
        self.cancelled = asyncio.Event()

    async def complete(self, messages, **options):
        raise AssertionError("It should have been streamed.")

    async def stream(self, messages, **options):
        try:
            yield "first"
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()


async def test_breaking_out_of_a_stream_cancels_the_call():
    llm = Drip()
    with scope() as spent:
        async for text in Pipeline([says("a"), Agent("b", llm)]).stream("q"):
            assert (text, llm.cancelled.is_set()) == ("first", False)
            break
    await llm.cancelled.wait()
    await settle()
    assert (spent.usage.llm_calls, spent.usage.unconfirmed.output_tokens) == (2, 4096)


async def test_a_stream_leaks_no_scope_into_its_reader():
    bus, events = listening()
    pattern = Pipeline([Agent("a", Drip())]).set_trace_bus(bus)
    async with contextlib.aclosing(pattern.stream("q")) as texts:
        await anext(texts)
        before = len(events)
        await complete(MockProvider(["mine"]), "q")
        assert (await says("other").run(ASK)).content == "other"
        assert len(events) == before
    assert (events[-1].kind, events[-1].payload["cost"].llm_calls) == ("pattern_error", 1)


async def test_a_reader_may_call_under_the_budget_that_the_stream_holds():
    with scope(Budget(output_tokens=100)):
        async for text in Pipeline([says("a", "start " + "word " * 30)]).stream("q"):
            if text == "start ":
                assert (await complete(MockProvider(["ok"]), "q")).value == "ok"


async def test_a_stream_of_a_cut_reply_ends_in_an_error():
    with pytest.raises(PatternError, match="cut"):
        await pieces(Pipeline([says("a", cut())]))


async def test_a_nested_patterns_last_speaker_is_live():
    inner = Pipeline([says("b", "not this"), says("c", "x y")])
    assert await pieces(Pipeline([Pipeline([says("a", "nor this")]), inner])) == ["x ", "y"]


async def test_text_that_may_not_be_the_output_is_not_streamed():
    class Signed(Agent):
        async def run(self, messages):
            return Message.assistant((await super().run(messages)).content + "!")

    class Loud(Pipeline):
        async def _execute(self, ctx):
            return Result((await super()._execute(ctx)).output.upper())

    def look() -> None: ...

    preamble = reply("Let me look.", tool_calls=asks(("look", {})).tool_calls)
    short = says("a", "Keep this. " + "Drop that one. " * 9).set_compressor(MessageCompressor(0.1))
    for member, output in [
        (Signed("a", MockProvider(["x y"])), "x y!"),
        (Loud([says("a", "x y")]), "X Y"),
        (Agent("a", MockProvider([preamble, "x y"]), tools=[look]), "x y"),
        (short, "Keep this. […] "),
    ]:
        assert await pieces(Pipeline([member])) == [output]


async def test_as_step_sits_in_a_pipe_a_batch_and_a_vote():
    agent, provider = says("ann", reply("yes")), MockProvider([reply("draft")])
    step = Shout(agent).as_step()
    piped = await pipe(provider, "q", complete, step, max_tokens=50)
    assert (piped.value, piped.cost, heard(agent)) == ("YES", TokenUsage(20, 10, 2), "draft")
    assert (agent.llm.last_call.max_tokens, piped.metadata["pattern_type"]) == (50, "shout")
    assert [o.result.value for o in (await batch(provider, ["a", "b"], step)).value] == ["YES"] * 2
    voted = await consensus(provider, "q", sampler=step, num_samples=3)
    assert (voted.value, agent.llm.last_call.temperature) == ("YES", 0.9)
    assert voted.cost.llm_calls == len(voted.metadata["samples"])


async def test_a_step_reads_messages_as_text_and_refuses_an_image():
    agent = says("ann")
    step = Shout(agent).as_step()
    await step(None, [system_message("s"), user_message("u")])
    assert heard(agent) == "system: s\n\nuser: u"
    with pytest.raises(ValueError, match="only text"):
        await step(None, [user_message([{"type": "image_url", "image_url": {"url": "x"}}])])


class ListLedger(list):
    def add(self, content, source):
        self.append(Message.user(content, source))

    def to_messages(self):
        return list(self)


@pytest.mark.parametrize("kind", [ContextLedger, ListLedger])
def test_a_shared_ledger_does_not_depend_on_who_finishes_first(kind, tmp_path):
    async def run(delays):
        ledger = kind()
        ledger.add("<seed>", "user")
        a, b, c, d = agents = [
            says(name, f"<{name}>", delay=delay).set_context(ledger)
            for name, delay in zip("abcd", delays, strict=True)
        ]
        result = await FanOutFanIn([Pipeline([a, says("x"), b]), c], d).run("q")
        assert [message.name for message in result.messages] == list("axbcd")
        assert [message.name for message in ledger.to_messages()] == ["user", *"abcd"]
        return agents

    one, other = (on_virtual_clock(run)(delays) for delays in ([5, 5, 1, 0], [1, 1, 9, 0]))
    assert list(map(heard, one)) == list(map(heard, other))
    assert [f"<{name}>" in heard(one[1]) for name in ("seed", "a", "c")] == [True, True, False]

    for mode, delays in ("resume", [0.01, 0, 0, 0]), ("replay", [0] * 4):
        with Journal(tmp_path / "j", mode=mode) as journal, scope(journal=journal):
            agents = asyncio.run(run(delays))
    assert [agent.llm.call_count for agent in agents] == [0] * 4


async def test_cancelling_keeps_what_finished_branches_said():
    ledger, context = ContextLedger(), Context("q")
    pattern = FanOutFanIn([Agent("a", Held()), says("b").set_context(ledger)], says("c"))
    task = asyncio.create_task(pattern.run("q", context))
    await settle()
    task.cancel()
    with pytest.raises(asyncio.CancelledError) as caught:
        await task
    assert caught.value.partial == (context.messages[-1],) == (Message.assistant("b", "b"),)
    assert len(ledger.to_messages()) == 1


async def test_a_failure_beneath_a_users_pattern_has_its_cost():
    with pytest.raises(PermanentError) as caught:
        await Shout(says("a", PermanentError("no"))).run("q")
    assert (caught.value.cost.llm_calls, caught.value.partial) == (1, ())
