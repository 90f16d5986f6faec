"""The program that wrote tests/data/format-2-history.journal and format-3-history.journal.

Release 0.2.0 wrote the first. Its requests must never change.
"""

import contextlib
import zlib

import executionkit as ek

WINDOW = 6000


def model(messages):
    """It takes a token for four characters, and answers after as many rounds as the task says."""
    if len(str(messages)) // 4 > WINDOW:
        raise ek.ContextLengthError("Too long.", status=400)
    if "Summarize" in messages[0]["content"]:
        return f"Summary {zlib.crc32(messages[0]['content'].encode())}"
    rounds = int([each for each in messages if each["role"] == "user"][-1]["content"].split()[1])
    last = messages[-1]
    part = int(last["content"].split()[0]) + 1 if last["role"] == "tool" else 1
    return ek.ToolCall(f"call{part}", "read", {"part": part}) if part <= rounds else "Done."


async def run(provider, ran, rounds=14):
    def read(part: int) -> str:
        """Read a part."""
        ran.append(part)
        return f"{part} " + "text " * 400 + "end"

    async def summarize(messages):
        return (await ek.complete(provider, f"Summarize {messages!r:.9000}")).value

    options = {"max_rounds": 99, "max_observation_chars": 200, "max_history_messages": 12}
    kit = ek.Kit(provider)
    results = [
        await kit.react("Read 14 parts.", [read], **options),
        await kit.react("Read 15 parts.", [read], summarizer=summarize, **options),
    ]
    for number, parts in enumerate([0, 1, 7, 0, 0, 2, 0, 8, 1, 0, 0, 0, 0, 0]):
        task = f"Read {parts} parts, turn {number}."
        results.append(await kit.turn(task, [read], summarizer=summarize, **options))
    with contextlib.suppress(ek.MaxIterationsError):
        await kit.turn("Read 5 parts, and stop early.", [read], max_rounds=2)
    results.append(await kit.turn("Read 3 parts after that.", [read], **options))
    for number in range(9):
        kit = ek.Kit(provider, messages=kit.messages if number else None)
        task = f"Read {number % 2} parts, restored {number}."
        results.append(await kit.turn(task, [read], summarizer=summarize, **options))
    results.append(await kit.react(f"Read {rounds} whole parts.", [read], max_rounds=99))
    return [each.value for each in results]
