"""Ask for JSON, check it, and have the model repair it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Final, Protocol, TypeAlias, TypeVar, Unpack

from .._parsing.output_schema import OutputSchema
from .._parsing.repair import CORRECT_THE_JSON, REJECTED, Repair, ask_until_valid
from .._request import SharedText
from .._util.callbacks import call_inline
from .._util.checks import check_callable, check_int
from ..engine.call import run_call
from ..engine.deltas import TypedOutput, private_calls
from ..engine.messages import assistant_message, user_message
from ..engine.provider_info import ProviderInfo
from ..engine.scope import CONTEXT, changed_defaults
from ..engine.stages import Order
from ..errors import MaxIterationsError
from ..provider import LLMProvider
from ..types import PatternResult, Prompt, TerminationReason
from ..vendor_batches.suspension import may_run_again
from ._run import CommonOptions, PatternRun, lists_options, whole_text

if TYPE_CHECKING:
    import typing_extensions
    from typing_extensions import TypeForm

    T = typing_extensions.TypeVar("T", default=Any)
else:
    T, TypeForm = TypeVar("T"), type
T_co = TypeVar("T_co", covariant=True)


class _Union(Protocol[T_co]):
    """`A | B`. Beside other choices, mypy reads that as a value and would infer `A` alone."""

    @property
    def __args__(self) -> tuple[T_co, ...]: ...


class _JsonSchema(Protocol[T_co]):
    """A mapping. Its value's type is `Any`, which is taken from what `__reduce__` returns."""

    def items(self) -> Iterable[tuple[str, object]]: ...

    def __reduce__(self) -> str | tuple[T_co, ...]: ...


Schema: TypeAlias = "TypeForm[T] | _Union[T] | _JsonSchema[T]"
NO_SCHEMA: Final[None] = None  # Pyright would take a plain `None` for the type of the value.


@may_run_again
@lists_options
async def structured(
    provider: LLMProvider,
    prompt: Prompt,
    schema: Schema[T] | None = NO_SCHEMA,
    *,
    validator: Callable[[T], object] | None = None,
    max_retries: int = 3,
    temperature: float | None = 0.0,
    **options: Unpack[CommonOptions],
) -> PatternResult[T]:
    """Ask for a value that fits a schema. What is wrong with a reply goes back to the model.

    Makes at most `max_retries + 1` calls, plus retries. The schema goes in the prompt, and to
    the provider's constrained output if it has one. Every reply is validated either way.

    Args:
        provider: Takes the calls.
        prompt: Text, or a list of messages.
        schema: A Pydantic model, any other type that pydantic takes, or a JSON Schema as a
            dict. With `None`, any JSON will do. In a JSON Schema, `$ref` never fetches anything,
            and these formats are checked: `date`, `time`, `date-time`, `duration`, `email`,
            `hostname`, `uri`, `uuid`, `ipv4` and `ipv6`.
        validator: A sync or async check of a value that fits the schema. It accepts with `None`,
            `True` or `""`. It rejects with `False`, a message for the model, or `ValueError`.
        max_retries: The most repairs to ask for.
        temperature: For each call.
        **options: `system`, `max_tokens`, `settings`, `max_cost`, `retry` and `trace`.

    Returns:
        An instance of `schema` if that is a type, else the parsed JSON. Its metadata holds
            `parse_attempts`, `repair_attempts`, `validated` (a schema or validator checked it)
            and `termination_reason`.

    Raises:
        BudgetExhaustedError: The budget ran out. `partial` holds the last rejected reply.
        LLMError: The provider failed.
        MaxIterationsError: No reply was accepted. `partial` holds the last, and `metadata` has
            all the `replies` and their `problems`.
        PatternError: A reply was cut at `max_tokens`, and is never repaired. `partial` holds it.
    """
    check_callable("validator", validator)
    check_int("max_retries", max_retries, 0)
    run = PatternRun("structured", provider, temperature=temperature, **options)
    output = OutputSchema(schema, constrained=ProviderInfo(provider).supports_schema)
    task = _with_instruction(run.messages(prompt), output.instruction)
    replies: list[str] = []

    async def ask(repairs: Sequence[Repair]) -> str:
        messages = task.copy()
        for repair in repairs:
            messages += [assistant_message(repair.reply), user_message(repair.request)]
        typed = TypedOutput(output.is_wrapped, shows_text=True)
        with _sharing_schema(output):
            call = run._call(provider, messages, {**output.options}, typed_output=typed)
            reply = await run_call(call)
        replies.append(reply.content)
        return whole_text(reply)

    async with run:
        run.partial = lambda: replies[-1] if replies else None
        reading = await ask_until_valid(
            ask, partial(_read, output, validator), max_retries, CORRECT_THE_JSON
        )
        attempts = {"parse_attempts": len(replies), "repair_attempts": len(replies) - 1}
        if reading.is_valid:
            checked = {**attempts, "validated": schema is not None or validator is not None}
            return run.result(reading.value, None, TerminationReason.NATURAL, **checked)
        raise MaxIterationsError(
            f"No reply was accepted, out of {len(replies)}. Raise max_retries, simplify the "
            f"schema, or use a stronger model. The last problem: {reading.problems[-1]}",
            metadata={**attempts, "replies": tuple(replies), "problems": reading.problems},
        )


def _sharing_schema(output: OutputSchema) -> contextlib.AbstractContextManager[None]:
    """In a batch, the instruction is sent before the item's own text, so that it can be cached."""
    if Order.BATCH_ITEM not in (context := CONTEXT.get()).stages:
        return contextlib.nullcontext()
    start, ends, _ = context.defaults.shared
    schema = output.in_words if output.options else ""
    return changed_defaults(shared=SharedText(start, (*ends, output.instruction), schema))


def _with_instruction(messages: list[dict[str, Any]], instruction: str) -> list[dict[str, Any]]:
    # Some chat templates refuse two user messages in a row.
    *earlier, last = messages
    if last["role"] != "user":
        return [*messages, user_message(instruction)]
    content = last.get("content") or ""
    if isinstance(content, str):
        return [*earlier, {**last, "content": f"{content}\n\n{instruction}"}]
    return [*earlier, {**last, "content": [*content, {"type": "text", "text": instruction}]}]


async def _read(output: OutputSchema, validator: Callable[[Any], object] | None, text: str) -> Any:
    """The value in a reply. Raises `ValueError`, in words for the model, if it is not accepted."""
    value = output.read(text)
    with private_calls():
        verdict = await call_inline(validator, value) if validator else None
    if verdict is not None and not isinstance(verdict, bool | str):
        raise TypeError(
            f"validator returned {verdict!r:.80}. It must accept with None or True, "
            "or reject with False or a message."
        )
    if verdict not in (None, True, ""):
        raise ValueError(verdict or REJECTED)
    return value
