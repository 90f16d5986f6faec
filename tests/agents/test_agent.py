import asyncio
import functools
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest

import executionkit.agents
from executionkit import (
    Budget,
    BudgetExhaustedError,
    CostTracker,
    Journal,
    Kit,
    MockProvider,
    PatternError,
    PermanentError,
    ProviderError,
    TokenUsage,
    checked_complete,
    complete,
    scope,
    stream,
    user_message,
)
from executionkit.agents import Agent, ContextLedger, Message, Role
from tests.agents.cast import ASK, kinds, listening, says
from tests.support import NO_RETRY, NO_WAIT, Held, asks, cut, reply, settle


def test_the_public_names_are_fixed():
    assert " ".join(executionkit.agents.__all__) == (
        "Agent Context ContextLedger Debate FanOutFanIn LLMCallable Message MessageCompressor "
        "OrchestratorWorkers Pattern Pipeline Reflection Result Role Supervisor TraceEventBus "
        "Voting"
    )


def test_importing_the_package_leaves_agents_and_integrations_alone():
    code = "import sys, executionkit; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "executionkit.kit" in loaded
    assert not {"executionkit.agents", "executionkit.integrations", "mcp"} & set(loaded)


async def test_the_seven_steps_come_in_order():
    steps, tracker = [], CostTracker()

    def note(step):
        steps.append((step, tracker.call_count))

    def model(messages):
        note(f"call {[message['content'] for message in messages]}")
        return reply("long")

    class Hooks:
        def emit(self, event):
            if event.kind.startswith("agent"):
                note(event.kind)

        def to_messages(self):
            note("read ledger")
            return [Message.user("context")]

        def compress(self, text):
            note(f"compress {text}")
            return SimpleNamespace(compressed="short")

        def add(self, content, source):
            note(f"write {content} by {source}")

    hooks = Hooks()
    agent = Agent("ann", MockProvider([model]), "system").set_cost_tracker(tracker)
    answer = await agent.set_trace_bus(hooks).set_context(hooks).set_compressor(hooks).run(ASK)
    assert steps == [
        ("agent_start", 0),
        ("read ledger", 0),
        (r"call ['system', 'context\n\nq']", 0),
        ("compress long", 1),  # The cost was recorded in between.
        ("write short by ann", 1),
        ("agent_end", 1),
    ]
    assert answer == Message(Role.ASSISTANT, "short", "ann", {"original": "long"})
    assert tracker.to_usage() == TokenUsage(10, 5, 1)


async def test_with_no_hooks_it_just_answers():
    agent = says("ann", "hi")
    messages = [Message.user("q", "A user!"), Message(Role.TOOL, "7", "dice")]
    assert await agent.run(messages) == Message.assistant("hi", "ann")
    assert agent.llm.last_call.messages == [user_message("q\n\nFrom dice:\n7")]


def test_a_message_is_a_value():
    message = Message("user", "hi", metadata={"a": 1})
    assert message.role is Role.USER
    assert pickle.loads(pickle.dumps(message)) == message
    with pytest.raises(ValueError, match="robot"):
        Message("robot", "hi")


async def test_its_span_is_the_parent_of_its_calls_and_holds_no_content():
    bus, events = listening()
    await says("ann", reply("secret")).set_trace_bus(bus).run(ASK)
    start, call, _, end = events
    assert kinds(events) == ["agent_start", "llm_call_start", "llm_call_end", "agent_end"]
    assert call.parent_id == start.span_id == end.span_id
    assert start.payload == {"agent": "ann"}
    assert end.payload.keys() == {"agent", "cost", "duration", "tokens"}
    assert (end.payload["cost"], end.payload["tokens"]) == (TokenUsage(10, 5, 1), 15)
    assert "secret" not in repr(events)


