"""The value types. All are frozen and can be pickled."""

from __future__ import annotations

import decimal
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from decimal import Decimal
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from ._attachments import Content
from ._usage import Counts, read_usage
from ._util.checks import check_callable, check_int, check_number, check_type, read_money
from ._util.frozen import (
    Frozen,
    dumped_by_to_dict,
    fields_as_data,
    jsonable,
    plain,
    public_data,
    read_only,
)
from ._util.private import with_private

T_co = TypeVar("T_co", covariant=True)

Prompt: TypeAlias = Content | Sequence[Mapping[str, Any]]
"""A user message, as text or a list of text, `Image`s and `Document`s. Or a list of messages."""

# Sums of money must not depend on the precision that the application has set for itself.
_EXACT = decimal.Context(prec=60)


class VotingStrategy(StrEnum):
    """How a vote is won."""

    MAJORITY = "majority"
    """The commonest answer wins, even with fewer than half of the votes, such as two of five.

    It needs more votes than any other answer, and more than there are abstentions. To require a
    share of the votes, give `min_agreement`.
    """
    UNANIMOUS = "unanimous"
    """Every sample must give the same answer."""


class TerminationReason(StrEnum):
    """Why a pattern stopped, as found in `metadata["termination_reason"]`."""

    NATURAL = "natural"
    """It ran to its ordinary end."""
    MAX_ITERATIONS = "max_iterations"
    """It used all the rounds or revisions it was allowed."""
    TARGET_REACHED = "target_reached"
    """A score reached `target_score`."""
    PLATEAU = "plateau"
    """Scores stopped improving."""
    CONFIDENT = "confident"
    """A vote's lead reached `confidence`."""
    DECIDED = "decided"
    """The samples left could not have changed a vote's winner."""
    INTERRUPTED = "interrupted"
    """An error stopped it. Found only in an error's `partial`."""


@dataclass(frozen=True, init=False)
class TokenUsage(Frozen):
    """What was spent. Supports `+` and `-`; a difference is spend too, never a budget.

    Attributes:
        input_tokens: Prompt tokens that the vendor reported, cached ones included.
        output_tokens: Reply tokens that the vendor reported, reasoning included.
        llm_calls: Attempts sent, retries included.
        cached_tokens: The part of `input_tokens` read from the vendor's cache.
        reasoning_tokens: The part of `output_tokens` that the vendor reported as reasoning. Left
            out of `==`.
        usd: Their price: 0 with no tokens, `None` if some tokens had no known price.
        unconfirmed: The most that the vendor may also have billed without saying, for calls
            that were cancelled, cut off or gave no usage. Budgets count it.
        replayed: The part of all this that a journal replayed, and that an earlier run paid
            for. New spend is `usage - usage.replayed`. Left out of `==`.
    """

    input_tokens: int
    output_tokens: int
    llm_calls: int
    _: KW_ONLY
    cached_tokens: int
    reasoning_tokens: int = field(default=0, compare=False)
    usd: Decimal | None
    unconfirmed: TokenUsage | None
    replayed: TokenUsage | None = field(compare=False)

    def __init__(
        self,
        input_tokens: int = 0,
        output_tokens: int = 0,
        llm_calls: int = 0,
        *,
        cached_tokens: int = 0,
        reasoning_tokens: int = 0,
        usd: Decimal | float | None = None,
        unconfirmed: TokenUsage | None = None,
        replayed: TokenUsage | None = None,
    ) -> None:
        if usd is not None:
            usd = read_money("usd", usd, signed=True)
        elif not (input_tokens or output_tokens):
            usd = Decimal(0)
        vars(self).update(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            llm_calls=llm_calls,
            cached_tokens=cached_tokens,
            reasoning_tokens=reasoning_tokens,
            usd=usd,
            unconfirmed=unconfirmed,
            replayed=replayed,
        )

    @property
    def total_tokens(self) -> int:
        """Input plus output tokens."""
        return self.input_tokens + self.output_tokens

    def to_dict(self) -> dict[str, Any]:
        """Its attributes as JSON data. `usd` is a float."""
        return fields_as_data(self)

    def __add__(self, other: TokenUsage) -> TokenUsage:
        return self._plus(other, 1) if isinstance(other, TokenUsage) else NotImplemented

    def __sub__(self, other: TokenUsage) -> TokenUsage:
        return self._plus(other, -1) if isinstance(other, TokenUsage) else NotImplemented

    def _plus(self, other: TokenUsage, sign: int) -> TokenUsage:
        def part(mine: TokenUsage | None, theirs: TokenUsage | None) -> TokenUsage | None:
            if theirs is None:
                return mine
            total = (mine or TokenUsage())._plus(theirs, sign)
            return None if total == TokenUsage() else total

        usd = None
        if self.usd is not None and other.usd is not None:
            usd = _EXACT.fma(other.usd, sign, self.usd)
        return TokenUsage(
            self.input_tokens + sign * other.input_tokens,
            self.output_tokens + sign * other.output_tokens,
            self.llm_calls + sign * other.llm_calls,
            cached_tokens=self.cached_tokens + sign * other.cached_tokens,
            reasoning_tokens=self.reasoning_tokens + sign * other.reasoning_tokens,
            usd=usd,
            unconfirmed=part(self.unconfirmed, other.unconfirmed),
            replayed=part(self.replayed, other.replayed),
        )

    def __str__(self) -> str:
        text = f"{self.llm_calls:,} call{'s' * (self.llm_calls != 1)}, {self._tokens()}"
        if self.unconfirmed:
            text += f"; unconfirmed: up to {self.unconfirmed._tokens()}"
        if self.replayed:
            text += f"; replayed: {self.replayed.llm_calls:,} of the calls"
        return text

    def _tokens(self) -> str:
        price = "" if self.usd is None else f", ${self.usd:f}"
        return f"{self.input_tokens:,} tokens in, {self.output_tokens:,} out{price}"


