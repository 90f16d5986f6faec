"""One model with a name, a system prompt, tools and hooks."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Generic, Self, cast

from .._attachments import with_marks
from .._parsing.output_schema import OutputSchema
from .._pauses.parts import Part, open_part, resumable
from .._pauses.state import Decisions, ResumeError, record_of
from .._request import ModelSettings
from .._turns import RecordedLoop
from .._util.callbacks import call_inline
from .._util.checks import check_type
from .._util.frozen import plain
from ..approval import AllGates, ApprovalGate
from ..cost import BudgetLike
from ..engine.deltas import private_calls, show_checked
from ..engine.provider_info import ProviderInfo
from ..engine.retry import RetryConfig
from ..engine.scope import CONTEXT, changed_defaults, changed_trace
from ..errors import MaxIterationsError, PatternError
from ..journal.actions import run_once
from ..kit import Kit
from ..observability import Listeners, TraceCallback, read_listeners
from ..patterns._run import PatternRun, whole_text
from ..patterns._steps import is_blank, remedy_for_empty
from ..patterns.guarded import Checks, read_checks, run_checks
from ..patterns.react_loop._options import LOOP_ONLY, OnCheckpoint, check_loop_options
from ..patterns.react_loop._record import says_not_run
from ..patterns.react_loop._summaries import Summarizer
from ..patterns.react_loop._toolbox import Handoff, Tools, check_list
from ..patterns.structured import NO_SCHEMA, Schema
from ..provider import LLMProvider
from ..tools import ToolLike
from ..types import PatternResult, Tool
from ._as_tools import task_tool, tool_name, tool_results, work_before_handoff
from ._callable import CallableProvider
from ._messages import DECISION, as_sent, check_messages, task_in
from ._team_context import TEAM, LedgerEntry, Passed, changed_team
from .hooks.bus import Bus, listener_for
from .hooks.compressor import Compressor
from .hooks.ledger import Ledger
from .hooks.tracker import Tracker, charged_to
from .types import LLMCallable, Message, Role, T_co, to_message

MAX_HANDOFFS = 8

# In a reply's metadata: the tool calls that may have run, which a later run must not repeat.
_IN_DOUBT = "calls_in_doubt"


@dataclass
class Agent(Generic[T_co]):
    """A model with a name and a role. It keeps no history, so it may run concurrently.

    Its calls go through the engine, under any enclosing scope's budget, listeners and journal.
    The attributes from `max_rounds` on are `react_loop`'s options, and apply to each run. With
    tools, the temperature is 0.3 unless you give one.

    Attributes:
        name: Names its replies and its events.
        llm: An `LLMProvider`, or an `LLMCallable`.
        system_prompt: Sent first.
        description: What it is good at. Other agents choose it by this.
        tools: `Tool`s or typed functions. With any, `llm` must be a provider that supports tools.
        settings: For its own calls, and not those that its tools make.
        schema: What its answer must fit, as in `structured`. That is the reply's `value`.
        handoffs: Agents that it may pass the conversation to. It is offered each as a tool. Its
            `approval_gate` is asked about their tool calls too. For two agents that name each
            other, set `first.handoffs = [second]` afterwards.
        before: Checks of the text that it is to answer, as in `guarded`.
        after: Checks of the reply's text, or with `schema`, of its `value`.
    """

    name: str
    llm: LLMProvider | LLMCallable
    system_prompt: str = ""
    description: str = ""
    _: KW_ONLY
    tools: Sequence[ToolLike] = ()
    settings: ModelSettings | None = None
    schema: Schema[T_co] | None = NO_SCHEMA
    handoffs: Sequence[Agent] = ()
    before: Checks = ()
    after: Checks = ()
    max_rounds: int = 8
    max_observation_chars: int = 12000
    tool_timeout: float | None = None
    max_tool_calls_per_round: int = 32
    max_history_messages: int | None = None
    max_history_tokens: int | None = None
    summarizer: Summarizer | None = None
    approval_gate: ApprovalGate | None = None
    redact_trace_args: bool = True
    on_checkpoint: OnCheckpoint | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    max_cost: BudgetLike | None = None
    retry: RetryConfig | None = None
    trace: Listeners | None = None

    def __post_init__(self) -> None:
        for name in ("name", "system_prompt", "description"):
            check_type(name, getattr(self, name), str, optional=False)
        if not self.name.strip():
            raise ValueError("name is empty. Give the agent one.")
        if isinstance(self.llm, type) or not (self._has_provider or callable(self.llm)):
            raise TypeError(
                f"llm must be a provider or an async function, not {type(self.llm).__name__}. "
                'For a name, use get_provider("vendor:model").'
            )
        if isinstance(self.llm, Kit):
            raise TypeError(
                "llm must be a provider, not a Kit. Pass kit.provider, and run the agent inside "
                "`with kit.scope:`."
            )
        if not callable(self.tools) and hasattr(self.tools, "__iter__"):
            self.tools = tuple(self.tools)
        self._listener: TraceCallback | None = None
        self._ledger: Ledger | None = None
        self._compressor: Compressor | None = None
        self._tracker: Tracker | None = None
        # Refuse a bad argument before other agents are paid.
        read_checks("before", self.before)
        read_checks("after", self.after)
        check_loop_options(loop_options(self))
        AgentScope(self, {}, is_decision=False)
        OutputSchema(self.schema, constrained=False)
        if Tools(offered_tools(self)).names and not ProviderInfo(self._provider()).supports_tools:
            what = "tools" if self.tools else "handoffs"
            raise TypeError(f"Agent {self.name!r} has {what}, so its llm needs supports_tools.")

    def set_trace_bus(self, bus: Bus | TraceCallback | None) -> Self:
        """Send its events, and those of its calls and tools, to `bus.emit(event)`."""
        self._listener = listener_for(bus)
        return self

    def set_context(self, ledger: Ledger | None) -> Self:
        """Read `ledger.to_messages()` before each task, and `ledger.add(output, name)` after."""
        _check_methods("ledger", ledger, "to_messages", "add")
        self._ledger = ledger
        return self

    def set_compressor(self, compressor: Compressor | None) -> Self:
        """Replace each output with `compressor.compress(output).compressed`."""
        _check_methods("compressor", compressor, "compress")
        self._compressor = compressor
        return self

    def set_cost_tracker(self, tracker: Tracker | None) -> Self:
        """Count everything that it spends, in tools and failed runs too.

        The engine charges a `CostTracker`. Any other object gets one `add_usage(usage)` a run.
        """
        _check_methods("tracker", tracker, "add_usage")
        self._tracker = tracker
        return self

    def as_tool(self, name: str | None = None, description: str | None = None) -> Tool:
        """The agent as a tool that takes a `task`, and gives the reply's `value`.

        It has no timeout. If the agent fails, so does the loop that called it.
        """

        async def run(task: str) -> object:
            return (await self.run([Message.user(task)])).value

        about = description or self.description or f"Ask {self.name} to do a task."
        return task_tool(name or tool_name(self.name), about, run)

    async def run(
        self,
        messages: Sequence[Message] = (),
        *,
        resume: Mapping[str, Any] | None = None,
        decisions: Decisions | None = None,
    ) -> Message[T_co]:
        """Answer some messages.

        In order, and each only if its hook is set, it emits `agent_start`, puts the ledger's
        context after the system prompt and before `messages`, calls the model, records the cost,
        compresses the output, writes it to the ledger, and emits `agent_end` or `agent_error`.

        Args:
            messages: The conversation so far. An `LLMCallable` gets it as it is. For a provider,
                system messages are joined at the front, another agent's message becomes a user
                turn that names it, and neighbours with one role are joined.
            resume: The `state` of a run that stopped for an approval, in place of `messages`.
            decisions: For the calls that wait in it, by id.

        Returns:
            An assistant message named after the agent that wrote it, which is another after a
                hand-off. If it was compressed, its metadata holds the `original`.

        Raises:
            ApprovalPendingError: A gate deferred a tool call.
            BudgetExhaustedError: An enclosing budget ran out.
            GuardrailError: A check failed.
            LLMError: The provider failed.
            MaxIterationsError: There was no answer in `max_rounds`, or after 8 hand-offs.
            PatternError: The reply was empty, or was cut at its output limit.
        """
        check_messages("messages", messages)
        if not messages and resume is None:
            raise ValueError("messages is empty. Give the agent something to answer.")
        with (
            resumable(resume, decisions),
            open_part(f"the agent {self.name!r}", AgentRecord) as part,
            changed_trace(agent=self.name),
        ):
            if messages:
                part.check_task(task_in(messages))
            record = part.keep(part.stored or AgentRecord(list(messages) if part.is_top else []))
            if not (messages := messages or list(map(to_message, record.messages))):
                raise ResumeError("This state has no messages for the agent. Give them again.")
            return await AgentRun(self, messages, part, record).reply()

    @property
    def _has_provider(self) -> bool:
        return callable(getattr(self.llm, "complete", None))

    @property
    def _trims(self) -> bool:
        return bool(self.max_history_messages or self.max_history_tokens)

    @property
    def _can_stream(self) -> bool:
        """Whether the text that the model writes is sure to be the output."""
        needs_loop = self.tools or self.handoffs or self._trims
        is_plain = not (needs_loop or self.after or self.schema is not None)
        return type(self).run is Agent.run and is_plain and self._compressor is None

    def _provider(self, messages: Sequence[Message] | None = None) -> LLMProvider:
        if self._has_provider:
            return cast(LLMProvider, self.llm)
        return CallableProvider(cast(LLMCallable, self.llm), self.name, messages)

    def _providers(self) -> list[LLMProvider]:
        """Its own, and those of all that the conversation could be passed to."""
        agents: list[Agent] = [self]
        for agent in agents:
            targets = handoff_targets(agent).values()
            agents += [new for new in targets if all(new is not each for each in agents)]
        return [agent._provider() for agent in agents]


def _check_methods(name: str, hook: object, *methods: str) -> None:
    for method in methods:
        if hook is not None and not callable(getattr(hook, method, None)):
            raise TypeError(f"{name} needs a {method}() method, which {type(hook).__name__} lacks.")


@record_of("the agent ")
@dataclass
class AgentRecord:
    """What a paused run stores of one agent's work, besides its tool loop.

    Attributes:
        messages: What it was given, if no other part will give that again.
        is_checked: Whether they have passed `before`.
        text: The reply of a call with no tool loop.
        output: The reply as it left the last hook.
    """

    messages: list[Any]
    is_checked: bool = False
    text: str | None = None
    output: str | None = None

    def check(self) -> None:
        for message in self.messages:
            to_message(message)


class AgentScope(PatternRun):
    """Sends `agent_start`, `agent_end` and `agent_error` in place of a pattern's events."""

    _events = "agent_start", "agent_end", "agent_error"

    def __init__(self, agent: Agent, inherited: Mapping[str, Any], is_decision: bool) -> None:
        own = {
            "temperature": 0.0 if is_decision else agent.temperature,
            "max_tokens": agent.max_tokens,
        }
        super().__init__(
            agent.name,
            *agent._providers(),
            settings=agent.settings,
            max_cost=agent.max_cost,
            retry=agent.retry,
            trace=read_listeners(agent._listener) + read_listeners(agent.trace),
            **{**inherited, **{name: value for name, value in own.items() if value is not None}},
        )

    def _start_payload(self) -> dict[str, Any]:
        return {"agent": self._name}

    def _end_payload(self) -> dict[str, Any]:
        return {"agent": self._name, **self._totals(), "tokens": self.cost.total_tokens}


