"""A tool loop or a conversation that outgrows its model's window."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import executionkit as ek
from executionkit import ContextLengthError, Kit, ModelProfile, assistant_message, react_loop
from executionkit.agents import Agent, Message, Pipeline
from scripts.benchmarks import long_conversations as long
from scripts.vendors import AnthropicVendor, OpenAIVendor
from tests.files import pdf, picture
from tests.journal import long_job
from tests.support import asks, posix, reply

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
KEY = "executionkit_history"


def tokens(messages):
    return sum(len(str(each.get("content") or "")) + 16 for each in messages) // 4


class Model:
    """It reads parts until it has had `rounds` of them, `width` at a time."""

    supports_tools, model, default_max_tokens = True, "small", 1000

    def __init__(self, window=8000, rounds=0, width=1, is_known=False, density=1):
        self.window, self.rounds, self.width, self.density = window, rounds, width, density
        self.profile = ModelProfile(context_window=window if is_known else None)
        self.sent, self.overflows = [], 0

    async def complete(self, messages, tools=None, **options):
        if (count := int(tokens(messages) * self.density)) > self.window:
            self.overflows += 1
            raise ContextLengthError("Too long.", status=400)
        self.sent.append(messages)
        last = messages[-1]
        part = int(last["tool_call_id"].split("-")[0]) + 1 if last["role"] == "tool" else 1
        if not tools or part > self.rounds:
            return reply("Done.", count)
        calls = [ek.ToolCall(f"{part}-{n}", "read", {"part": part}) for n in range(self.width)]
        return reply("", count, tool_calls=calls)


def read(part: int) -> str:
    """Read a part."""
    return f"Part {part}".ljust(2000, ".") + f"end of {part}"


class Summarizer:
    def __init__(self, window=10**9):
        self.given, self.window = [], window

    async def __call__(self, messages):
        if tokens(messages) > self.window:
            raise ContextLengthError("Too long.", status=400)
        self.given.append(messages)
        return f"S{len(self.given)}"

    @property
    def originals(self):
        return [m for each in self.given for m in each if not str(m["content"]).startswith("Summ")]


def said(messages):
    return [{name: value for name, value in each.items() if name != KEY} for each in messages]


def restored(kit, provider=None):
    stored = json.loads(json.dumps(kit.messages, sort_keys=True))
    return Kit(provider or kit.provider, messages=stored)


def chat(turns, chars=1000):
    pairs = [(ek.user_message(f"{n} ".ljust(chars, "x")), assistant_message("Ok.")) for n in turns]
    return [each for pair in pairs for each in pair]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [OpenAIVendor, AnthropicVendor])
@pytest.mark.parametrize("summarizes", [False, True])
async def test_a_hundred_rounds_finish_mostly_from_the_cache(kind, summarizes):
    with kind(long.model()) as vendor:
        provider = long.provider_for(vendor)
        options = {"summarizer": long.summarizer_on(provider)} if summarizes else {}
        result = await react_loop(provider, "Read.", [long.read_log], max_rounds=101, **options)
    assert (result.value, result.metadata["tool_calls_made"]) == ("Done.", 100)
    assert long.cached_share(vendor) >= 0.8
    assert summarizes <= result.metadata["summarized"] <= 10
    assert result.cost.usd == vendor.usd
    assert KEY not in str([each.body for each in vendor.billed])


@pytest.mark.parametrize("is_known", [False, True])
@pytest.mark.parametrize(("width", "density"), [(1, 1), (5, 1), (1, 3)])
async def test_a_loop_makes_room_says_so_and_keeps_its_transcript(is_known, width, density):
    model, events = Model(8000, 80, width, is_known, density), []
    options = {"system": "Be brief.", "max_rounds": 81, "trace": events.append}
    result = await react_loop(model, "Read all.", [read], **options)
    whole = result.metadata["messages"]
    assert [each["content"] for each in whole if each["role"] == "tool"] == [
        read(part) for part in range(1, 81) for _ in range(width)
    ]
    assert model.overflows == 0 if is_known else 1 <= model.overflows <= 3
    for number, sent in enumerate(model.sent[1:], 1):
        assert sent[0] == ek.system_message("Be brief.")
        assert ek.user_message("Read all.") in sent
        assert [each["content"] for each in sent[-width:]] == [read(number)] * width
    removed = result.metadata["messages_trimmed"]
    assert f"{removed} earlier messages were removed" in sent[1]["content"]
    assert f"read ({removed // (width + 1) * width})" in sent[1]["content"]
    trims = [each.payload for each in events if each.kind == "history_trimmed"]
    assert trims[-1]["messages_trimmed"] == removed > 0
    assert all(each["tokens_after"] < each["tokens_before"] for each in trims)


async def test_old_results_are_shortened_before_any_message_is_dropped():
    model = Model(rounds=14, is_known=True)
    result = await react_loop(model, "Read all.", [read], max_rounds=15)
    assert (result.metadata["messages_trimmed"], len(model.sent[-1])) == (0, 29)
    short = [each["content"] for each in model.sent[-1] if "middle was removed" in str(each)]
    assert len(short) == result.metadata["messages_shortened"] > 0
    assert short[0].startswith("Part 1.")
    assert short[0].endswith("end of 1")


async def test_a_listed_models_window_is_known_even_with_a_price_of_its_own():
    sizes = []

    def answer(request):
        sizes.append(len(request.content) // 4)
        choice = {"message": {"content": "Ok."}, "finish_reason": "stop"}
        return httpx.Response(200, json={"choices": [choice]})

    client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
    provider = ek.get_provider("openai:gpt-4o", api_key="k", http_client=client, price=long.PRICE)
    await Kit(provider, messages=chat(range(50), 12_000)).turn("Hello.")
    assert 20_000 < sizes[0] < 96_000


@pytest.mark.parametrize("density", [1, 3])
async def test_max_history_tokens_holds_on_a_loop_a_restored_turn_and_an_agent(density):
    model = Model(10**6, rounds=30, density=density)
    await react_loop(model, "Read.", [read], max_rounds=31, max_history_tokens=6000)
    assert 3000 < max(map(tokens, model.sent)) * density <= 6000
    kit = Kit(model := Model(10**6, density=density))
    for number in range(40):
        await (kit := restored(kit)).turn(f"{number}".ljust(1000, "x"), max_history_tokens=6000)
    assert sum(tokens(each) * density > 6000 for each in model.sent) <= (density > 1)
    history = [Message.user("x" * 9000), Message.assistant("Ok."), Message.user("Hello.")]
    await Agent("a", model, max_history_tokens=1000).run(history)
    assert tokens(model.sent[-1]) < 1000


async def test_images_count_and_go_with_their_old_results():
    def look() -> list:
        """Look."""
        return ["The screen.", ek.Image(picture())]

    model = ek.MockProvider([*[asks(("look", {}))] * 9, "Done."])
    await react_loop(model, "Look.", [look], max_rounds=10, max_history_tokens=8000)
    sent = model.last_call.messages
    assert "images and files were removed" in str(sent)
    assert 1 <= str(sent).count("base64") <= 5


async def test_max_history_messages_drops_in_steps_that_every_turn_finds_again():
    kit = Kit(model := Model(10**6))
    for number in range(60):
        await (kit := restored(kit)).turn(str(number), max_history_messages=40)
    pairs = zip(model.sent, model.sent[1:], strict=False)
    assert sum(later[: len(sent)] != sent for sent, later in pairs) == 4
    assert 20 <= min(map(len, model.sent[20:])) <= max(map(len, model.sent)) <= 40
    assert KEY not in str(kit.messages)


@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(1, 3000)), min_size=1, max_size=8),
    st.sampled_from([None, 3, 12]),
    st.sampled_from([None, 300, 2500]),
    st.integers(1, 3),
)
def test_each_message_is_sent_or_was_summarized_exactly_once(turns, messages, limit, width):
    summarizer, kit = Summarizer(), Kit(model := Model(4000, width=width))
    options = {"max_history_messages": messages, "max_history_tokens": limit, "system": "s"}
    for number, (model.rounds, chars) in enumerate(turns):
        task = f"{number} ".ljust(chars, "x")
        asyncio.run((kit := restored(kit)).turn(task, [read], summarizer=summarizer, **options))
        assert ek.user_message(task) in model.sent[-1]
    for sent in model.sent:
        asked = [call["id"] for each in sent for call in each.get("tool_calls", ())]
        assert asked == [each["tool_call_id"] for each in sent if each["role"] == "tool"]
        assert [each["role"] for each in sent[:2]] == ["system", "user"]

    def names(messages):
        return sorted(
            each.get("tool_call_id") or (each["content"] or str(each["tool_calls"][0]["id"]))[:2]
            for each in messages
            if not str(each["content"]).startswith("x")  # The rest of one that came in parts.
        )

    window = model.sent[-1][1 + bool(summarizer.given) :]
    assert names(summarizer.originals + window) == names(kit.messages[:-1])


@pytest.mark.parametrize("is_known", [False, True])
async def test_a_restored_conversation_keeps_its_summary_and_what_it_learned(is_known):
    summarizer, kit = Summarizer(), Kit(model := Model(is_known=is_known))
    for number in range(100):
        await (kit := restored(kit)).turn(f"{number} ".ljust(1000, "x"), summarizer=summarizer)
    assert 1 <= len(summarizer.given) <= 7
    assert model.overflows == (not is_known)
    assert said(kit.messages)[::2] == chat(range(100))[::2]
    assert KEY not in str(summarizer.given) + str(model.sent)
    await ek.complete(larger := Model(10**6), kit.messages)
    await restored(kit, larger).turn("All of it?", max_history_tokens=10**5)
    assert larger.sent[0] == said(kit.messages) == larger.sent[1][:-1]


@pytest.mark.parametrize("options", [{}, {"max_history_messages": 6}])
async def test_a_past_that_is_many_windows_long_is_summarized_in_pieces(options):
    past = [*chat(range(200)), *chat([200], chars=50_000), *chat(range(201, 230))]
    summarizer, kit = Summarizer(window=3000), Kit(Model(), messages=past)
    await kit.turn("Hello.", summarizer=summarizer, **options)
    assert summarizer.originals[:400] == past[:400]
    parts = [each["content"] for each in summarizer.originals[400:] if each["role"] == "user"]
    assert "".join(parts).startswith(past[400]["content"])
    assert all(
        each[0]["content"].endswith(f"S{n}") for n, each in enumerate(summarizer.given[1:], 1)
    )


async def test_a_summarizer_that_fails_halfway_goes_on_from_there():
    kit, summarizer = Kit(Model(is_known=True), messages=chat(range(100))), Summarizer()

    async def failing(messages):
        if len(summarizer.given) == 2:
            raise ek.PermanentError("No.")
        return await summarizer(messages)

    with pytest.raises(ek.PermanentError):
        await kit.turn("Hello.", summarizer=failing)
    assert said(kit.messages) == chat(range(100))
    await restored(kit).turn("Hello.", summarizer=summarizer)
    assert summarizer.originals == chat(range(100))[: len(summarizer.originals)]


async def test_a_summarizer_for_which_nothing_fits_raises():
    kit = Kit(Model(), messages=chat(range(50)))
    with pytest.raises(ContextLengthError, match="summarizer's prompt is too long"):
        await kit.turn("Hello.", summarizer=Summarizer(window=1))


async def test_a_conversation_of_format_1_goes_on_with_its_summary():
    stored = json.loads((DATA / "conversation-1.json").read_text(encoding="utf-8"))
    kit, summarizer = Kit(model := Model(), messages=stored), Summarizer()
    await kit.turn("Hello.", summarizer=summarizer, max_history_messages=20)
    assert (model.sent[0][0]["content"][-2:], summarizer.given) == ("S1", [])


@pytest.mark.parametrize(
    "damage",
    [{"version": 2}, {"skipped": -1}, {"skipped": 99}, {"density": 0}, {"summary": 7}, None, "x"],
)
async def test_a_stored_summary_that_cannot_be_read_is_made_again(damage):
    stored = json.loads((DATA / "conversation-1.json").read_text(encoding="utf-8"))
    for each in (each for each in stored if KEY in each):
        each[KEY] = each[KEY] | damage if isinstance(damage, dict) else damage
    summarizer = Summarizer()
    await Kit(Model(), messages=stored).turn("Hi.", summarizer=summarizer, max_history_messages=20)
    assert summarizer.given[0][0] == stored[0]


@pytest.mark.parametrize(
    ("options", "part"),
    [
        ({"system": "x" * 40_000}, "the system prompt"),
        ({"prompt": "x" * 40_000}, "the task"),
        ({}, "the latest tool results"),
    ],
)
async def test_the_error_names_the_part_that_cannot_fit(options, part):
    options = {"prompt": "Read.", "messages": chat(range(3)), "tools": [read], **options}
    with pytest.raises(ContextLengthError, match=f"largest part is {part}, with about 10,") as e:
        await react_loop(Model(rounds=1, width=20), **options)
    assert list(e.value.partial)[bool(options.get("system")) :][:6] == chat(range(3))


async def test_a_message_that_cannot_fit_costs_later_turns_nothing():
    kit = Kit(model := Model(is_known=True), messages=chat(range(40)))
    await kit.turn("One.")
    with pytest.raises(ContextLengthError):
        await kit.turn("x" * 40_000)
    await kit.turn("Two.")
    assert model.sent[1][: len(model.sent[0])] == model.sent[0]


async def test_a_reply_that_the_window_cut_is_asked_for_again_with_room():
    full = reply("The answer", 8000, 12, finish_reason="length")
    model = ek.MockProvider([full, "Done."])
    result = await react_loop(model, "Hello.", messages=chat(range(30)))
    assert (result.value, result.cost.llm_calls) == ("Done.", 2)
    assert len(model.last_call.messages) < 30
    with pytest.raises(ek.PatternError, match="cut at its limit"):
        await react_loop(model := ek.MockProvider([full]), "Hello.", messages=chat(range(30)))
    assert model.call_count == 2


async def test_a_paused_loop_keeps_its_trimming():
    model, summarizer = Model(rounds=40), Summarizer()
    gate = ek.ApprovalGate(lambda r: ek.DEFER if r.metadata["arguments"]["part"] == 30 else True)
    options = {"tools": [read], "max_rounds": 41, "summarizer": summarizer, "approval_gate": gate}
    with pytest.raises(ek.ApprovalPendingError) as caught:
        await react_loop(model, "Read.", **options)
    state, overflows = json.loads(json.dumps(caught.value.state)), model.overflows
    await react_loop(model, resume=state, decisions={"30-0": True}, **options)
    results = [each["tool_call_id"] for each in summarizer.originals if each["role"] == "tool"]
    assert results == [f"{part}-0" for part in range(1, len(results) + 1)]
    assert model.overflows == overflows == 1


KILLED = """
import os, sys, uuid
import executionkit as ek
from scripts.benchmarks import long_conversations as long
url, folder, dies_at = sys.argv[1:]
def read_log(part: int) -> str:
    '''Read one part of the log.'''
    with open(f"{folder}/ran", "a") as file:
        print(part, file=file)
    return long.read_log(part)
