"""A Kit's conversation."""

import asyncio
import inspect
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from executionkit import (
    ApprovalGate,
    Budget,
    BudgetExhaustedError,
    Journal,
    Kit,
    MockProvider,
    PatternError,
    PermanentError,
    assistant_message,
    react_loop,
    run_sync,
    stream,
    system_message,
    user_message,
)
from tests.support import Held, asks, cut, reply, settle


def echo(messages):
    return f"re {messages[-1]['content']}"


def contents(messages):
    return [message["content"] for message in messages]


def look() -> str:
    return "seen"


async def test_a_turn_sees_the_earlier_ones_with_their_tool_calls():
    provider = MockProvider([asks(("look", {})), "one", "two"])
    kit = Kit(provider)
    assert (await kit.turn("a", [look])).value == "one"
    await kit.turn("b")
    assert contents(kit.messages) == ["a", None, "seen", "one", "b", "two"]
    assert provider.last_call.messages == kit.messages[:-1]
    assert Kit(provider, messages=json.loads(json.dumps(kit.messages))).messages == kit.messages
    assert kit.usage.llm_calls == 3


async def test_ten_concurrent_turns_all_land_in_order():
    kit = Kit(MockProvider([echo]))
    results = await asyncio.gather(*(kit.turn(str(n)) for n in range(10)))
    assert contents(kit.messages) == [text for n in range(10) for text in (str(n), f"re {n}")]
    assert [len(result.metadata["messages"]) for result in results] == list(range(2, 22, 2))


def test_turns_from_many_threads_and_loops_never_overlap():
    provider, start = MockProvider([echo], delay=0.001), threading.Barrier(8)
    kit = Kit(provider)

    def talk(n):
        start.wait()
        return (asyncio.run if n % 2 else run_sync)(kit.turn(str(n))).value

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(talk, range(8))) == [f"re {n}" for n in range(8)]
    assert [len(call.messages) for call in provider.calls] == list(range(1, 17, 2))


@pytest.mark.parametrize("failure", [PermanentError("no"), cut()])
async def test_a_failed_turn_keeps_its_tool_calls_and_the_next_goes_on(failure):
    kit = Kit(MockProvider([asks(("look", {})), failure, "fine"]))
    error, _ = await asyncio.gather(kit.turn("a", [look]), kit.turn("b"), return_exceptions=True)
    assert isinstance(error, PermanentError | PatternError)
    assert contents(error.partial)[:3] == ["a", None, "seen"]
    kept = ["a", None, "seen", "I was stopped before I could answer.", "b", "fine"]
    assert (contents(kit.messages), kit.usage.llm_calls) == (kept, 3)


@pytest.mark.parametrize("cancelled", ["a", "b", "ab"])
async def test_a_cancelled_turn_adds_nothing_whether_running_or_queued(cancelled):
    provider = Held()
    kit = Kit(provider)
    tasks = {text: asyncio.create_task(kit.turn(text)) for text in "abc"}
    await settle()
    for text in cancelled:
        tasks[text].cancel()
    left = [text for text in tasks if text not in cancelled]
    for _ in left:
        await provider.release()
    await asyncio.wait(tasks.values())
    assert contents(kit.messages)[::2] == left


async def test_a_turn_waiting_on_a_closed_loop_holds_up_nobody():
    provider = Held()
    kit = Kit(provider)
    first = asyncio.create_task(kit.turn("a"))
    await settle()

    def abandon():
        async def queue():
            turn = kit.turn("lost")
            turn.send(None)
            return turn

        return asyncio.run(queue())

    lost = await asyncio.to_thread(abandon)
    last = asyncio.create_task(kit.turn("b"))
    await provider.release()
    await provider.release()
    await asyncio.gather(first, last)
    lost.close()
    assert contents(kit.messages)[::2] == ["a", "b"]


@pytest.mark.parametrize("sync", [False, True])
async def test_a_turn_inside_a_turn_of_the_same_kit_raises(sync):
    kit, seen = Kit(MockProvider([asks(("nest", {})), "child's", "done"])), []

    async def nest() -> None:
        try:
            await (asyncio.to_thread(run_sync, kit.turn("x")) if sync else kit.turn("x"))
        except RuntimeError as error:
            seen.append(str(error))
        seen.append((await kit.child().turn("y")).value)

    assert (await kit.turn("a", [nest])).value == "done"
    assert ("inside a turn of the same Kit" in seen[0], seen[1]) == (True, "child's")


async def test_a_task_that_outlives_its_turn_may_take_another():
    kit, later, go = Kit(MockProvider([asks(("remind", {})), "ok", "ok"])), [], asyncio.Event()

    async def follow_up():
        await go.wait()
        await kit.turn("b")

    async def remind() -> None:
        later.append(asyncio.create_task(follow_up()))

    await kit.turn("a", [remind])
    go.set()
    await later[0]
    assert contents(kit.messages)[-2:] == ["b", "ok"]


async def test_run_sync_on_the_loop_of_a_running_turn_raises():
    provider = Held()
    kit = Kit(provider)
    first = asyncio.create_task(kit.turn("a"))
    await settle()
    with pytest.raises(RuntimeError, match="run_sync has stopped the loop"):
        run_sync(kit.turn("b"))
    await provider.release()
    await first


async def test_a_turn_streams_and_one_left_early_adds_nothing():
    kit = Kit(MockProvider(["x y", "word " * 50]))
    async with stream(kit.turn("a")) as run:
        assert [text async for text in run.text()] == ["x ", "y"]
    async with stream(kit.turn("b")) as run:
        await anext(run)
    assert contents(kit.messages) == ["a", "x y"]