def handoff_targets(agent: Agent) -> dict[str, Agent]:
    """By their tools' names. Two agents that name each other get their `handoffs` late."""
    targets = agent.handoffs
    if not isinstance(targets, list | tuple) or not all(hasattr(a, "handoffs") for a in targets):
        raise TypeError("handoffs must be a list of Agents. For a team, use its as_tool().")
    names = [tool_name(f"transfer_to_{each.name}") for each in targets]
    uses, by_tool = Counter(names), {}
    for name, target in zip(names, targets, strict=True):
        if uses[name] > 1:  # The part in which they differ was cut off or replaced.
            name = f"{name[:55]}_{zlib.crc32(ascii(target.name).encode()):08x}"
        by_tool[name] = target
    if len(by_tool) < len(targets):
        raise ValueError(f"The handoffs of {agent.name!r} need names that differ.")
    return by_tool


def offered_tools(agent: Agent) -> list[ToolLike]:
    tools, nothing = check_list(agent.tools), {"type": "object", "properties": {}}
    for name, to in handoff_targets(agent).items():
        text = (
            f"Pass the conversation to {to.name}, who then answers in your place. {to.description}"
        )
        tools.append(Handoff(name, text.strip(), nothing, lambda: None))
    return tools


def loop_options(agent: Agent) -> dict[str, Any]:
    return {name: getattr(agent, name) for name in LOOP_ONLY}