async def summarize(messages):  # It does not go through the engine, and is never the same twice.
    with open(f"{folder}/summaries", "a") as file:
        print(messages[-1]["tool_call_id"], file=file)
    return str(uuid.uuid4())
def die(number, state):
    if number == int(dies_at):
        os.kill(os.getpid(), 9)
provider = ek.Provider(url, "gpt-4.1", api_key="key", price=long.PRICE)
with ek.Journal(f"{folder}/journal") as journal, ek.scope(journal=journal):
    options = {"max_rounds": 101, "summarizer": summarize, "on_checkpoint": die}
    print(ek.react_loop_sync(provider, "Read.", [read_log], **options).value)
"""


@posix
@pytest.mark.slow
def test_a_kill_and_a_resume_pay_for_nothing_twice_and_run_no_tool_twice(tmp_path):
    with OpenAIVendor(long.model()) as vendor:
        for dies_at in 41, 42, 75, -1:
            command = [sys.executable, "-c", KILLED, vendor.url, tmp_path, str(dies_at)]
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
            assert done.returncode == (0 if dies_at < 0 else -9), done.stderr
    assert (done.stdout, len(vendor.billed), len(vendor.requests)) == ("Done.\n", 101, 102)
    assert (tmp_path / "ran").read_text().split() == [str(part) for part in range(1, 101)]
    summaries = (tmp_path / "summaries").read_text().split()
    assert len(summaries) == len(set(summaries)) > 1


@pytest.mark.parametrize("version", [2, 3])
async def test_a_kept_journal_replays_its_long_loops_and_goes_on(version, tmp_path):
    """Release 0.2.0 overflowed in the last loop. That request is sent again, and four more."""
    shutil.copy(DATA / f"format-{version}-history.journal", path := tmp_path / "journal")
    for is_first in True, False:
        provider, ran = ek.MockProvider([long_job.model]), []
        with ek.Journal(path) as journal, ek.scope(journal=journal):
            assert await long_job.run(provider, ran) == ["Done."] * 27
        is_unfinished = is_first and version == 2
        assert (ran, provider.call_count) == (([12, 13, 14], 5) if is_unfinished else ([], 0))


async def test_a_resume_keeps_to_the_recorded_requests_after_the_limits_change(tmp_path):
    ran, costs = [], []

    @ek.tool(name="read")
    def once(part: int) -> str:
        ran.append(part)
        return read(part)

    changes = [
        (Model(rounds=60), {"max_rounds": 30}),
        (Model(rounds=60, is_known=True), {"max_rounds": 40}),
        (Model(10**6, rounds=60), {"max_rounds": 50, "max_history_tokens": 3000}),
        (Model(10**6, rounds=60), {"max_rounds": 55}),
        (Model(rounds=60), {"max_rounds": 55}),
    ]

    async def summarize(messages):
        return (await ek.complete(ek.MockProvider(["Gist."]), str(messages))).value

    for model, options in changes:
        with ek.Journal(tmp_path / "j") as journal, ek.scope(journal=journal):
            with pytest.raises(ek.MaxIterationsError) as caught:
                await react_loop(model, "Read.", [once], summarizer=summarize, **options)
        costs.append((caught.value.cost.llm_calls, caught.value.cost.input_tokens))
    assert [len(model.sent) for model, _ in changes] == [30, 10, 10, 5, 0]
    assert (ran, costs[-1]) == (list(range(1, 56)), costs[-2])


async def test_an_overflow_that_ended_a_run_is_not_replayed(tmp_path):
    with ek.Journal(tmp_path / "j") as journal:
        with ek.scope(journal=journal), pytest.raises(ContextLengthError):
            await react_loop(Model(window=1), "Hello.", messages=chat(range(10)))
        with ek.scope(journal=journal):
            await react_loop(model := Model(), "Hello.", messages=chat(range(10)))
    assert len(model.sent[0]) == 21


async def test_new_turns_in_a_journal_of_format_2_are_trimmed_in_steps(tmp_path):
    shutil.copy(DATA / "format-2-history.journal", tmp_path / "j")
    summarizer, model = Summarizer(), Model(10**6)
    with ek.Journal(tmp_path / "j") as journal:
        kit = Kit(model, journal=journal)
        for number in range(60):
            await kit.turn(str(number), max_history_messages=40, summarizer=summarizer)
    assert len(summarizer.given) <= 6


@pytest.mark.parametrize("options", [{}, {"max_history_tokens": 7000}])
async def test_a_task_that_nearly_fills_the_window_leaves_room_for_small_rounds(options):
    def small(part: int) -> str:
        return "Found."

    model, tools = Model(rounds=3, is_known=True), [ek.tool(name="read")(small)]
    await react_loop(model, "x" * 26_000, tools, **options)
    assert len(model.sent[-1]) == 7


async def test_a_question_after_a_large_paste_is_sent_with_the_reply_and_the_earlier_chat():
    kit = Kit(model := Model(10**6), messages=chat(range(30), chars=100))
    for text in "Start " + "x" * 100_000 + " end", "Expand point 2.":
        await kit.turn(text, max_history_tokens=20_000)
    *earlier, paste, answer, _ = model.sent[-1]
    assert (earlier, answer["content"]) == (chat(range(30), chars=100), "Done.")
    assert re.fullmatch(r"Start x+\n\[The middle was removed.*\]\nx+ end", paste["content"])


async def test_text_with_few_tokens_for_its_size_is_not_dropped_while_it_fits():
    kit = Kit(model := Model(is_known=True, density=0.4))
    for text in "x" * 40_000, "And page 2?", "And page 3?":
        await (kit := restored(kit)).turn(text)
    assert model.sent[-1] == said(kit.messages)[:-1]


async def test_a_short_document_is_not_dropped_for_what_its_pages_could_cost():
    model = ek.MockProvider(["Ok."])
    model.profile = ModelProfile(context_window=128_000, page_tokens=37_000)
    kit = Kit(model)
    for text in ["Read this.", ek.Document(pdf(pages=6))], "And page 2?":
        await kit.turn(text)
    assert "file_data" in str(model.last_call.messages)


async def test_a_summary_outlives_turns_that_cannot_fit_and_a_change_of_model():
    summarizer, kit = Summarizer(), Kit(Model(), messages=chat(range(40)))
    for _ in range(3):
        with pytest.raises(ContextLengthError):
            await kit.turn("x" * 40_000, summarizer=summarizer)
    for name in "abab":
        (model := Model()).model = name
        await (kit := restored(kit, model)).turn("Hello.", summarizer=summarizer)
    assert summarizer.originals == chat(range(40))


async def test_what_one_turn_overflowed_does_not_limit_a_turn_with_other_limits():
    kit = Kit(model := Model(window=1000), messages=chat(range(20)))
    await kit.turn("One.", max_tokens=7000)
    model.window = 8000
    await kit.turn("Two.")
    assert len(model.sent[-1]) == 43


async def test_a_reply_cut_at_the_servers_own_limit_is_not_asked_for_again():
    model = ek.MockProvider([reply("The answer", 20_000, 4096, finish_reason="length")])
    with pytest.raises(ek.PatternError, match="cut at its limit"):
        await react_loop(model, "Hello.", messages=chat(range(30)), max_tokens=16_000)
    assert model.call_count == 1


async def test_text_that_is_edited_out_leaves_the_stored_summaries():
    async def summarize(messages):
        return " ".join(each["content"][-8:] for each in messages)[:200] + " PIN 1234" * has_pin

    kit, has_pin = Kit(Model(), messages=[ek.user_message("PIN 1234"), *chat([0])[1:]]), True
    for number in range(12):
        await kit.turn(str(number), max_history_messages=4, summarizer=summarize)
    assert str(kit.messages).count(KEY) == 2
    kit.messages[0], has_pin = ek.user_message("Removed."), False
    await kit.turn("Hello.")
    assert "1234" not in str(kit.messages)


async def test_an_empty_summary_does_not_replace_the_last_one():
    texts = ["Gist.", *[" "] * 99]

    async def summarize(messages):
        return texts.pop(0)

    model = Model(rounds=60, is_known=True)
    await react_loop(model, "Read.", [read], max_rounds=61, summarizer=summarize)
    assert re.search(r"Gist\.\n\n\[\d+ earlier messages were", model.sent[-1][0]["content"])


async def test_a_transcript_with_results_too_large_goes_on_with_a_lower_limit():
    with pytest.raises(ContextLengthError, match=r"Pass \.partial as messages=") as caught:
        await react_loop(model := Model(rounds=1, width=20), "Read.", [read])
    options = {"messages": caught.value.partial, "max_observation_chars": 500}
    result = await react_loop(model, tools=[read], **options)
    assert (result.value, result.metadata["messages"][:-1]) == ("Done.", caught.value.partial)


async def test_a_budget_that_refuses_a_long_prompt_names_the_remedy():
    kit = Kit(Model(10**6), messages=chat(range(100)), max_cost=ek.Budget(input_tokens=50_000))
    with pytest.raises(ek.BudgetExhaustedError, match="max_history_tokens"):
        await kit.turn("Hello.")
    assert (await kit.turn("Hello.", max_history_tokens=10_000)).value == "Done."


async def test_an_agent_keeps_the_users_task_among_other_agents_replies():
    replies = [Message.assistant("x" * 1000, "ab"[n % 2]) for n in range(1, 60)]
    await Agent("a", model := Model(), max_history_tokens=3000).run(
        [Message.user("Plan the trip."), *replies]
    )
    assert "Plan the trip." in str(model.sent[0])
    assert tokens(model.sent[0]) < 3000


async def test_a_cut_result_keeps_its_lines_whole():
    lines = [f"{number:05} INFO" for number in range(5000)]
    model = ek.MockProvider([asks(("log", {})), "Done."])
    await react_loop(model, "Read.", [ek.Tool("log", "", {}, lambda: "\n".join(lines))])
    seen = model.last_call.messages[-1]["content"].split("\n")
    assert set(seen) - set(lines) == {"[truncated from 54,999 characters]"}
    assert (seen[0], seen[-1]) == (lines[0], lines[-1])


async def test_system_messages_alone_are_all_sent():
    system = [ek.system_message("One."), ek.system_message("Two.")]
    model = Model(rounds=20, is_known=True)
    await react_loop(model, tools=[read], messages=system, max_rounds=21)
    assert all(each[:2] == system for each in model.sent)


@pytest.mark.slow
async def test_a_loop_on_vendor_batches_makes_room_too():
    with OpenAIVendor(long.model(window=12_000, rounds=8)) as vendor:
        provider = ek.BatchedProvider(
            long.provider_for(vendor), price=long.PRICE, poll_seconds=0.01
        )
        result = await react_loop(provider, "Read.", [long.read_log], max_rounds=9)
    assert (result.value, len(vendor.billed)) == ("Done.", 9)


async def test_children_with_no_name_never_get_each_others_summary(tmp_path):
    for users in ["ada", "bob"], ["bob", "ada"]:
        with ek.Journal(tmp_path / "j") as journal:
            kit = Kit(ek.MockProvider([lambda sent: sent[0]["content"]]), journal=journal)
            for user in users:

                async def summarize(messages, user=user):
                    return user

                turn = kit.child(messages=chat(range(5))).turn
                answer = await turn("Hello.", max_history_messages=4, summarizer=summarize)
                assert answer.value.endswith(user)


async def test_a_large_turn_that_fails_leaves_the_next_turn_its_context():
    kit = Kit(model := Model(is_known=True), messages=chat(range(40)))
    await kit.turn("One.")
    with pytest.raises(ek.GuardrailError):
        await kit.turn("x" * 24_000, after=lambda answer: False)
    await kit.turn("Two.")
    assert model.sent[2][: len(model.sent[0])] == model.sent[0]


async def test_an_overflow_that_no_room_helped_does_not_limit_later_turns():
    kit, summarizer = Kit(model := Model(window=1), messages=chat(range(20))), Summarizer()
    with pytest.raises(ContextLengthError):
        await kit.turn("One.", summarizer=summarizer)
    model.window = 8000
    await kit.turn("Two.", summarizer=summarizer)
    assert len(model.sent[0]) == 41


async def test_a_resume_on_a_larger_window_uses_it(tmp_path):
    for model in Model(rounds=30), Model(100_000, rounds=60, is_known=True):
        with ek.Journal(tmp_path / "j") as journal, ek.scope(journal=journal):
            with pytest.raises(ek.MaxIterationsError):
                await react_loop(model, "Read.", [read], max_rounds=model.rounds)
    assert (len(model.sent), tokens(model.sent[-1]) > 15_000) == (30, True)


async def test_a_hand_off_after_a_long_loop_passes_on_what_fits():
    class Giver(Model):
        async def complete(self, messages, **options):
            answer = await super().complete(messages, **options)
            return answer if answer.tool_calls else asks(("transfer_to_b", {}))

    taker = Agent("b", model := Model(is_known=True))
    giver = Agent(
        "a", Giver(rounds=80, is_known=True), tools=[read], handoffs=[taker], max_rounds=81
    )
    assert (await giver.run([Message.user("Go.")])).name == "b"
    assert re.match(r"Go\..*earlier messages were.*end of 80", model.sent[0][0]["content"], re.S)


@pytest.mark.parametrize("chars", [13_000, 14_000, 14_300, 16_000])
async def test_a_system_prompt_near_the_limit_still_leaves_room_for_several_turns(chars):
    kit, summarizer = Kit(Model(10**6)), Summarizer()
    for number in range(100):
        options = {"system": "x" * chars, "max_history_tokens": 4000, "summarizer": summarizer}
        await kit.turn(f"Question {number}.", **options)
    assert 1 <= len(summarizer.given) <= 10


async def test_a_summary_is_not_made_again_after_an_empty_one_or_a_turn_on_a_larger_model():
    summarizer, kit = Summarizer(), Kit(Model(), messages=chat(range(100)))

    async def summarize(messages):
        return "" if await summarizer(messages) == "S2" else "Gist."

    for window in 8000, 50_000, 8000, 50_000, 8000:
        model = Model(window, is_known=True, density=1 + (window > 8000) / 2)
        await (kit := restored(kit, model)).turn("Hello.", summarizer=summarize)
    assert summarizer.originals == chat(range(100))[: len(summarizer.originals)]


async def test_a_direct_call_does_not_send_the_stored_summary():
    stored = json.loads((DATA / "conversation-1.json").read_text(encoding="utf-8"))
    with OpenAIVendor() as vendor:
        await long.provider_for(vendor).complete(stored)
    assert vendor.billed[0].body["messages"] == said(stored) != stored


async def test_a_known_window_holds_under_a_higher_max_history_tokens():
    model = Model(rounds=30, is_known=True)
    await react_loop(model, "Read.", [read], max_rounds=31, max_history_tokens=20_000)
    assert model.overflows == 0


async def test_a_team_resumes_past_a_finished_loop_that_made_room():
    reader = Agent("reader", Model(rounds=60, is_known=True), tools=[read], max_rounds=61)
    gate = ek.ApprovalGate(lambda request: ek.DEFER)
    team = Pipeline([reader, Agent("gated", Model(rounds=1), tools=[read], approval_gate=gate)])
    with pytest.raises(ek.ApprovalPendingError) as caught:
        await team.run("Read.")
    result = await team.run(resume=caught.value.state, decisions={"1-0": True})
    assert (result.output, len(reader.llm.sent)) == ("Done.", 61)
