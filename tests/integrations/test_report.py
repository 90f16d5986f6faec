import asyncio
import json
import re
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import executionkit as ek
from executionkit import Budget, MockProvider, Price, TraceEvent
from executionkit.agents import Agent, Message, Pipeline, TraceEventBus
from executionkit.integrations.report import Recorder
from tests.support import NO_RETRY, NO_WAIT, Held, asks, cut, reply, settle

CALLS, INPUT, OUTPUT, TOKENS, DOLLARS, UNPRICED = range(6)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.fixture
def recorder(caplog):
    yield Recorder()
    assert not caplog.get_records("call")


@pytest.fixture
def data(tmp_path):
    def read(recorder):
        page = recorder.save_html(tmp_path / "report.html").read_text(encoding="utf-8")
        return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])

    return read


def lines(recorder):
    return recorder.tree(times=False).splitlines()


async def test_the_tree_shows_patterns_agents_calls_tools_and_retries(recorder):
    script = [ek.ProviderError("Busy."), asks(("add", {"a": 1, "b": 2}), ("sub", {})), reply()]
    agent = Agent("clerk", MockProvider(script, price=Price(1, 2)), tools=[add])
    await ek.Kit(MockProvider(), retry=NO_WAIT, trace=recorder).run(
        Pipeline([agent]).as_step(), "q"
    )
    assert lines(recorder) == [
        "pipeline  3 calls, 20 tokens in, 10 out, $0.00004",
        "└─ agent clerk  3 calls, 20 tokens in, 10 out, $0.00004",
        "   └─ react_loop  3 calls, 20 tokens in, 10 out, $0.00004",
        "      ├─ call mock  0 tokens in, 0 out, $0  [failed: ProviderError, retried]",
        "      ├─ call mock  10 tokens in, 5 out, $0.00002  [attempt 2]",
        "      ├─ tool add",
        "      ├─ tool sub  [failed: rejected]",
        "      └─ call mock  10 tokens in, 5 out, $0.00002",
    ]


async def test_an_attempt_that_a_budget_refused_is_not_a_call(recorder, data):
    with ek.scope(Budget(llm_calls=1), name="daily", trace=recorder):
        with pytest.raises(ek.BudgetExhaustedError):
            await ek.consensus(MockProvider(reply()), "q", num_samples=2)
    assert lines(recorder) == [
        "consensus  1 call, 10 tokens in, 5 out  [failed: BudgetExhaustedError]",
        "├─ call mock  10 tokens in, 5 out",
        '└─ call mock  [not sent: BudgetExhaustedError, waited for budget "daily"]',
    ]
    assert data(recorder)["cost"][0][CALLS] == 1


async def test_a_replay_is_not_new_spend(recorder, data, tmp_path):
    with ek.Journal(tmp_path / "j") as journal, ek.scope(journal=journal):
        await ek.complete(MockProvider(reply()), "q")
    with ek.Journal(tmp_path / "j") as journal, ek.scope(journal=journal, trace=recorder):
        await ek.complete(MockProvider(reply()), "q")
        await ek.complete(MockProvider(reply()), "r")
    assert lines(recorder)[:3] == [
        "run  1 call, 10 tokens in, 5 out; 1 replayed",
        "├─ complete  no new calls; 1 replayed",
        "│  └─ call mock  [replayed]",
    ]
    assert (data(recorder)["cost"][0][TOKENS], data(recorder)["replayed"]) == (15, 1)


async def test_a_run_can_be_read_before_it_ends_and_after_it_is_cancelled(recorder, data):
    options = {"num_samples": 2, "max_tokens": 9, "max_cost": Budget(output_tokens=10)}
    task = asyncio.create_task(ek.consensus(Held(), "q", **options, trace=recorder))
    await settle()
    assert lines(recorder) == [
        "consensus  [unfinished]",
        "├─ call Held  [unfinished]",
        '└─ call Held  [unfinished, waited for budget "consensus"]',
    ]
    assert all(row["end"] >= row["start"] for row in data(recorder)["rows"])
    task.cancel()
    await asyncio.wait([task])
    assert "unconfirmed: up to" in lines(recorder)[0]
    confirmed, unconfirmed = data(recorder)["cost"]
    assert (confirmed[CALLS], confirmed[OUTPUT], unconfirmed[OUTPUT]) == (1, 0, 9)


