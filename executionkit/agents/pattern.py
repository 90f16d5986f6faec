"""The base of multi-agent patterns."""

from __future__ import annotations

import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from .._amounts import to_usd
from .._attachments import Content, has_attachment, mark_attachment, read_content, text_of
from .._pauses.parts import Part, open_part, resumable
from .._pauses.state import Decisions, record_of
from .._request import ModelSettings
from .._util.checks import check_int, check_number, check_type
from ..engine.channel import ChannelReader
from ..engine.messages import to_messages
from ..engine.scope import changed_defaults
from ..errors import ConsensusFailedError
from ..observability import TraceCallback
from ..patterns._binding import Step
from ..patterns._run import PatternRun
from ..provider import LLMProvider
from ..types import PatternResult, Prompt, TerminationReason, Tool
from ._as_tools import task_tool, tool_name
from ._conversation import drop_unanswered, recorded_task
from ._team_context import TEAM, add_new, changed_team
from .agent import Agent
from .hooks.bus import Bus, listener_for
from .types import Context, Message, Result, to_message


@record_of("a ")
@dataclasses.dataclass
class _Record:
    """What a paused run stores of a pattern, besides its agents' work."""

    task: Any
    history: list[Any]

    def check(self) -> None:
        for message in self.task, *self.history:
            to_message(message)


class Pattern(ABC):
    """Agents working on one task. A subclass gives `pattern_type` and `_execute`.

    A pattern can stand in for an agent in any built-in pattern. To run another pattern inside
    `_execute`, use `await other.run(task, ctx.child())`.

    Attributes:
        pattern_type: Names the pattern in events and in `metadata["pattern_type"]`.
        name: What another pattern calls this one. If empty, that is `pattern_type`.
        description: What it is good at. A supervisor or an orchestrator chooses by this.
    """

    name: str = ""
    description: str = ""
    _listener: TraceCallback | None = None
    _members: Sequence[Agent | Pattern | None] = ()  # Their prices are checked before any call.

    if TYPE_CHECKING:
        pattern_type: Any  # A subclass may set it as an attribute, or as a property.
    else:

        @property
        @abstractmethod
        def pattern_type(self) -> str: ...

    @abstractmethod
    async def _execute(self, ctx: Context) -> Result:
        """Do `ctx.task`. `run` fills in all but the output."""

    def set_trace_bus(self, bus: Bus | TraceCallback | None) -> Self:
        """Send its events, and those of everything beneath it, to `bus.emit(event)`."""
        self._listener = listener_for(bus)
        return self

    async def run(
        self,
        task: Content | None = None,
        context: Context | None = None,
        *,
        settings: ModelSettings | None = None,
        resume: Mapping[str, Any] | None = None,
        decisions: Decisions | None = None,
    ) -> Result:
        """Do a task, between the events `pattern_start` and `pattern_end` or `pattern_error`.

        Any error that leaves it has the whole `cost`, and the replies so far in `partial`.

        Args:
            task: What to do: text, or a list of text with `Image`s and `Document`s, which every
                agent is then shown. The text has `[attachment 1]` where the first stood.
            context: Gets `task` as its task, and a record of the run in its messages. Give it to
                a resume too, so that the answer is recorded.
            settings: For its agents' calls, but not for decisions such as a route or a review.
            resume: The `state` of a run that stopped for an approval, in place of `task`.
                `_execute` runs again, and each agent that had answered gives that answer again.
            decisions: For the calls that wait in it, by id.

        Raises:
            ApprovalPendingError: An agent's gate deferred a tool call.
            BudgetExhaustedError: An enclosing budget ran out.
            LLMError: A provider failed.
            PatternError: A reply was cut short, or the pattern reached no answer.
        """
        asked = None if task is None and resume is not None else _read_task(task)
        check_type("context", context, Context)
        ctx = Context("") if context is None else context
        with resumable(resume, decisions), open_part(f"a {self.pattern_type}", _Record) as part:
            if asked:
                part.check_task(asked.content)
            if part.stored:
                asked = asked or to_message(part.stored.task)
                history = list(map(to_message, part.stored.history))
                drop_unanswered(ctx.messages, asked)
            else:
                history = list(ctx.messages) if TEAM.get().history is None else []
            assert asked
            part.keep(_Record(asked, history))
            with recorded_task(ctx.messages, asked):
                return await _run(self, asked, history, ctx, settings, part)

    async def stream(
        self, task: Content, context: Context | None = None
    ) -> AsyncGenerator[str, None]:
        """`run`, as pieces of text that add up to the output. Read it with `async for`.

        The built-in patterns give their last member's text as it is written. If that text might
        not be the output, the output comes once, whole. That happens in a vote, an approved
        `Reflection` or your own subclass, and if the last member has tools, hand-offs, a schema,
        an `after` check or a compressor. Leaving the loop cancels the run; to wait until that has
        settled, or if you keep the stream in a variable, use `contextlib.aclosing`.
        """
        reader: ChannelReader[str] = ChannelReader()
        channel, streamed = reader._channel, False

        async def pass_on(text: str) -> None:
            nonlocal streamed
            streamed = True
            await channel.put(text)

        async def produce() -> None:
            with changed_team(on_text=pass_on if self._can_stream else None):
                result = await self.run(task, context)
            if not streamed:
                await channel.put(result.output)

        channel.open(produce)
        try:
            async for text in reader:
                yield text
        finally:
            await channel.close()

    def as_step(self) -> Step[str]:
        """The pattern as a step, for `pipe`, `batch` or a vote's `sampler`.

        The agents keep their own providers and system prompts. They take the `temperature` and
        `max_tokens` that the step is given. The step's metadata is the result's, with `messages`.
        For one agent, use `Pipeline([agent]).as_step()`.
        """

        async def step(
            provider: LLMProvider,
            prompt: Prompt,
            *,
            temperature: float | None = None,
            max_tokens: int | None = None,
        ) -> PatternResult[str]:
            check_number("temperature", temperature, optional=True)
            check_int("max_tokens", max_tokens, optional=True)
            given = {"temperature": temperature, "max_tokens": max_tokens}
            with changed_team(options={name: v for name, v in given.items() if v is not None}):
                result = await self.run(_task_in(prompt))
            metadata = {**result.metadata, "messages": tuple(result.messages)}
            return PatternResult(result.output, None, result.usage, metadata)

        return step

    def as_tool(self, name: str | None = None, description: str | None = None) -> Tool:
        """The pattern as a tool that takes a `task`, and gives the output.

        It has no timeout. If the pattern fails, so does the loop that called it.
        """

        async def run(task: str) -> object:
            return (await self.run(task)).output

        own = self.name or self.pattern_type
        about = description or self.description or f"Ask {own} to do a task."
        return task_tool(name or tool_name(own), about, run)

    def _providers(self) -> Iterator[LLMProvider]:
        for member in self._members:
            if member is not None:
                yield from member._providers()

    @property
    def _can_stream(self) -> bool:
        """Only of our own code do we know that the last member's text is the output."""
        return type(self).run is Pattern.run and _is_built_in(self)


