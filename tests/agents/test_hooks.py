import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executionkit import MockProvider, TraceEvent, complete
from executionkit.agents import ContextLedger, MessageCompressor, TraceEventBus
from tests.agents.cast import kinds, listening

PROSE = (
    "The deploy failed on Tuesday. It was raining outside at the time, as it so often is here. "
    "Dr. Lee says the deploy must not be retried. Somebody brought in some rather nice biscuits. "
    "Everyone agreed that they were tasty and went back for more of them."
)


def test_a_bus_needs_no_await_for_sync_subscribers():
    bus, events = listening()
    bus.subscribe(events.append)
    bus.emit(TraceEvent("one"))
    bus.unsubscribe(events.append)
    bus.emit(TraceEvent("two"))
    assert kinds(events) == ["one"]


async def test_subscribers_hear_in_order_whichever_fail(caplog):
    bus, order = TraceEventBus(), []
    bus.subscribe(lambda event: 1 / 0)

    @bus.subscribe
    async def first(event):
        order.append("async")
        raise OSError

    bus.subscribe(lambda event: order.append("sync"))
    await bus.emit(TraceEvent("one"))
    assert order == ["async", "sync"]
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError, OSError]


@pytest.mark.parametrize("wanted", [False, True])
async def test_a_bus_is_a_trace_callback_that_gets_content_only_on_request(wanted):
    bus, events = listening()
    bus.include_content = wanted
    await complete(MockProvider(["ok"]), "secret", trace=bus)
    assert len(events) == 4
    assert ("secret" in repr(events)) is wanted


def sources(messages):
    return "".join(message.name for message in messages)


def test_a_ledger_keeps_the_newest_that_fit():
    ledger = ContextLedger(max_tokens=30)
    for source in "abcd":
        ledger.add("x" * 24, source)  # 10 tokens, with its heading.
    assert sources(ledger.to_messages()) == "bcd"
    assert sources(ledger.to_messages(29)) == "cd"
    assert ledger.to_messages(0) == []
    assert {message.role for message in ledger.to_messages()} == {"user"}


def test_an_entry_too_large_for_a_ledger_pushes_nothing_out(caplog):
    ledger = ContextLedger(max_tokens=30)
    ledger.add("small", "a")
    ledger.add("x" * 500, "b")
    assert sources(ledger.to_messages()) == "a"
    assert "left out 129 tokens from 'b'" in caplog.text


def test_a_format_1_snapshot_still_opens_and_a_newer_one_is_refused():
    stored = {"version": 1, "max_tokens": 50, "entries": [{"content": "Calm.", "source": "ann"}]}
    assert ContextLedger.from_snapshot(stored).snapshot() == stored
    with pytest.raises(ValueError, match="newer format 2"):
        ContextLedger.from_snapshot({**stored, "version": 2})


def test_a_snapshot_survives_json():
    ledger = ContextLedger(max_tokens=None)
    ledger.add("x" * 50_000, "a")
    restored = ContextLedger.from_snapshot(json.loads(json.dumps(ledger.snapshot())))
    assert restored.to_messages() == ledger.to_messages() != []
    with pytest.raises(ValueError, match="snapshot"):
        ContextLedger.from_snapshot({"entries": []})


def test_compression_drops_whole_sentences_and_marks_the_gaps():
    result = MessageCompressor().compress(PROSE)
    assert result.compressed == (
        "The deploy failed on Tuesday. […] Dr. Lee says the deploy must not be retried. […]"
    )
    assert result.compressed_tokens <= result.original_tokens / 2


@pytest.mark.parametrize(
    "whole",
    [
        f"```text\n{PROSE}\n\n{PROSE}\n```",
        f"````\n```\n\n{PROSE}\n```\n````",
        f"~~~\n{PROSE}\n~~~",
        f'def f():\n    """{PROSE}\n\n    {PROSE}\n    """\n\nprint(f())',
        json.dumps({"a": PROSE, "b": [PROSE]}, indent=2),
        json.dumps([PROSE, PROSE]),
        f"It gave {json.dumps({'a': PROSE})} as its answer.",
        f"1. {PROSE}\n2. {PROSE}",
        "Run `echo One. Two. Three.` now.",
        "SELECT a\nFROM b",
    ],
)
def test_code_json_and_lists_stay_whole(whole):
    compressor = MessageCompressor(0.01)
    assert compressor.compress(whole).compressed == whole
    compressed = compressor.compress(f"{PROSE}\n\n{whole}\n\n{PROSE}").compressed
    assert compressed == f"The deploy failed on Tuesday. […]\n\n{whole}\n\n[…]"


def test_a_json_string_stays_whole():
    assert json.loads(MessageCompressor(0.1).compress(json.dumps(PROSE)).compressed) == PROSE


@given(st.lists(st.sampled_from([PROSE, "```", "\n", "\n\n", " ", "é。", "`", "A."])), st.text())
def test_compression_only_ever_removes(parts, tail):
    text = "".join(parts) + tail
    result = MessageCompressor().compress(text)
    rest = iter(text)
    assert all(char in rest for char in result.compressed.replace("[…]", ""))
    assert result.compressed_tokens <= result.original_tokens
    assert MessageCompressor(1).compress(text).compressed == text


@pytest.mark.parametrize("ratio", [0, 1.5])
def test_a_ratio_out_of_range_is_refused(ratio):
    with pytest.raises(ValueError, match="target_ratio"):
        MessageCompressor(ratio)