async def test_a_cut_reply_and_an_overrun_are_marked_as_problems(recorder, data):
    for response in cut(), reply(output_tokens=99), reply():
        messages = [ek.user_message("q")]
        provider = MockProvider(response)
        await ek.checked_complete(provider, messages, None, None, None, recorder, max_tokens=9)
    assert lines(recorder)[1].endswith("[cut short]")
    assert lines(recorder)[2].endswith("[cost more than was reserved]")
    assert [row.get("problem") for row in data(recorder)["rows"]] == [True, True, None]


async def test_a_listener_attached_further_in_shows_what_it_heard(recorder):
    agent = Agent("second", MockProvider(reply())).set_trace_bus(recorder)
    await Pipeline([Agent("first", MockProvider("a")), agent]).run("q")
    assert lines(recorder) == [
        "agent second  1 call, 10 tokens in, 5 out",
        "└─ call mock  10 tokens in, 5 out",
    ]


def test_times_come_from_the_events_and_unknown_events_are_passed_over(recorder):
    ending = {"model": "m", "cost": ek.TokenUsage(1, 1, 1), "duration": 2.5, "waited": 0.25}
    recorder(TraceEvent("llm_call_end", ending, span_id="a", time=10))
    recorder(TraceEvent("retry", {"delay": 150}, span_id="a"))
    recorder(TraceEvent("retry", {"delay": 1}, span_id="unheard"))
    recorder(TraceEvent("coffee_start"))
    assert str(recorder) == (
        "call m  1 tokens in, 1 out  2.5 s  [waited 250 ms to be sent, retry in 2.5 min]"
    )


async def test_control_characters_do_not_reach_the_terminal():
    recorder, nasty = Recorder(include_content=True), "a\x1b[2J\x9b\r\n\u202e\ud83d\x07é"
    await ek.react_loop(MockProvider([asks((nasty, {})), nasty]), "q", [add], trace=recorder)
    assert all(line.isprintable() for line in str(recorder).split("\n"))
    assert len(lines(recorder)) == 4
    assert str(recorder).count(r"a\x1b[2J\x9b\r\n\u202e\ud83d\x07é") >= 2


async def test_a_long_list_is_summed_up_unless_all_is_asked_for(recorder):
    provider = MockProvider([reply(), reply(), reply(), ek.ProviderError("No.")])
    await ek.batch(provider, list("abcd"), retry=NO_RETRY, max_concurrency=1, trace=recorder)
    short = recorder.tree(max_children=1).splitlines()
    assert short[3:] == ["└─ … 3 more, 1 failed  3 calls, 20 tokens in, 10 out"]
    assert len(recorder.tree(max_children=None).splitlines()) == 9


def test_any_depth_can_be_shown(recorder, data):
    for n in range(3000):
        recorder(
            TraceEvent("pattern_start", {"pattern": "p"}, span_id=f"{n}", parent_id=f"{n - 1}")
        )
    assert len(lines(recorder)) == len(data(recorder)["rows"]) == 3000


def test_runs_in_many_threads_add_up_to_the_scopes_usage(recorder, data):
    kit = ek.Kit(MockProvider(reply(), price=Price(1, 2)), trace=recorder)

    def work(_):
        asyncio.run(kit.consensus("q"))
        return str(recorder)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(20)))
    assert lines(recorder)[0] == f"run  {kit.usage}"
    assert data(recorder)["cost"] == [[100, 1000, 500, 1500, 0.002, 0]]


async def test_past_its_limit_it_says_that_the_totals_are_too_low(data):
    recorder = Recorder(max_events=3)
    await ek.consensus(MockProvider("a"), "q", trace=recorder)
    assert repr(recorder) == "<Recorder of 3 events>"
    assert lines(recorder)[-1] == data(recorder)["notice"]
    assert "9 events were dropped" in lines(recorder)[-1]


async def test_each_table_counts_each_call_once(recorder, data):
    small, large = MockProvider(reply(), price=Price(1, 1)), MockProvider(reply())
    large.model = "large"
    with ek.scope(trace=recorder):
        await ek.batch(small, ["q"], ek.consensus)
        await Pipeline([Agent("a", small), Agent("b", large)]).run("q")
        await Agent("b", large).run([Message.user("q")])
    groups = data(recorder)["groups"]
    assert {kind: {name: cost[0][CALLS] for name, cost in groups[kind]} for kind in groups} == {
        "pattern": {"batch / consensus": 5, "pipeline": 2, "": 1},
        "agent": {"": 5, "a": 1, "b": 2},
        "model": {"mock": 6, "large": 2},
    }
    assert [cost[0][DOLLARS:] for _, cost in groups["model"]] == [[0.00009, 0], [0, 30]]


