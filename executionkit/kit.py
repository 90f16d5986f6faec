"""A provider and a budget, shared by everything run through them."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar, Unpack, overload

from ._attachments import Content, has_attachment, read_content
from ._pauses.parts import resumable
from ._pauses.state import Decisions
from ._request import ModelSettings
from ._resume import Journal
from ._turns import RecordedLoop, TurnQueue, add_turn, keep_trimming, was_left_out, without_answer
from ._util.frozen import plain
from .compose import pipe
from .cost import BudgetLike
from .engine.messages import copy_messages
from .engine.retry import RetryConfig
from .engine.scope import Scope
from .engine.tasks import attach_cost, library_error_in
from .errors import ApprovalPendingError
from .observability import Listeners
from .patterns._binding import Step
from .patterns._steps import T as Value
from .patterns.batch import batch
from .patterns.best_of import best_of
from .patterns.complete import complete
from .patterns.consensus import consensus
from .patterns.embed import embed
from .patterns.guarded import Checks, guarded
from .patterns.map_reduce import map_reduce
from .patterns.react_loop import react_loop
from .patterns.react_loop._options import LoopOptions
from .patterns.refine_loop import refine_loop
from .patterns.structured import NO_SCHEMA, Schema, structured
from .patterns.workflow import workflow
from .planning.quote import quote
from .provider import LLMProvider, check_provider
from .tables.map_rows import map_rows
from .tables.match.match_rows import match_rows
from .tools import ToolLike
from .types import Budget, Outcome, PatternResult, TokenUsage

P = ParamSpec("P")
T = TypeVar("T")
_Outcomes: TypeAlias = "PatternResult[tuple[Outcome[T], ...]]"


def _method(
    pattern: Callable[Concatenate[LLMProvider, P], Awaitable[T]],
) -> Callable[Concatenate[Kit, P], Coroutine[Any, Any, T]]:
    async def method(self: Kit, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._scope:
            return await pattern(self.provider, *args, **kwargs)

    method.__name__, method.__doc__ = pattern.__name__, pattern.__doc__
    # Once bound, `self` takes the place of `provider`, so help() shows the right arguments.
    method.__signature__ = inspect.signature(pattern)  # type: ignore[attr-defined]
    return method


def _takes_several_providers(pattern: Callable[..., object]) -> bool:
    code = getattr(inspect.unwrap(getattr(pattern, "func", pattern)), "__code__", None)
    return bool(code and code.co_argcount and code.co_varnames[0] == "providers")


def _read_text(text: Content | None) -> Content:
    items = read_content("text", text)
    if all(isinstance(each, str) and not each.strip() for each in items):
        raise ValueError("text is empty. Give the model something to answer.")
    return items if has_attachment(items) else "\n\n".join(map(str, items))


class Kit:
    """Runs patterns on one provider, under one budget. Safe across tasks, threads and loops.

    As an async context manager, it closes the provider's idle connections on exit.

    Args:
        provider: Filled in as the first argument of each pattern.
        max_cost: The ceiling on everything run through this Kit and its children.
        retry: Used wherever a pattern or call gives none.
        trace: A listener or a list of them, called with each `TraceEvent`.
        journal: Records and replays every call. Its recorded spend counts against `max_cost`.
        messages: A conversation for `turn` to go on from. It is copied.
        name: Names the budget in errors and events.
        settings: Apply to every call, including those of judges and tools.
        tags: Stored with each call's spend in a `Ledger`, as in `scope`.

    Attributes:
        messages: The whole conversation, as a JSON-ready list. Between turns, it is yours to
            save, edit or clear.
    """

    def __init__(
        self,
        provider: LLMProvider,
        *,
        max_cost: BudgetLike | None = None,
        retry: RetryConfig | None = None,
        trace: Listeners | None = None,
        journal: Journal | None = None,
        messages: Sequence[Mapping[str, Any]] | None = None,
        name: str | None = None,
        settings: ModelSettings | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        check_provider(provider)
        self.provider = provider
        self.messages: list[dict[str, Any]] = plain(copy_messages(messages)) if messages else []
        self._turns = TurnQueue()
        self._scope = Scope(
            max_cost,
            name=name,
            trace=trace,
            retry=retry,
            journal=journal,
            settings=settings,
            tags=tags,
            _names_caller=True,
        )

    @property
    def scope(self) -> Scope:
        """For what `run` cannot call, such as `cascade` or `iter_batch`: `with kit.scope: ...`."""
        return self._scope

    @property
    def usage(self) -> TokenUsage:
        """Everything spent so far, by children and by failed runs too."""
        return self._scope.usage

    @property
    def reserved(self) -> TokenUsage:
        """The worst case of the calls that are now in flight."""
        return self._scope.reserved

    @property
    def remaining(self) -> Budget:
        """What may still be spent: the least that this Kit and its parents have left."""
        return self._scope.remaining

    def child(
        self,
        max_cost: BudgetLike | None = None,
        name: str | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        settings: ModelSettings | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> Kit:
        """A Kit with its own usage, cap and conversation, inside this one's budget.

        Under a journal, `name` says whose work this is. Give each user a name of their own.
        `messages` is a conversation to go on from.
        """
        child = Kit(self.provider, messages=messages)
        child._scope = Scope(
            max_cost,
            name=name,
            parent=self._scope,
            settings=settings,
            tags=tags,
            _names_caller=True,
        )
        return child

    @overload
    async def run(
        self,
        pattern: Callable[Concatenate[LLMProvider, P], Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...

    # These two let mypy find that a pattern's value is text, where no argument says what it is.
    @overload
    async def run(
        self,
        pattern: Callable[Concatenate[LLMProvider, P], Awaitable[PatternResult[Value]]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> PatternResult[Value]: ...

    @overload
    async def run(
        self,
        pattern: Callable[Concatenate[LLMProvider, P], Awaitable[_Outcomes[Value]]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> _Outcomes[Value]: ...

    async def run(
        self, pattern: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run any function whose first argument is one provider. Its errors get its whole cost."""
        if _takes_several_providers(pattern):
            raise TypeError(
                "kit.run gives a pattern the Kit's one provider, and this one takes a list. Call "
                "it yourself, inside `with kit.scope:`."
            )
        with self._scope, Scope() as this_run:
            try:
                return await pattern(self.provider, *args, **kwargs)
            except BaseException as error:
                raised = library_error_in(error) or error
                attach_cost(raised, this_run.usage)
                if raised is error:
                    raise
            raise raised

    async def turn(
        self,
        text: Content | None = None,
        tools: Iterable[ToolLike] = (),
        *,
        schema: Schema[Value] | None = NO_SCHEMA,
        before: Checks = (),
        after: Checks = (),
        resume: Mapping[str, Any] | None = None,
        decisions: Decisions | None = None,
        **options: Unpack[LoopOptions],
    ) -> PatternResult[Value]:
        """Say something in the Kit's conversation, and get the reply.

        Turns run one at a time, in the order in which they began. One that ends well adds the
        text, any tool calls and the reply to `messages`. One that fails, is cancelled or waits for
        an approval after a tool has run adds the text and the tool calls, so that the model knows
        what was done. To read the reply as it is written, use `stream(kit.turn(...))`.

        Args:
            text: The user's message: text, or a list of text, `Image`s and `Document`s.
            tools: `Tool`s or typed functions, for this turn.
            schema: What the answer must fit. It is stored as JSON text.
            before: Checks of `text`, as in `guarded`. A resumed turn has passed them.
            after: Checks of the answer.
            resume: The `state` of a turn that stopped for an approval, in place of `text`. It sees
                the conversation as it was then, and moves to the end of `messages`.
            decisions: For the calls that wait in it, by id.
            **options: Any of `react_loop`'s, for this turn. `system` is sent and not stored.
                Trimming changes what is sent, and `messages` stays whole. A summary is stored in
                `messages`, so each old message is summarized once, however many turns follow.

        Returns:
            What `react_loop` returns.

        Raises:
            ExecutionKitError: As from `react_loop`, with the transcript so far in `partial`.
            GuardrailError: A check failed.
            RuntimeError: It was called from inside a turn of the same Kit.
        """
        if text is not None or (resume is None and decisions is None):
            text = _read_text(text)
        if unknown := sorted(options.keys() - LoopOptions.__annotations__.keys()):
            raise TypeError(f"turn() takes react_loop's options, and {unknown[0]}= is not one.")
        async with self._turns.turn():
            loop = RecordedLoop(tools=tools, messages=self.messages, schema=schema)
            step: Step[Value] = loop.step
            if before or after:
                step = guarded(step, before=before if resume is None else (), after=after)
            try:
                with self._scope, resumable(resume, decisions):
                    result = await step(self.provider, text, **options)
            except BaseException as error:
                if not isinstance(error, GeneratorExit):
                    done = without_answer(loop.transcript, isinstance(error, ApprovalPendingError))
                    if done and isinstance(error, Exception):
                        with self._scope:
                            done = () if await was_left_out() else done
                    add_turn(self.messages, done, resume is not None)
                    if not done:
                        keep_trimming(self.messages, loop.transcript)
                raise
            add_turn(self.messages, loop.transcript, resume is not None)
            return result

    complete = _method(complete)
    """`complete`, on this Kit."""
    consensus = _method(consensus)
    """`consensus`, on this Kit."""
    refine = _method(refine_loop)
    """`refine_loop`, on this Kit."""
    react = _method(react_loop)
    """`react_loop`, on this Kit."""
    structured = _method(structured)
    """`structured`, on this Kit."""
    map_reduce = _method(map_reduce)
    """`map_reduce`, on this Kit."""
    map_rows = _method(map_rows)
    """`map_rows`, on this Kit."""
    match_rows = _method(match_rows)
    """`match_rows`, on this Kit."""
    embed = _method(embed)
    """`embed`, on this Kit. For another model under its budget, use `with kit.scope`."""
    pipe = _method(pipe)
    """`pipe`, on this Kit."""
    workflow = _method(workflow)
    """`workflow`, on this Kit."""
    batch = _method(batch)
    """`batch`, on this Kit."""
    best_of = _method(best_of)
    """`best_of`, on this Kit."""
    quote = _method(quote)
    """`quote`, on this Kit."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if hasattr(self.provider, "aclose"):
            await self.provider.aclose()

    def __repr__(self) -> str:
        return f"<Kit on {type(self.provider).__name__}: {self.usage}>"