async def test_a_cut_reply_is_no_output_and_is_still_counted():
    (bus, events), tracker, ledger = listening(), CostTracker(), ContextLedger()
    agent = says("ann", cut("Half")).set_trace_bus(bus).set_cost_tracker(tracker)
    with pytest.raises(PatternError) as caught:
        await agent.set_context(ledger).run(ASK)
    assert caught.value.partial == "Half"
    assert caught.value.cost == tracker.to_usage() == TokenUsage(10, 5, 1)
    assert (events[-1].kind, events[-1].payload["error"]) == ("agent_error", "PatternError")
    assert events[-1].payload["tokens"] == 15
    assert ledger.to_messages() == []


async def test_a_hook_that_fails_does_not_lose_the_reply():
    agent = says("ann", "paid for").set_compressor(SimpleNamespace(compress=lambda text: 1 / 0))
    with pytest.raises(ZeroDivisionError) as caught:
        await agent.run(ASK)
    assert caught.value.partial == Message.assistant("paid for", "ann")


class Sum:
    def __init__(self):
        self.usage = TokenUsage()

    def add_usage(self, usage):
        self.usage += usage

    def to_usage(self):
        return self.usage


@pytest.mark.parametrize("kind", [CostTracker, Sum])
async def test_the_tracker_gets_all_beneath_it_once_though_the_run_fails(kind):
    tracker = kind()
    inner = says("inner", reply()).set_cost_tracker(tracker)

    async def consult() -> str:
        await complete(MockProvider([reply()]), "q")
        return (await inner.run(ASK)).content

    llm = MockProvider([asks(("consult", {})), PermanentError("no")])
    with scope() as everything, pytest.raises(PermanentError):
        await Agent("outer", llm, tools=[consult]).set_cost_tracker(tracker).run(ASK)
    assert tracker.to_usage() == everything.usage == TokenUsage(30, 15, 4)


async def test_a_tool_may_pass_the_agents_own_tracker_to_the_engine():
    tracker = CostTracker()

    async def consult() -> None:
        await checked_complete(MockProvider([reply()]), [user_message("q")], tracker, None, None)

    llm = MockProvider([asks(("consult", {})), reply()])
    await Agent("ann", llm, tools=[consult]).set_cost_tracker(tracker).run(ASK)
    assert tracker.to_usage() == TokenUsage(30, 15, 3)


async def test_a_cancelled_run_is_counted_as_unconfirmed():
    (bus, events), tracker = listening(), CostTracker()
    agent = Agent("ann", Held()).set_cost_tracker(tracker).set_trace_bus(bus)
    task = asyncio.create_task(agent.run(ASK))
    await settle()
    task.cancel()
    await asyncio.wait([task])
    assert tracker.to_usage().unconfirmed.output_tokens == 4096
    assert events[-1].payload["error"] == "CancelledError"


async def test_an_agent_with_tools_uses_them():
    def add(a: int, b: int) -> int:
        return a + b

    llm = MockProvider([asks(("add", {"a": 2, "b": 3})), lambda seen: f"{seen[-1]['content']}!"])
    assert (await Agent("ann", llm, "Be exact.", tools=iter([add])).run(ASK)).content == "5!"
    assert llm.last_call.messages[0] == {"role": "system", "content": "Be exact."}


async def test_a_callable_gets_messages_and_is_retried_counted_and_capped():
    seen = []

    async def llm(messages):
        seen.append(messages)
        if len(seen) == 1:
            raise ProviderError("busy", status=503)
        return "12345678"

    mine = Message(Role.USER, "four", "bob", {"id": object()})
    agent = Agent("ann", llm, "be brief")
    kit = Kit(MockProvider(), max_cost=Budget(llm_calls=2), retry=NO_WAIT)
    with kit.scope:
        await agent.run([mine])
        with pytest.raises(BudgetExhaustedError):
            await agent.run([mine])
    assert seen == [[Message.system("be brief"), mine]] * 2
    assert kit.usage == TokenUsage(3, 2, 2)


async def test_a_callable_is_refused_under_a_dollar_budget():
    with scope(Budget(usd=1)), pytest.raises(ValueError, match="No price is known for callable"):
        await Agent("ann", lambda messages: pytest.fail("called")).run(ASK)