async def test_the_cap_is_what_the_scopes_around_the_whole_had_left(recorder, data):
    provider = MockProvider(reply(), price=Price(1, 1))
    with ek.scope(Budget(usd=2, llm_calls=10)):
        await ek.complete(provider, "before")
        with ek.scope(Budget(usd=1, llm_calls=50), trace=recorder):
            await ek.complete(provider, "q", max_cost=Budget(llm_calls=1))
            await ek.complete(provider, "q")
    assert data(recorder)["cap"] == [9, None, None, None, 1]
    assert data(recorder)["rows"][0]["cap"] == [1, None, None, None, 1]


async def test_patterns_with_a_cap_each_have_no_cap_in_common(recorder, data):
    options = {"max_cost": Budget(llm_calls=1), "trace": recorder}
    await asyncio.gather(*(ek.complete(MockProvider("a"), "q", **options) for _ in range(3)))
    assert data(recorder)["cap"] is None


@pytest.mark.parametrize("asked", [False, True])
async def test_content_is_kept_only_if_asked_for_even_if_a_bus_offers_it(asked, data):
    recorder, bus = Recorder(include_content=asked), TraceEventBus()
    bus.include_content = True
    bus.subscribe(recorder)
    first = asks(("add", {"a": "ARGUMENT"}), reasoning="THOUGHT")
    provider = MockProvider([first, ek.ProviderError("ERROR"), "REPLY"])
    async with ek.stream(ek.react_loop(provider, "PROMPT", [add], retry=NO_WAIT, trace=bus)) as run:
        assert [text async for text in run.text()] == ["REPLY"]
    for word in "PROMPT", "THOUGHT", "ARGUMENT", "ERROR", "REPLY":
        assert (word in str(data(recorder))) == (word in str(recorder.events)) == asked
    assert "text_delta" not in {event.kind for event in recorder.events}


async def test_long_and_repeated_text_does_not_swell_the_page(tmp_path):
    recorder = Recorder(include_content=True)
    prompt = [ek.user_message(f"{n}") for n in range(500)] + [ek.user_message("x" * 500_000)]
    await ek.consensus(MockProvider("a"), prompt, trace=recorder)
    page = recorder.save_html(tmp_path / "new" / "folder" / "report.html").read_text("utf-8")
    assert len(page) < 70_000
    assert "480,000 more characters" in page
    assert "451 more messages" in page


async def test_no_text_can_end_the_data_or_change_the_template(data):
    recorder, text = Recorder(include_content=True), "</script><!-- <script> $script \ud83d \u2028"
    await ek.complete(MockProvider(text), "q", trace=recorder)
    assert text in data(recorder)["texts"]


def test_an_empty_recorder_says_so(recorder, data):
    assert str(recorder) == "Nothing has been recorded."
    assert data(recorder)["rows"] == []


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: Recorder(include_content="yes"),
        lambda: Recorder(max_events=0),
        lambda: Recorder().tree(max_children=0),
        lambda: Recorder().save_html("unused.html", title=3),
    ],
)
def test_bad_arguments_are_refused(misuse):
    with pytest.raises((TypeError, ValueError), match="must be"):
        misuse()


async def test_the_manual_lists_every_event_with_its_keys():
    page = (Path(__file__).parents[2] / "docs" / "tracing.md").read_text(encoding="utf-8")
    lines = re.findall(r"^- `(\w+)`:([^(\n]*)(.*)", page, re.MULTILINE)
    listed = {kind: [set(re.findall(r"\w+", keys)) for keys in rest] for kind, *rest in lines}

    plain, script = [], [ek.ProviderError("Busy."), asks(("add", {}), reasoning="Hm.")]
    script.append(reply("[1]", output_tokens=9999))
    clerk = Agent("clerk", MockProvider(script), tools=[add], schema=list[int])
    failing = Agent("failing", MockProvider(ek.PermanentError("No.")))

    async def everything(provider):
        await ek.consensus(provider, "q", max_tokens=9, max_cost=Budget(output_tokens=10))
        said = [ek.user_message("a"), ek.assistant_message("b")]
        await ek.react_loop(provider, "q", messages=said, max_history_messages=1)
        with pytest.raises(ek.PermanentError):
            await Pipeline([clerk, failing]).run("q")

    kit = ek.Kit(MockProvider("a"), retry=NO_WAIT, trace=plain.append)
    async with ek.stream(kit.run(everything)) as run:
        full = {event.kind: set(event.payload) async for event in run}
    keys = {event.kind: set(event.payload) for event in plain}
    assert listed == {k: [keys.get(k, set()), full[k] - keys.get(k, set())] for k in full}
    assert set(listed) == set(typing.get_args(ek.EventKind))