class AgentRun:
    def __init__(
        self,
        agent: Agent,
        messages: Sequence[Message],
        part: Part[AgentRecord],
        record: AgentRecord,
    ) -> None:
        self._agent, self._messages, self._part, self._record = agent, messages, part, record
        self._team, self._outer = TEAM.get(), CONTEXT.get().defaults
        self._decision = messages[-1].metadata.get(DECISION)
        self._is_decision = self._decision is not None
        self._run = AgentScope(agent, self._team.options, self._is_decision)
        part.keep_spend(self._run)
        for name, arguments in (n for each in messages for n in each.metadata.get(_IN_DOUBT, ())):
            part.state.note_doubt(name, plain(arguments))
        expected = self._team.passed.schema
        self._schema = None if self._is_decision else agent.schema if expected is None else expected
        self._gates = tuple(
            dict.fromkeys(filter(None, (*self._team.passed.gates, agent.approval_gate)))
        )

    async def reply(self) -> Message:
        agent, record = self._agent, self._record
        async with self._run:
            # Agents that its tools run are not members of the pattern.
            with changed_team(replies=None, on_text=None, files=(), history=None, passed=Passed()):
                async with charged_to(agent._tracker):
                    reply, is_own = await self._checked_reply()
                output = record.output
                if output is None:
                    output = await self._compress(reply.content) if is_own else reply.content
                self._team.record([reply := self._noting_doubts(_shortened(reply, output))])
                if record.output is None and is_own and agent._ledger is not None:
                    await self._team.write(LedgerEntry(agent._ledger, output, agent.name))
                record.output = output
        return reply

    def _noting_doubts(self, message: Message) -> Message:
        calls = plain(self._part.state.in_doubt)
        if message.metadata.get(_IN_DOUBT, []) == calls:
            return message
        return replace(message, metadata={**message.metadata, _IN_DOUBT: calls})

    async def _checked_reply(self) -> tuple[Message, bool]:
        """The reply, and whether this agent wrote it."""
        agent, record = self._agent, self._record
        if not record.is_checked:
            await run_checks("before", agent.before, task_in(self._messages))
            record.is_checked = True
        with private_calls(bool(agent.after)):
            result = await self._answer([*await self._preamble(), *self._messages])
            is_own = "handoff" not in result.metadata
            reply = self._as_reply(result) if is_own else await self._hand_off(result.metadata)
        self._run.partial = lambda: reply  # A check or a hook may yet fail.
        if agent.after and record.output is None and not self._is_decision:
            # Across a hand-off, another agent's schema may have made the value.
            value = reply.content if agent.schema is None else reply.value
            await run_checks("after", agent.after, value)
            await show_checked(value if self._schema is None else None)
        return reply, is_own

    async def _preamble(self) -> list[Message]:
        agent, team = self._agent, self._team
        with private_calls():
            context = [] if agent._ledger is None else await team.read(agent._ledger)
        check_messages("What the ledger's to_messages() returns", context)
        system = [Message.system(agent.system_prompt)] if agent.system_prompt else []
        files = [Message.user(with_marks(team.files))] if team.files else []
        return [*system, *context, *files]

    async def _answer(self, messages: list[Message]) -> PatternResult[Any]:
        agent, record, part = self._agent, self._record, self._part
        tools = agent.tools if self._is_decision else offered_tools(agent)
        needs_loop = tools or agent._trims or self._schema is not None
        if record.text is None and (needs_loop or part.has_parts):
            options = loop_options(agent)
            if self._team.passed.gates:
                options["approval_gate"] = AllGates(self._gates)
            loop = RecordedLoop(tools=tools, schema=self._schema, **options)
            try:
                with part.with_parts(is_fixed=True):
                    sent = as_sent(messages, agent.name, pins_task=not agent.max_history_messages)
                    return await self._run.step(loop.step)(agent._provider(), sent)
            finally:
                if (kept := self._team.tool_results) is not None:
                    found = tool_results(agent.name, loop.transcript, handoff_targets(agent))
                    kept += [self._noting_doubts(n) for n in found if not says_not_run(n.content)]
        if record.text is None:
            with part.with_parts("/llm"):  # A function may run a tool loop of its own.
                text = await self._call(messages)
            part.check_ending("/llm")
            if is_blank(text) and not self._is_decision:  # An unreadable decision is sent back.
                raise PatternError(f"The reply of {agent.name!r} was empty. {remedy_for_empty()}")
            record.text = text
        return PatternResult(record.text)

    async def _call(self, messages: list[Message]) -> str:
        provider, sent = self._agent._provider(messages), as_sent(messages, self._agent.name)
        decision = self._decision
        options = decision if decision and ProviderInfo(provider).supports_schema else {}

        async def call() -> str:
            if (on_text := self._team.on_text) is None:
                return await self._run.text(provider, sent, **options)
            async with self._run.stream(provider, sent, **options) as pieces:
                async for piece in pieces:
                    await on_text(piece)
            return whole_text(pieces.response)

        if isinstance(provider, CallableProvider):
            # As a unit, so that a replay also counts the engine calls that the function made.
            return cast(str, await run_once("agent", provider.model, sent, call))
        return await call()

    def _as_reply(self, result: PatternResult[Any]) -> Message:
        if self._schema is None or "messages" not in result.metadata:
            return Message.assistant(result.value, self._agent.name)
        text = result.metadata["messages"][-1]["content"]
        return Message(Role.ASSISTANT, text, self._agent.name, {"value": result.value})

    async def _hand_off(self, loop: Mapping[str, Any]) -> Message:
        name, targets = self._agent.name, handoff_targets(self._agent)
        if (target := targets.get(loop["handoff"])) is None:
            raise ResumeError(f"This state has a call to {loop['handoff']}. Give that agent again.")
        if len(givers := (*self._team.passed.givers, name)) > MAX_HANDOFFS:
            raise MaxIterationsError(
                f"The conversation was passed on {MAX_HANDOFFS} times with no answer: "
                f"{', '.join(givers)}. Say in each agent's description what it is for."
            )
        work = work_before_handoff(name, loop["work"], targets)
        with (
            self._part.with_parts("/handoff", is_fixed=True),
            changed_defaults(settings=self._outer.settings, max_tokens=self._outer.max_tokens),
            changed_team(passed=Passed(givers, self._schema, self._gates), files=self._team.files),
        ):
            return await target.run([*self._messages, *work])

    async def _compress(self, text: str) -> str:
        if (compressor := self._agent._compressor) is None or self._is_decision:
            return text
        with private_calls():
            result = await call_inline(compressor.compress, text)
        short = getattr(result, "compressed", result)
        check_type("What the compressor gives as .compressed", short, str, optional=False)
        return cast(str, short)


def _shortened(reply: Message, text: str) -> Message:
    if text == reply.content:
        return reply
    return Message(reply.role, text, reply.name, {**reply.metadata, "original": reply.content})