async def test_a_callable_must_return_text():
    with pytest.raises(TypeError, match="must be a str, not NoneType"):
        await Agent("ann", lambda messages: None).run(ASK)


async def through_engine(provider, messages):
    return (await checked_complete(provider, [user_message("q")], None, None, NO_RETRY)).content


async def test_a_callables_own_calls_are_counted_and_streamed_once_even_on_resume(tmp_path):
    provider = MockProvider([reply("a b")])
    for _ in range(2):
        tracker = CostTracker()
        agent = Agent("ann", functools.partial(through_engine, provider)).set_cost_tracker(tracker)
        with Journal(tmp_path / "j") as journal, scope(journal=journal) as spent:
            assert (await agent.run(ASK)).content == "a b"
        assert tracker.to_usage() == spent.usage == TokenUsage(10, 5, 2)
    assert provider.call_count == 1
    async with stream(agent.run(ASK)) as run:
        assert "".join([text async for text in run.text()]) == "a b"


@pytest.mark.parametrize("partial", [None, reply()])
async def test_a_callables_own_failed_call_is_not_charged_twice(partial):
    provider = MockProvider(exception=PermanentError("no", partial=partial))
    with scope() as spent, pytest.raises(PermanentError):
        await Agent("ann", functools.partial(through_engine, provider)).run(ASK)
    assert (spent.usage.total_tokens, spent.usage.unconfirmed) == (15 if partial else 0, None)


async def test_a_journal_tells_callables_apart(tmp_path):
    for name in ("ann", "bob"):
        with Journal(tmp_path / "j") as journal, scope(journal=journal):
            agent = Agent(name, lambda messages, name=name: name)
            assert (await agent.run(ASK)).content == name


def noop() -> None: ...


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Agent(" ", MockProvider()), ValueError, "name is empty"),
        (lambda: Agent("a", "openai:gpt"), TypeError, "get_provider"),
        (lambda: Agent("a", MockProvider), TypeError, "llm must be"),
        (lambda: Agent("a", noop, tools=[noop]), TypeError, "supports_tools"),
        (lambda: Agent("a", MockProvider(), tools=noop), TypeError, "must be a list"),
        (lambda: says("a").set_context([]), TypeError, "to_messages"),
        (lambda: says("a").set_trace_bus([]), TypeError, "emit"),
        (lambda: says("a").run("q"), TypeError, "Message.user"),
        (lambda: says("a").run([]), ValueError, "empty"),
    ],
)
async def test_bad_arguments_are_refused_with_a_remedy(make, error, words):
    with pytest.raises(error, match=words):
        await make()


async def test_a_provider_gets_one_system_message_and_a_callable_gets_the_order_given():
    ledger, llm, seen = ContextLedger(), MockProvider(["a"]), []
    ledger.add("note", "x")

    async def function(messages):
        seen.extend(message.content for message in messages)
        return "a"

    for model in (llm, function):
        agent = Agent("ann", model, "sys").set_context(
            ContextLedger.from_snapshot(ledger.snapshot())
        )
        await agent.run([Message.system("more"), Message.user("q")])
    assert seen == ["sys", "Context from x:\nnote", "more", "q"]
    assert list(llm.last_call.messages) == [
        {"role": "system", "content": "sys\n\nmore"},
        {"role": "user", "content": "Context from x:\nnote\n\nq"},
    ]


@pytest.mark.parametrize(
    ("messages", "sent"),
    [
        ([Message.assistant("hi", "bob")], [("user", "From bob:\nhi")]),
        ([Message.assistant("hi", "ann")], [("user", "From ann:\nhi")]),
        (
            [*ASK, Message.assistant("mine", "ann"), Message.assistant("his", "bob"), *ASK],
            [("user", "q"), ("assistant", "mine"), ("user", "From bob:\nhis\n\nq")],
        ),
    ],
)
async def test_a_reply_that_is_handed_on_is_a_user_turn_that_names_its_author(messages, sent):
    agent = says("ann")
    await agent.run(messages)
    assert [(each["role"], each["content"]) for each in agent.llm.last_call.messages] == sent