@dataclass(frozen=True, init=False)
class Budget(Frozen):
    """A ceiling on spend. `None` is unlimited, and 0 is nothing left.

    Attributes:
        usd: Dollars. Every provider under it needs a known price.
        input_tokens: Prompt tokens.
        output_tokens: Reply tokens, reasoning included.
        total_tokens: Both together.
        llm_calls: Attempts sent, retries included.
    """

    _: KW_ONLY
    usd: Decimal | None
    input_tokens: int | None
    output_tokens: int | None
    total_tokens: int | None
    llm_calls: int | None

    def __init__(
        self,
        *,
        usd: Decimal | float | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        total_tokens: int | None = None,
        llm_calls: int | None = None,
    ) -> None:
        counts = {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "total_tokens": total_tokens,
            "llm_calls": llm_calls,
        }
        for name, count in counts.items():
            check_int(name, count, 0, optional=True)
        vars(self).update(usd=None if usd is None else read_money("usd", usd), **counts)

    def __repr__(self) -> str:
        limits = (f"{name}={limit}" for name, limit in vars(self).items() if limit is not None)
        return f"Budget({', '.join(limits)})"


@dataclass(frozen=True, init=False)
class Price(Frozen):
    """A model's rates, in dollars per million tokens.

    Attributes:
        input: Prompt tokens.
        output: Reply tokens, reasoning included.
        cached_input: Prompt tokens read from the cache. `None` means the `input` rate.
        cache_write: Prompt tokens written to the cache. `None` means 1.25 times `input` where the
            request or the model asks for a write, and otherwise `input`. A write that is kept for
            an hour costs at least twice `input`.
    """

    input: Decimal
    output: Decimal
    cached_input: Decimal | None
    cache_write: Decimal | None

    def __init__(
        self,
        input: Decimal | float,
        output: Decimal | float,
        cached_input: Decimal | float | None = None,
        cache_write: Decimal | float | None = None,
    ) -> None:
        self._set("input", read_money("input", input))
        self._set("output", read_money("output", output))
        for name, rate in ("cached_input", cached_input), ("cache_write", cache_write):
            self._set(name, None if rate is None else read_money(name, rate))


@dataclass(frozen=True, kw_only=True)
class RateLimit(Frozen):
    """Limits on the attempts sent to one provider. `None` is unlimited.

    Attributes:
        requests_per_minute: Attempts are spaced evenly at this rate.
        tokens_per_minute: The most in any 60 seconds. An attempt counts as its worst case
            until its usage is known. An attempt whose worst case is above this limit is still
            sent, but only when no other tokens count against the last 60 seconds.
        max_concurrency: The most attempts in flight.
    """

    requests_per_minute: float | None = None
    tokens_per_minute: int | None = None
    max_concurrency: int | None = None

    def __post_init__(self) -> None:
        check_number("requests_per_minute", self.requests_per_minute, optional=True, exclusive=True)
        check_int("tokens_per_minute", self.tokens_per_minute, optional=True)
        check_int("max_concurrency", self.max_concurrency, optional=True)