def _is_built_in(pattern: Pattern) -> bool:
    return type(pattern)._execute.__module__.startswith(f"{__package__}.")


async def _run(
    pattern: Pattern,
    asked: Message,
    history: Sequence[Message],
    ctx: Context,
    settings: ModelSettings | None,
    part: Part[_Record],
) -> Result:
    outer, began = TEAM.get(), time.monotonic()
    files = list(outer.files)
    history = history if outer.history is None else outer.history
    ctx.task = "\n\n".join(mark_attachment(each, files) for each in asked.parts) or asked.content
    replies: list[Message] = []
    run = PatternRun(
        pattern.pattern_type, *pattern._providers(), settings=settings, trace=pattern._listener
    )
    async with run:
        settings, max_tokens = run._defaults()  # Its members are its steps.
        run.partial = lambda: tuple(replies)
        try:
            with (
                changed_team(replies=replies, files=files, history=history),
                part.with_parts(is_fixed=_is_built_in(pattern)),
                changed_defaults(settings=settings, max_tokens=max_tokens),
            ):
                result = await pattern._execute(ctx)
        except ConsensusFailedError as error:
            if isinstance(vote := error.partial, Result) and not vote.messages:  # Not a member's.
                vote.messages, vote.usage, run.partial = replies, run.cost, None
            raise
        finally:
            outer.record(replies)
            add_new(ctx.messages, replies)
        part.check_ending()
        check_type("What _execute returns", result, Result, optional=False)
        check_type("A Result's output", result.output, str, optional=False)
        ending = {"termination_reason": TerminationReason.NATURAL, **result.metadata}
        return dataclasses.replace(
            result,
            messages=list(result.messages or replies),
            metadata={**ending, "pattern_type": pattern.pattern_type},
            duration_seconds=time.monotonic() - began,
            token_estimate=run.cost.total_tokens,
            cost_estimate=float(to_usd(run._scope._account.settled.confirmed.units)),
            usage=run.cost,
        )


def _read_task(task: Content | None) -> Message:
    asked: Message = Message.user(read_content("task", task))
    if not asked.content.strip():
        raise ValueError("task is empty. Give the agents something to do.")
    return asked


def _task_in(prompt: Prompt) -> Content:
    if has_attachment(prompt):
        return read_content("prompt", prompt)
    messages = to_messages(prompt)
    for message in messages:
        parts = message.get("content")
        if isinstance(parts, list | tuple) and not all("text" in part for part in parts):
            raise ValueError(
                "Agents take only text from a list of messages, and this one has an image or a "
                "file. Give the prompt as [text, Image(...)]."
            )
    if len(messages) == 1:
        return text_of(messages[0])
    return "\n\n".join(f"{message['role']}: {text_of(message)}" for message in messages)
