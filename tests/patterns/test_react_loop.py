import asyncio
import contextvars
import dataclasses
import datetime
import enum
import functools
import json
import re
import threading
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from executionkit import (
    ApprovalDecision,
    ApprovalDeniedError,
    ApprovalGate,
    ApprovalRequest,
    ApprovalTimeoutError,
    Budget,
    BudgetExhaustedError,
    MaxIterationsError,
    MockProvider,
    PatternError,
    Tool,
    ToolCall,
    ToolError,
    assistant_message,
    checked_complete,
    complete,
    complete_sync,
    react_loop,
    tool,
    user_message,
)
from tests.loopback import Server
from tests.support import Held, asks, cut, now, on_virtual_clock, reply, settle


async def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b


ADD = ("add", {"a": 1})


def observations(messages):
    return [each["content"] for each in messages if each["role"] == "tool"]


async def observe(tools, *calls, **options):
    result = await react_loop(MockProvider([asks(*calls), "done"]), "q", tools, **options)
    return observations(result.metadata["messages"])


async def test_a_tool_round_then_an_answer():
    provider = MockProvider([asks(("add", {"a": 2, "b": 3})), "It is 5."])
    result = await react_loop(provider, "2+3?", [add], system="Be brief.")
    assert (result.value, result.cost.llm_calls) == ("It is 5.", 2)
    roles = [each["role"] for each in result.metadata["messages"]]
    assert roles == ["system", "user", "assistant", "tool", "assistant"]
    assert provider.last_call.messages[-1] == {
        "role": "tool",
        "tool_call_id": "call0",
        "content": "5",
    }
    assert (result.metadata["rounds"], result.metadata["tool_calls_made"]) == (2, 1)
    assert provider.last_call.temperature == 0.3


async def test_the_schema_comes_from_hints_and_the_docstring():
    provider = MockProvider(["a"])
    by_hand = Tool("f", "", {}, len)
    await checked_complete(provider, [user_message("q")], None, None, None, tools=[add, by_hand])
    assert provider.last_call.tools[1] == by_hand.to_schema()
    assert provider.last_call.tools[0]["function"] == {
        "name": "add",
        "description": "Add two numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "integer", "description": "The first."},
                "b": {"type": "integer", "default": 1},
            },
            "required": ["a"],
            "additionalProperties": False,
        },
    }


class Tide(enum.Enum):
    LOW = "low"


class Berth(pydantic.BaseModel):
    length: float


@dataclasses.dataclass
class Booking:
    day: datetime.date
    tide: Tide


async def test_arguments_arrive_as_their_types_and_results_go_back_as_json():
    def book(
        day: datetime.date,
        tide: Tide,
        berth: Berth,
        schema: Literal["x"],
        _copy: Annotated[int, pydantic.Field(gt=0)] = 1,
        note: str = pydantic.Field("none", description="Free text."),
    ):
        assert (berth.length, schema, _copy, note) == (9.5, "x", 2, "none")
        return Booking(day, tide)

    given = {
        "day": "2030-01-02",
        "tide": "low",
        "berth": {"length": 9.5},
        "schema": "x",
        "_copy": 2,
    }
    assert await observe([book], ("book", given)) == ['{"day": "2030-01-02", "tide": "low"}']


async def test_methods_partials_and_callable_objects_are_tools():
    class Shop:
        @tool(name="price", description="Look up a price.")
        def lookup(self, item: str):
            return f"{item}: 3"

        async def __call__(self, count: int):
            return count

    @tool
    def orders(user: str, limit: int, **ignored):
        return [user, limit]

    tools = [Shop().lookup, Shop(), functools.partial(orders, user="ann")]
    tools[0] = tool(name="price", idempotent=True)(tools[0])
    calls = [("price", {"item": "tea"}), ("Shop", {"count": 2}), ("orders", {"limit": 1})]
    *seen, hijack = await observe(tools, *calls, ("orders", {"limit": 1, "user": "bob"}))
    assert seen == ["tea: 3", "2", '["ann", 1]']
    assert hijack.startswith("Error: invalid arguments")


