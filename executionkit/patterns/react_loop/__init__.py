"""Let a model call tools until it has an answer."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

from ..._attachments import text_of, to_parts
from ..._pauses.parts import Part, open_part, resumable
from ..._pauses.state import Decisions
from ..._util.callbacks import call_inline
from ..._util.frozen import plain
from ...approval import ApprovalGate
from ...engine.deltas import private_calls
from ...engine.messages import assistant_message, to_messages, tool_message, user_message
from ...engine.provider_info import ProviderInfo
from ...errors import ApprovalPendingError, MaxIterationsError
from ...journal import journal_in
from ...journal.actions import acting_on
from ...observability import new_span_id
from ...provider import LLMProvider
from ...tools import ToolLike
from ...types import LLMResponse, PatternResult, Prompt, TerminationReason
from .._branches import run_branches
from .._run import CommonOptions, PatternRun, lists_options, whole_text
from .._steps import T
from ..structured import NO_SCHEMA, Schema
from ._history import History, Limits
from ._options import OnCheckpoint, check_loop_options
from ._record import INTERRUPTED, LOOP, NOT_RUN, LoopRecord, Observation, OpenCall, rejected
from ._replies import MAX_REPAIRS, Replies
from ._summaries import Summarizer
from ._toolbox import Toolbox, Tools
from ._window import Message, cut_middle, is_system, text_tokens


@lists_options
async def react_loop(
    provider: LLMProvider,
    prompt: Prompt | None = None,
    tools: Iterable[ToolLike] = (),
    *,
    messages: Sequence[Mapping[str, Any]] | None = None,
    schema: Schema[T] | None = NO_SCHEMA,
    resume: Mapping[str, Any] | None = None,
    decisions: Decisions | None = None,
    max_rounds: int = 8,
    max_observation_chars: int = 12000,
    tool_timeout: float | None = None,
    max_tool_calls_per_round: int = 32,
    max_history_messages: int | None = None,
    max_history_tokens: int | None = None,
    summarizer: Summarizer | None = None,
    approval_gate: ApprovalGate | None = None,
    redact_trace_args: bool = True,
    temperature: float | None = 0.3,
    on_checkpoint: OnCheckpoint | None = None,
    **options: Unpack[CommonOptions],
) -> PatternResult[T]:
    """Run the tools that the model asks for, and show it the results, until it answers.

    Makes at most `max_rounds` calls, plus retries. A round's tools run concurrently. An unknown
    tool, bad arguments, a denial, a timeout or an exception becomes an observation. The model
    sees an exception's type, or the message of a `ToolError`. It is shown any `Image` or `Document`
    in a result. A reply that is empty, is only reasoning, or has a tool call written as text is no
    answer, and the model is asked again.

    When the prompt grows too long, old tool results and long user messages are shortened, and
    then old messages are dropped. The system prompt, the task and the latest round of tools are
    always sent, and a tool call is never parted from its results. The transcript stays whole.

    Args:
        provider: Takes the calls. With tools, it needs `supports_tools`.
        prompt: The task: text, or a list of messages.
        tools: `Tool`s, or sync or async functions with type hints.
        messages: A conversation to go on from. `prompt`, if given, follows it.
        schema: What the answer must fit, as in `structured`. One that does not is sent back, up
            to 3 times within `max_rounds`.
        resume: The `state` of an error, to go on from. It holds the conversation. Give the tools
            and the options again; a system prompt that is given replaces the stored one. A state
            can be used once. `max_cost` counts what was spent before it, but the result's `cost`
            and `max_rounds` do not.
        decisions: For calls that wait in `resume`, by id: `True`, `False` or an `ApprovalDecision`.
        max_rounds: The most model calls.
        max_observation_chars: A longer tool result is cut to this. It keeps its start and its end.
        tool_timeout: Seconds for each tool call, in place of the tool's own timeout.
        max_tool_calls_per_round: Calls past this in one reply are rejected.
        max_history_messages: The most messages to send. Past it, up to half of them are dropped at
            once, oldest first.
        max_history_tokens: About the most tokens to send. `None` is most of the model's window.
            If that is not known, the loop makes room at the first overflow.
        summarizer: `async (messages) -> str`, whose text stands in for dropped messages. It is
            given its last summary and what has been dropped since, with no files of tools.
        approval_gate: Asked before each tool call.
        redact_trace_args: With `False`, every listener gets the tools' arguments.
        temperature: For each call.
        on_checkpoint: Called after each round of tools with its number, from 0, and JSON-ready
            state. Pass its `messages` back to go on from there.
        **options: `system`, `max_tokens`, `settings`, `max_cost`, `retry` and `trace`.

    Returns:
        The final text, or with `schema`, its value. Its metadata holds `rounds`, `tool_calls_made`,
            `rejected_tool_calls`, `truncated_responses`, `truncated_observations`,
            `messages_trimmed`, `messages_shortened`, `summarized` (how many times), `messages` (the
            whole transcript) and `termination_reason`.

    Raises:
        ApprovalPendingError: The gate deferred a call. The round's other tools have finished.
        ApprovalTimeoutError: The gate got no decision in time.
        BudgetExhaustedError: The budget ran out. `partial` holds the transcript so far.
        ContextLengthError: Even what is always sent does not fit. It names the largest part.
        LLMError: The provider failed.
        MaxIterationsError: There was no answer in `max_rounds`. `partial` holds the transcript.
        PatternError: The final text was cut at `max_tokens`.
        TypeError: There are tools, and the provider has no `supports_tools`.
    """
    check_loop_options(locals())
    run = PatternRun("react_loop", provider, temperature=temperature, **options)
    offered = Tools(tools)
    if offered.schemas and not ProviderInfo(provider).supports_tools:
        raise TypeError(
            f"{type(provider).__name__} cannot call tools. Use a provider with supports_tools."
        )
    replies = Replies(run, provider, offered, schema)
    with resumable(resume, decisions), open_part(LOOP, LoopRecord) as part:
        part.keep_spend(run)
        record = open_record(part, prompt, messages, options.get("system"))
        limits = Limits(max_history_messages, max_history_tokens, max_observation_chars, summarizer)
        definitions = sum(text_tokens({"content": each}) for each in offered.schemas)
        history = History(run, provider, record, limits, definitions)
        toolbox = Toolbox(offered, part, record, tool_timeout, approval_gate, redact_trace_args)
        rounds = Rounds(record, toolbox, max_tool_calls_per_round, max_observation_chars)
        cut: list[dict[str, Any]] = []

        def facts() -> dict[str, Any]:
            return {**record.counts, **history.facts(), "messages": tuple(record.messages)}

        async def run_tools() -> None:
            with private_calls():
                await rounds.finish()
                if on_checkpoint:
                    number = record.counts["rounds"] - 1
                    await call_inline(on_checkpoint, number, plain(facts()))

        async with run:
            run.partial = lambda: (*record.messages, *rounds.results(), *cut)
            await history.open()
            if record.answer is not None:
                return run.result(replies.read(record.answer), **facts())
            if record.calls:
                await run_tools()
            for left in reversed(range(max_rounds)):
                if record.handoff or len(replies.problems) > MAX_REPAIRS:
                    break
                reply = await replies.ask(history, had_calls=record.has_had_calls, is_last=not left)
                record.counts["rounds"] += 1
                record.counts["truncated_responses"] += reply.was_truncated
                if reply.was_truncated and not reply.has_tool_calls:
                    cut.append(assistant_message(reply))
                    whole_text(reply)
                if not replies.accept(reply):
                    continue
                if not reply.has_tool_calls:
                    record.messages.append(assistant_message(reply))
                    record.answer = reply.content
                    return run.result(replies.value, **facts())
                rounds.begin(reply)
                await run_tools()
            if record.handoff:  # Only an agent offers such a tool, and it takes no value.
                passed: dict[str, Any] = {"handoff": record.handoff, "work": history.work()}
                return run.result(replies.value, **passed, **facts())
            ending = {"response": reply, "termination_reason": TerminationReason.MAX_ITERATIONS}
            if replies.problems:
                ending |= {"replies": tuple(replies.rejected), "problems": tuple(replies.problems)}
            raise MaxIterationsError(replies.why_stopped(max_rounds), metadata=facts() | ending)


def open_record(
    part: Part[LoopRecord],
    prompt: Prompt | None,
    messages: Sequence[Mapping[str, Any]] | None,
    system: str | None,
) -> LoopRecord:
    earlier = to_messages(messages) if messages else []
    asked = [] if prompt is None else to_messages(prompt)
    given = earlier + asked
    head = list(itertools.takewhile(is_system, given))
    # At the top, `messages` may have grown since: a Kit has had other turns.
    if asked or (given and not (part.is_top and part.stored)):
        part.check_task(_task_in(given))
    if (record := part.stored) is None:
        if not given:
            raise ValueError("react_loop needs a prompt, or messages to go on from.")
        return part.keep(LoopRecord(system, head, _with_system(given, system)))
    if system is not None or not part.is_top:  # Beneath the top, all arguments are given again.
        record.system = system
    if head or not part.is_top:
        record.head = head
    rest = itertools.dropwhile(is_system, record.messages)
    record.messages = _with_system([*record.head, *rest], record.system)
    return part.keep(record)


def _with_system(messages: list[Message], system: str | None) -> list[Message]:
    # A transcript that is passed back already opens with the system message.
    repeated = messages[0] == {"role": "system", "content": system}
    return to_messages(messages, None if repeated else system)


def _task_in(messages: Sequence[Message]) -> str:
    said = (each for each in reversed(messages) if each["role"] == "user")
    return text_of(next(said, user_message("")))


class Rounds:
    def __init__(
        self, record: LoopRecord, toolbox: Toolbox, max_calls: int, max_chars: int
    ) -> None:
        self._record, self._toolbox = record, toolbox
        self._max_calls, self._max_chars = max_calls, max_chars
        self._cut: Callable[[str, int], str] = cut_middle

    def begin(self, reply: LLMResponse) -> None:
        if reply.was_truncated:  # Its arguments may be cut too, and still look whole.
            allowed, why_not = 0, "not run, since your reply was cut short. Send a shorter call."
        else:
            allowed = self._max_calls
            why_not = f"not run, since a round may have at most {allowed} tool calls."
        record = self._record
        record.messages.append(assistant_message(reply))
        record.calls = [
            OpenCall(each.id, each.name, plain(each.arguments), each.invalid_arguments)
            for each in reply.tool_calls
        ]
        for call in record.calls[allowed:]:
            call.observation = rejected(why_not)
        # If a journal comes only with the resume, it must not take this round for another.
        record.recorded_as = reply._record or (new_span_id(), None)

    async def finish(self) -> None:
        """Run the calls that have no result, and add the results. Raises if any call must wait."""
        record, waiting = self._record, list[ApprovalPendingError]()

        async def observe(index: int, call: OpenCall) -> None:
            try:
                if call.observation is None:
                    await self._toolbox.observe(call, f"/call {index}")
            except ApprovalPendingError as error:
                waiting.append(error)  # Raised here, it could hide another call's error.

        if (journal := journal_in()) and journal.store.has_format_2 and record.recorded_as:
            from ._recorded import cut_end, is_in_format_2

            is_old = await is_in_format_2(journal, record.recorded_as[0])
            self._cut = cut_end if is_old else cut_middle
        branches = [functools.partial(observe, *each) for each in enumerate(record.calls)]
        with acting_on(record.recorded_as):
            await run_branches(branches, len(branches), [])
        if waiting:
            raise waiting[0]
        for call in record.calls:
            assert call.observation
            record.counts["tool_calls_made" if call.observation.ran else "rejected_tool_calls"] += 1
            record.counts["truncated_observations"] += len(call.observation.text) > self._max_chars
            if self._toolbox.tools.is_handoff(call.name) and call.observation.ran:
                record.handoff = record.handoff or call.name
        record.messages += self.results()
        record.calls, record.recorded_as = [], None

    def results(self) -> list[Message]:
        """Every call gets one, so that a transcript kept from an error can be sent again."""
        return [
            tool_message(
                call.id,
                self._content(call.observation or (INTERRUPTED if call.has_begun else NOT_RUN)),
            )
            for call in self._record.calls
        ]

    def _content(self, observation: Observation) -> Any:
        text, limit = observation.text, self._max_chars
        if len(text) > limit and not observation.is_in_doubt:
            text = self._cut(text, limit)
        return to_parts([text, *observation.files]) if observation.files else text