async def test_the_reader_of_a_streamed_turn_may_take_the_next():
    kit = Kit(MockProvider(["word " * 50, "ok"]))
    async with stream(kit.turn("a")) as run:
        await anext(run)
        await kit.turn("b")
    assert contents(kit.messages)[::2] == ["a", "b"]


@pytest.mark.parametrize("opening", [[], [system_message("Stored.")]])
async def test_system_is_sent_once_a_turn_and_never_stored(opening):
    provider = MockProvider(["ok"])
    kit = Kit(provider, messages=opening)
    for text in "abc":
        await kit.turn(text, system="Be brief.")
    assert str(provider.last_call.messages).count("Be brief.") == 1
    assert kit.messages[:-6] == opening
    assert "Be brief." not in str(kit.messages)


async def test_a_child_has_its_own_conversation_and_cap():
    given = [user_message("a"), assistant_message("b")]
    kit = Kit(MockProvider(["ok"]), messages=given)
    child = kit.child(Budget(llm_calls=1))
    await child.turn("c")
    with pytest.raises(BudgetExhaustedError):
        await child.turn("d")
    await kit.turn("e")
    assert (contents(child.messages), len(given)) == (["c", "ok"], 2)
    assert (contents(kit.messages), kit.usage.llm_calls) == (["a", "b", "e", "ok"], 2)


async def test_a_denial_is_an_observation_in_the_conversation():
    kit = Kit(MockProvider([asks(("look", {})), "Sorry."]))
    await kit.turn("a", [look], approval_gate=ApprovalGate(lambda request: False))
    assert kit.messages[2]["content"] == "Denied: look was not approved."


def said(kit):
    return [{k: v for k, v in e.items() if k != "executionkit_history"} for e in kit.messages]


class Summarizer:
    def __init__(self):
        self.given = []

    async def __call__(self, messages):
        self.given.append(messages)
        return f"S{len(self.given)}"

    @property
    def originals(self):
        messages = [message for call in self.given for message in call]
        return [each for each in messages if not str(each["content"]).startswith("Summary")]


@pytest.mark.parametrize("rounds", [0, 1, 4])
async def test_each_old_message_is_summarized_once(rounds):
    provider, summarizer = MockProvider([*[asks(("look", {}))] * rounds, echo]), Summarizer()
    kit = Kit(provider)
    for n in range(8):
        await kit.turn(str(n), [look], max_history_messages=6, summarizer=summarizer)
    task = ["7"] if rounds == 4 else []
    _, *window = provider.last_call.messages
    assert sorted(map(str, summarizer.originals + window)) == sorted(map(str, said(kit)[:-1]))
    assert contents(window)[: len(task)] == task
    for number, call in enumerate([*summarizer.given[1:], provider.last_call.messages], 1):
        assert call[0]["content"].endswith(f"\nS{number}")


async def test_a_summary_outlives_a_failed_turn_but_not_an_edit():
    history = [user_message("a"), assistant_message("b"), user_message("c"), assistant_message("d")]
    provider = MockProvider([asks(("look", {})), asks(("look", {})), PermanentError("no"), "ok"])
    kit, summarizer = Kit(provider, messages=history), Summarizer()
    options = {"max_history_messages": 2, "summarizer": summarizer}
    with pytest.raises(PermanentError):
        await kit.turn("e", [look], **options)
    provider.responses = [reply()]
    await kit.turn("e", **options)
    assert sum(user_message("a") in given for given in summarizer.given) == 1
    assert provider.last_call.messages[0]["content"].endswith(f"\nS{len(summarizer.given)}")
    kit.messages[0] = user_message("edited")
    await kit.turn("f", **options)
    assert summarizer.given[-1] == said(kit)[:-2]


async def test_a_summary_is_paid_for_but_not_streamed_as_the_reply():
    history = [user_message("a"), assistant_message("b")]
    kit = Kit(MockProvider(["the summary", "the reply"]), messages=history)

    async def summarize(messages):
        return (await kit.complete(str(messages))).value

    async with stream(kit.turn("c", max_history_messages=2, summarizer=summarize)) as run:
        assert "".join([text async for text in run.text()]) == "the reply"
    assert run.result.cost.llm_calls == kit.usage.llm_calls == 2


async def test_a_conversation_replays_from_a_journal(tmp_path):
    provider = MockProvider(["one", "two"])
    for _ in range(2):
        with Journal(tmp_path / "j") as journal:
            kit = Kit(provider, journal=journal)
            await asyncio.gather(kit.turn("a"), kit.turn("a"))
        assert (contents(kit.messages), provider.call_count) == (["a", "one", "a", "two"], 2)


async def test_turn_takes_every_option_of_react_loop():
    parameters = list(inspect.signature(react_loop).parameters.values())[4:]
    options = {each.name: each.default for each in parameters}
    assert (await Kit(MockProvider(["ok"])).turn("a", **options)).value == "ok"


async def test_bad_arguments_are_refused_before_any_call():
    kit = Kit(MockProvider())
    with pytest.raises(ValueError, match="text is empty"):
        await kit.turn(" ")
    with pytest.raises(TypeError, match="messages= is not one"):
        await kit.turn("a", messages=[])
    with pytest.raises(TypeError, match="must be a list"):
        Kit(MockProvider(), messages="hello")
    assert kit.provider.call_count == 0