async def test_what_goes_wrong_becomes_an_observation(caplog):
    def leaks():
        raise TimeoutError("password=hunter2")

    def explains():
        raise ToolError("Use an ISO date.")

    def stops():
        raise StopIteration

    by_hand = Tool(
        "strict",
        "",
        {"properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"minimum": 1}}},
        lambda n: n,
    )
    calls = [("nope", {}), ("add", {"a": "x"}), ("add", {"a": 1, "c": 1}), ("strict", {"n": 0})]
    calls += [("strict", {"n": 1}), ("leaks", {}), ("explains", {}), ("stops", {})]
    seen = await observe([add, by_hand, leaks, explains, stops], *calls)
    assert seen[0].endswith("The tools are: add, strict, leaks, explains, stops.")
    assert "a: Input should be a valid integer" in seen[1]
    assert "c: Extra inputs" in seen[2]
    assert "n: 0 is less than the minimum" in seen[3]
    assert seen[4:7] == [
        "1",
        "Error: leaks raised TimeoutError. It may have run.",
        "Error: Use an ISO date.",
    ]
    assert seen[7].startswith("Error: stops raised")
    assert "hunter2" in caplog.text


async def test_invalid_json_and_cut_replies_run_no_tool():
    ran = []
    broken = reply("", tool_calls=[ToolCall("1", "f", {}, invalid_arguments='{"a": ')])
    provider = MockProvider([broken, asks(("f", {}), finish_reason="length"), "done"])
    result = await react_loop(provider, "q", [Tool("f", "", {}, lambda: ran.append(1))])
    first, second = observations(result.metadata["messages"])
    assert ("not a valid JSON" in first, "cut short" in second, ran) == (True, True, [])
    assert (result.metadata["rejected_tool_calls"], result.metadata["truncated_responses"]) == (
        2,
        1,
    )


async def test_a_cut_answer_is_no_answer():
    with pytest.raises(PatternError, match="max_tokens") as caught:
        await react_loop(MockProvider([cut("It is")]), "q", [add])
    assert caught.value.partial[-1]["content"] == "It is"


async def test_a_remote_ref_is_refused_and_never_fetched():
    provider = MockProvider(["a"])
    async with Server(lambda request: request.respond({})) as server:
        remote = Tool("f", "", {"properties": {"x": {"$ref": server.url}}}, len)
        with pytest.raises(ValueError, match="nothing is ever fetched"):
            await react_loop(provider, "q", [remote])
    assert server.connections == provider.call_count == 0


async def test_a_rounds_sync_tools_run_at_once_in_threads_with_the_callers_context():
    barrier, who = threading.Barrier(40), contextvars.ContextVar("who")
    who.set("ann")

    def meet():
        barrier.wait(10)
        return who.get()

    seen = await observe([meet], *[("meet", {})] * 42, max_tool_calls_per_round=40)
    assert seen[:40] == ["ann"] * 40
    assert all("at most 40" in each for each in seen[40:])


@pytest.mark.parametrize(("override", "waited"), [(None, 5), (9, 9)])
@on_virtual_clock
async def test_each_tool_has_its_timeout(override, waited):
    @tool(timeout=5)
    async def hangs():
        await asyncio.Event().wait()

    seen = await observe([hangs, add], ("hangs", {}), ADD, tool_timeout=override)
    told = f"Error: hangs timed out after {waited} seconds. It may have run."
    assert (seen, now()) == ([told, "2"], waited)


async def test_a_sync_tool_that_overruns_does_not_hold_the_loop():
    release = threading.Event()
    stuck = Tool("stuck", "", {}, release.wait, timeout=0.001)
    assert "timed out" in (await observe([stuck], ("stuck", {})))[0]
    release.set()


async def test_a_long_result_is_cut_to_the_limit_and_says_so():
    big = Tool("big", "", {}, lambda: "start" + "x" * 987 + "3 FAILED")
    [seen] = await observe([big], ("big", {}), max_observation_chars=100)
    assert len(seen) == 100
    assert re.fullmatch(r"startx+\n\[truncated from 1,000 characters\]\nx+3 FAILED", seen)


async def test_a_tools_calls_count_and_its_budget_error_keeps_the_transcript():
    def ask():
        return complete_sync(MockProvider(["inner"]), "q")

    provider = MockProvider([asks(("ask", {}), ADD)])
    with pytest.raises(BudgetExhaustedError) as caught:
        await react_loop(provider, "q", [ask, add], max_cost=Budget(llm_calls=3))
    first, two, interrupted, kept = observations(caught.value.partial)
    assert (first, two, kept, caught.value.cost.llm_calls) == ("inner", "2", "2", 3)
    assert "interrupted" in interrupted


async def test_cancellation_is_no_observation():
    async def waits():
        await complete(Held(), "q")

    provider, events = MockProvider([asks(("waits", {}))]), []
    task = asyncio.create_task(react_loop(provider, "q", [waits], trace=events.append))
    await settle()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert provider.call_count == 1
    kinds = [event.kind for event in events[-3:]]
    assert kinds == ["pattern_error", "tool_call_end", "pattern_error"]


async def test_running_out_of_rounds_gives_a_transcript_to_go_on_from():
    provider, states = MockProvider([asks(ADD), asks(ADD), "done"]), []
    options = {"system": "s", "on_checkpoint": lambda *each: states.append(json.dumps(each))}
    with pytest.raises(MaxIterationsError) as caught:
        await react_loop(provider, "q", [add], max_rounds=2, **options)
    assert caught.value.metadata["termination_reason"] == "max_iterations"
    index, state = json.loads(states[-1])
    assert (index, state["messages"]) == (1, list(caught.value.partial))
    result = await react_loop(provider, messages=caught.value.partial, tools=[add], **options)
    assert result.metadata["messages"] == (*caught.value.partial, assistant_message("done"))


@given(
    st.lists(st.integers(1, 4), max_size=6), st.integers(1, 12), st.integers(0, 3), st.booleans()
)
def test_trimming_keeps_the_task_and_never_parts_a_call_from_its_results(
    rounds, limit, earlier_turns, summarize
):
    async def summarizer(messages):
        return "gist"

    provider = MockProvider([*(asks(*[ADD] * count) for count in rounds), "done"])
    earlier = [user_message("old"), assistant_message("older")] * earlier_turns
    options = {"messages": earlier, "system": "s", "summarizer": summarizer if summarize else None}
    result = asyncio.run(react_loop(provider, "task", [add], max_history_messages=limit, **options))
    for call, last_round in zip(provider.calls, [-1, *rounds], strict=True):
        sent = call.messages
        assert [each["role"] for each in sent[:2]] == ["system", "user"]
        assert user_message("task") in sent
        assert len(sent) <= max(limit, 2 + summarize + 1 + last_round)
        asked = [c["id"] for each in sent for c in each.get("tool_calls", ())]
        assert asked == [each["tool_call_id"] for each in sent if each["role"] == "tool"]
    summary = bool(result.metadata["summarized"])
    whole = result.metadata["messages"]
    assert result.metadata["messages_trimmed"] == len(whole) - 1 - len(sent) + summary


async def test_a_summary_stands_in_for_trimmed_messages_and_is_paid_for_once():
    given = []

    async def summarizer(messages):
        given.append([each["role"] for each in messages])
        return (await complete(MockProvider([f"gist {len(given)}"]), "sum up")).value

    provider = MockProvider([asks(ADD)] * 3 + ["done"])
    result = await react_loop(provider, "q", [add], max_history_messages=4, summarizer=summarizer)
    assert given == [["assistant", "tool"], ["user", "assistant", "tool"]]
    assert provider.last_call.messages[0]["content"].endswith("gist 2")
    assert (result.metadata["summarized"], result.cost.llm_calls) == (2, 6)


@pytest.mark.parametrize("redact", [True, False])
async def test_tool_arguments_stay_out_of_events_unless_asked_for(redact):
    events = []
    await observe([add], ("add", {"a": 987654}), trace=events.append, redact_trace_args=redact)
    start, end = [event for event in events if event.kind.startswith("tool")]
    assert ("arguments" in start.payload, end.payload["status"]) == (not redact, "ok")
    assert start.parent_id == events[0].span_id
    assert "observation" not in end.payload


def refuses(request):
    raise ApprovalDeniedError("not today")


@pytest.mark.parametrize(
    ("callback", "seen"),
    [
        (lambda request: request.metadata["arguments"] == {"a": 1}, "2"),
        (lambda request: ApprovalDecision(request.subject == "add"), "2"),
        (lambda request: False, "Denied: add was not approved."),
        (lambda request: "yes", "Denied: add was not approved."),
        (lambda request: None, "Denied: add was not approved."),
        (
            lambda request: ApprovalDecision(False, "too big"),
            "Denied: add was not approved: too big",
        ),
        (refuses, "Denied: add was not approved: not today"),
        (lambda request: 1 / 0, "Denied: add was not approved: the approval check failed"),
    ],
)
async def test_a_gate_fails_closed_and_a_denial_is_an_observation(callback, seen):
    assert await observe([add], ADD, approval_gate=ApprovalGate(callback)) == [seen]


@on_virtual_clock
async def test_a_gate_that_times_out_raises_or_denies():
    async def absent(request):
        await asyncio.Event().wait()

    with pytest.raises(ApprovalTimeoutError, match="on_timeout"):
        await observe([add], ADD, approval_gate=ApprovalGate(absent, timeout_seconds=99))
    gate = ApprovalGate(absent, timeout_seconds=99, on_timeout="deny")
    assert "no decision came" in (await observe([add], ADD, approval_gate=gate))[0]
    with pytest.raises(ApprovalDeniedError, match="'deploy' was not approved"):
        await gate.require(ApprovalRequest("release", "deploy"))
    with pytest.raises(ValueError, match="on_timeout"):
        ApprovalGate(absent, on_timeout="approve")


async def test_a_budget_spent_inside_a_gate_ends_the_run():
    async def asks_a_model(request):
        return bool(await complete(MockProvider(["yes"]), "safe?"))

    gate = ApprovalGate(asks_a_model)
    await gate.require(ApprovalRequest("release", "deploy"))
    with pytest.raises(BudgetExhaustedError):
        await observe([add], ADD, approval_gate=gate, max_cost=Budget(llm_calls=1))


def positional(x: int, /): ...
def opaque(x: threading.Thread): ...
def unresolved(x: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"tools": add}, TypeError, "list"),
        ({"tools": [add, add]}, ValueError, "Two tools"),
        ({"tools": ["add"]}, TypeError, "Tool or a function"),
        ({"tools": [lambda: 1]}, ValueError, "name="),
        ({"tools": [positional]}, TypeError, "positional-only"),
        ({"tools": [opaque]}, TypeError, "opaque cannot be a tool"),
        ({"tools": [unresolved]}, TypeError, "Missing"),
        ({"tools": [Tool("f", "", {"type": "thing"}, len)]}, ValueError, "JSON Schema"),
        ({"prompt": None}, ValueError, "prompt, or messages"),
        ({"max_rounds": 0}, ValueError, "max_rounds"),
        ({"approval_gate": bool}, TypeError, "ApprovalGate"),
        ({"provider": Held(), "tools": [add]}, TypeError, "supports_tools"),
    ],
)
async def test_bad_arguments_are_refused_before_any_call(options, error, words):
    provider = MockProvider(["a"])
    with pytest.raises(error, match=words):
        await react_loop(**{"provider": provider, "prompt": "q", **options})
    assert provider.call_count == 0


async def test_tools_that_share_a_function_keep_their_own_parameters_and_bound_values():
    class Shop:
        def __init__(self, name):
            self.name = name

        def look(self, user: str, item: str):
            return f"{self.name} {user} {item}"

    def calls(**arguments):
        return MockProvider([ToolCall("c", "look", arguments), lambda said: said[-1]["content"]])

    for name in "ab":
        look = Shop(name).look
        free = await react_loop(calls(user="ada", item="pen"), "q", [look])
        bound = await react_loop(calls(item="ink"), "q", [functools.partial(look, user=name)])
        assert (free.value, bound.value) == (f"{name} ada pen", f"{name} {name} ink")
    refused = await react_loop(
        calls(user="eve", item="x"), "q", [functools.partial(look, user="a")]
    )
    assert refused.value.startswith("Error: invalid arguments")