# Not slotted: `PatternResult[str](...)` fails on a frozen, slotted generic before Python 3.13.
@dataclass(frozen=True)
class PatternResult(Frozen, Generic[T_co]):
    """What a pattern returns. `str()` gives the value.

    Attributes:
        value: The answer.
        score: From 0 to 1, for the patterns that have one.
        cost: Everything spent inside the pattern, by evaluators and tools too.
        metadata: Read-only details. Each pattern lists its keys.
    """

    value: T_co
    score: float | None = None
    cost: TokenUsage = field(default_factory=TokenUsage)
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._set("metadata", with_private(read_only(self.metadata)))

    def __str__(self) -> str:
        return str(self.value)

    def to_dict(self) -> dict[str, Any]:
        """Its attributes as JSON data. Like any serialised result, it holds no system prompt."""
        return fields_as_data(self)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        return dumped_by_to_dict(handler(source))

    def _repr_html_(self) -> str:
        from ._util.notebook import render

        return render(self.value, self.score, str(self.cost), self.metadata)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """A notebook saves this text beside the card. Without it, it would save the whole repr."""
        from ._util.notebook import as_plain_text

        printer.text(as_plain_text(self, self.value, self.score, str(self.cost), self.metadata))


@dataclass(frozen=True)
class Outcome(Frozen, Generic[T_co]):
    """How one item of a batch ended.

    Attributes:
        index: Its position in the input, from 0.
        prompt: The item.
        result: What the step returned, or `None` if it failed.
        error: What the step raised, or `None`.
        cost: What the item cost, whether or not it failed.
    """

    index: int
    prompt: Any
    result: PatternResult[T_co] | None = None
    error: Exception | None = None
    _: KW_ONLY
    cost: TokenUsage = field(default_factory=TokenUsage)

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str):  # Deeper parts may be large, and shared by all items.
            self._set("prompt", with_private(self.prompt, depth=1))
        if self.error:
            with_private(self.error)

    @property
    def ok(self) -> bool:
        """Whether the step returned a result."""
        return self.error is None

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """In a notebook, an outcome that is one of many takes one short line."""
        from ._util.notebook import describe_outcome

        is_nested = getattr(printer, "indentation", 0) > 0
        printer.text(f"<{describe_outcome(self, 80)}>" if is_nested else repr(self))

    def to_record(self) -> dict[str, Any]:
        """A flat dict of JSON data, for `pandas.DataFrame` or JSON Lines.

        Its keys are `index`, `prompt`, `value`, `score`, `error`, `error_type`, `llm_calls`,
        `input_tokens`, `output_tokens` and `usd`. An item that is a vote or a cascade also has
        `answer`, which is what was voted for, and `tied`. If it failed, `answer` is `None`, and
        `tied` is `True` if a tie was the cause, and otherwise `None`.
        """
        result, error, cost = self.result, self.error, self.cost
        record = {
            "index": self.index,
            "prompt": jsonable(self.prompt, keep_private=False),
            "value": public_data(result.value) if result else None,
            "score": result.score if result else None,
            "error": None if error is None else str(error),
            "error_type": None if error is None else type(error).__name__,
            "llm_calls": cost.llm_calls,
            "input_tokens": cost.input_tokens,
            "output_tokens": cost.output_tokens,
            "usd": None if cost.usd is None else float(cost.usd),
        }
        if result and "tie_count" in result.metadata:
            answer, ties = result.metadata.get("answer"), result.metadata["tie_count"]
            record.update(answer=_as_cell(answer), tied=ties > 1)
        elif _is_vote(getattr(error, "partial", None)):
            is_tie = getattr(error, "metadata", {}).get("no_winner") == "tie"
            record.update(answer=None, tied=is_tie or None)
        return record


def _as_cell(answer: object) -> Any:
    """JSON data would make text of the `Decimal` that `final_number` gives."""
    if isinstance(answer, Decimal) and answer.is_finite():
        return int(answer) if answer == answer.to_integral_value() else float(answer)
    return jsonable(answer)


def _is_vote(work: object) -> bool:
    """Whether an error's `partial` is a vote, or the votes of a cascade's tiers."""
    last = work[-1] if isinstance(work, tuple) and work else work
    return isinstance(last, PatternResult) and "tie_count" in last.metadata


@dataclass(frozen=True)
class ToolCall(Frozen):
    """A model's request to run a tool.

    Attributes:
        id: Pairs the call with its result.
        name: The tool's name.
        arguments: The decoded arguments.
        invalid_arguments: What the model sent, if it was not a JSON object. `arguments` is
            then empty, and the tool must not be run.
        echo: Fields that the vendor wants back on this call in the next turn.
    """

    id: str
    name: str
    arguments: Mapping[str, Any]
    _: KW_ONLY
    invalid_arguments: str | None = None
    echo: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._set("arguments", read_only(self.arguments))
        self._set("echo", read_only(self.echo))


@dataclass(frozen=True)
class LLMResponse(Frozen):
    """One reply from a provider.

    Attributes:
        content: The text.
        tool_calls: The tools that the model asked for.
        finish_reason: `"length"` or `"max_tokens"` marks a reply that was cut short.
        usage: The vendor's token counts, as `prompt_tokens` and `completion_tokens` or as
            `input_tokens` and `output_tokens`. Without them the call's cost is unconfirmed.
        raw: The vendor's own reply, if the provider kept it. Left out of `==`.
        reasoning: The model's thinking, where the vendor shows it.
        echo: Fields that the vendor wants back on this message in the next turn, such as
            signed thinking blocks. `assistant_message(response)` includes them.
        logprobs: If the settings asked for them, a dict for each token of the text, with `token`,
            `logprob` and `top_logprobs`.
    """

    content: str
    tool_calls: Sequence[ToolCall] = ()
    finish_reason: str = "stop"
    usage: Mapping[str, Any] = field(default_factory=dict)
    raw: Any = field(default=None, repr=False, compare=False)
    _: KW_ONLY
    reasoning: str = ""
    echo: Mapping[str, Any] = field(default_factory=dict)
    logprobs: Sequence[Mapping[str, Any]] = field(default=(), repr=False)
    # What an embedding model gave, in place of text.
    _vectors: Sequence[Sequence[float]] = field(default=(), repr=False)
    # Its entry in a journal, under which the tools that it asks for are recorded.
    _record: Any = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_type("content", self.content, str, optional=False)
        usage = read_only(self.usage or {})
        try:
            counts = read_usage(usage)
        except ValueError:
            counts = Counts()  # Counts that cannot be true are no report: the cost is unconfirmed.
        calls, echo = tuple(self.tool_calls), read_only(self.echo)
        vars(self).update(tool_calls=calls, usage=usage, echo=echo, _counts=counts)
        self._set("logprobs", tuple(self.logprobs))

    if TYPE_CHECKING:

        @property
        def _counts(self) -> Counts: ...

    @property
    def input_tokens(self) -> int:
        """Prompt tokens, cached ones included."""
        return self._counts.input

    @property
    def output_tokens(self) -> int:
        """Reply tokens, reasoning included."""
        return self._counts.output

    @property
    def total_tokens(self) -> int:
        """Input plus output tokens."""
        return self.input_tokens + self.output_tokens

    @property
    def has_tool_calls(self) -> bool:
        """Whether the model asked for a tool."""
        return bool(self.tool_calls)

    @property
    def was_truncated(self) -> bool:
        """Whether the reply stopped at a token limit before it was finished."""
        return self.finish_reason in ("length", "max_tokens")


@dataclass(frozen=True)
class Tool(Frozen):
    """A function that a model may call, described by hand. Typed functions need no `Tool`.

    Attributes:
        name: Up to 64 letters, digits, underscores or dashes.
        description: Tells the model when to use it.
        parameters: A JSON Schema for the arguments object.
        execute: A sync or async function, given the arguments by keyword.
        timeout: Seconds allowed for one call, or `None` for no limit.
        idempotent: Whether it is safe to run twice. If not, a call that may have run, as after a
            timeout or a crash, is not made again.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]
    execute: Callable[..., Any]
    timeout: float | None = 30.0
    _: KW_ONLY
    idempotent: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise ValueError(
                f"{self.name!r} cannot name a tool. Vendors take 1 to 64 letters, digits, "
                "underscores or dashes; set another with name=."
            )
        check_type("parameters", self.parameters, Mapping, optional=False)
        check_callable("execute", self.execute, optional=False)
        check_number("timeout", self.timeout, optional=True, exclusive=True)
        self._set("parameters", read_only(plain(self.parameters)))

    def to_schema(self) -> dict[str, Any]:
        """The tool as a plain dict, in the OpenAI request format."""
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": plain(self.parameters),
        }
        return {"type": "function", "function": function}
