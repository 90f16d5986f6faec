"""Finding the cheapest cascade that can be shown to agree with the strong model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack, cast

from .._request import SharedText
from .._resume import prepare_providers
from .._util.checks import check_callable, check_int, check_many, check_number
from ..engine.provider_info import read_providers
from ..engine.scope import changed_defaults
from ..observability import logger
from ..patterns._binding import Step
from ..patterns._cascade_plan import CascadePlan, percent
from ..patterns._run import CommonOptions, PatternRun, lists_options
from ..patterns._steps import T
from ..patterns.batch import batch
from ..patterns.batch._runner import Prompts
from ..patterns.structured import NO_SCHEMA, Schema
from ..provider import LLMProvider
from ..types import PatternResult
from ._pilot import Outcomes, choose, read_all, read_table, refuse_table_arguments, run_pilot


@lists_options
async def tune_cascade(
    providers: Sequence[LLMProvider],
    prompts: Prompts | Any,
    template: str | None = None,
    *,
    labels: Iterable[object] | Mapping[Any, str] | None = None,
    key: Callable[[T], object] | None = None,
    schema: Schema[T] | None = NO_SCHEMA,
    agreement: float = 0.95,
    confidence: float = 0.95,
    pilot: int = 300,
    seed: int = 0,
    item_id: Callable[[Any], object] | None = None,
    temperature: float | None = 0.9,
    **options: Unpack[CommonOptions],
) -> PatternResult[CascadePlan]:
    """Find the cheapest plan for `cascade` whose answers can be shown to match the strong model's.

    It needs no right answers. For each pilot item, it makes one strong call and three cheap ones,
    and five more if those leave a vote open. Under the job's journal, the job replays them.

    It tests ever cheaper plans in a fixed order with a binomial test, and stops at the first plan
    that fails. A failed item or an unreadable strong answer counts as a disagreement. If no plan
    that passed is cheaper than the strong model, the plan uses only the strong model.

    Args:
        providers: The cheap model and the strong one. Both need a known price.
        prompts: The job's table or items, or others like them. They are read to their end.
        template: For a table, as in `map_rows`.
        labels: For a table, as in `map_rows`. Give `map_rows` the same ones with the plan.
        key: Gives what answers must agree on, or `None` to abstain, as in `consensus`. If a schema
            has free text, give this function and `cascade` a key such as `json_field("team")`.
        schema: A type or a JSON Schema for every answer, as in `consensus`.
        agreement: The least share of answers that must match the strong model's.
        confidence: How sure that must be.
        pilot: How many items to take: the first, and others at random. A larger pilot can certify
            a cheaper plan. At the defaults, trying the cheap model on every item needs 59.
        seed: Decides which items are taken.
        item_id: As in `batch`.
        temperature: For every call.
        **options: `system`, `max_tokens`, `settings`, `max_cost`, `retry` and `trace`.

    Returns:
        A `CascadePlan`. Its metadata holds `outcomes` (the pilot's), `failed` (how many of those
            failed), `unread` (strong replies with no answer in them) and `termination_reason`.

    Raises:
        ExecutionKitError: As from `batch`, with the pilot's finished outcomes in `partial`.
        PatternError: No answer could be read in the strong model's replies.
        ValueError: The pilot is too small to certify anything, or a price is unknown.
    """
    from ..patterns._plan_conditions import conditions_of
    from ._cascade_pilot import CascadePilot
    from ._rungs import choose_rung

    _check_arguments(providers, agreement, confidence)
    shared = SharedText()
    if template is None:
        refuse_table_arguments(prompts, labels=labels)
    else:
        arguments = {"labels": labels, "schema": schema, "system": options.get("system")}
        job, prompts = read_table(prompts, template, None, {"may_merge": False}, **arguments)
        shared = SharedText(job.template.shared_start)
        if job.labels:  # The plan records the system prompt, and so is held to these labels.
            key = key or cast("Any", job.labels.key)
            options["system"] = job.labels.add_to_system(options.get("system"))
    check_many("prompts", prompts)
    check_int("pilot", pilot, 0)
    check_int("seed", seed, 0)
    check_callable("item_id", item_id)
    run = PatternRun("tune_cascade", *providers, temperature=temperature, **options)
    sampler = CascadePilot(key, schema)
    run_batch: Step[Outcomes] = run.step(partial(batch, step=sampler.step, item_id=item_id))
    items = await read_all(prompts)
    _check_size(pilot, len(items), agreement, confidence)
    indexes = choose(len(items), pilot, seed)
    async with run:
        await _require_prices(providers)
        conditions = conditions_of(run, providers, key, schema)
        with changed_defaults(shared=shared):
            outcomes = await run_pilot(run_batch(providers, [items[n] for n in indexes]), indexes)
        run.partial = lambda: outcomes
        finished = [each.result.value for each in outcomes if each.result]
        errors = [each.error for each in outcomes if each.error]
        if not sampler.read:
            raise sampler.nothing_read_error() if finished else errors[0]
        _warn_of_gaps(errors, sampler.unread, len(outcomes), agreement)
        _warn_if_none_agree([each.cheap for each in finished])
        (share, rule), cost = choose_rung(finished, len(errors), agreement, confidence)
        plan = CascadePlan(
            share=share,
            **rule._asdict(),
            agreement=agreement,
            confidence=confidence,
            pilot=len(outcomes),
            relative_cost=cost,
            **conditions,
        )
        return run.result(plan, outcomes=outcomes, failed=len(errors), unread=sampler.unread)


def _check_arguments(providers: object, agreement: float, confidence: float) -> None:
    if not isinstance(providers, list | tuple):
        raise TypeError(f"providers must be [cheap, strong], not {type(providers).__name__}.")
    if len(providers) != 2:
        raise ValueError(f"providers must be two, as in [cheap, strong], not {len(providers)}.")
    for name, share in ("agreement", agreement), ("confidence", confidence):
        check_number(name, share, 0, 1, exclusive=True)
        if share == 1:
            raise ValueError(f"No pilot can show {name}=1. Use a value below 1, such as 0.99.")


def _check_size(pilot: int, items: int, agreement: float, confidence: float) -> None:
    from ._rungs import RUNGS, least_pilot

    least, whole = (least_pilot(agreement, confidence, q) for q in (RUNGS[0].share, 1))
    size, remedy = (items, "Give more prompts") if items < pilot else (pilot, "Raise pilot")
    target = f"{percent(agreement)} agreement with {percent(confidence)} confidence"
    if size < least:
        raise ValueError(
            f"A pilot of {size:,} cannot certify {target}. That takes at least {least:,} items, "
            f"and {whole:,} for a plan that tries the cheap model on every item. {remedy}, or "
            "lower agreement."
        )
    if size < whole:
        logger.warning(
            "A pilot of %d can certify %s only for a plan that tries the cheap model on some of "
            "the items. For all of them, it takes at least %d. %s.",
            *(size, target, whole, remedy),
        )


async def _require_prices(providers: Sequence[LLMProvider]) -> None:
    infos = [info for each in providers for info in read_providers(each)]
    await prepare_providers(infos)
    for info in infos:
        if info.state.pricing is None:
            raise ValueError(
                f"No price is known for {info.name}, so the cheapest plan cannot be found. Give "
                "the provider price=Price(input, output), in dollars per million tokens. For a "
                "model that costs nothing, that is Price(0, 0)."
            )


def _warn_if_none_agree(samples: Sequence[Sequence[object]]) -> None:
    read = [[answer for answer in each if answer is not None] for each in samples]
    if (apart := sum(1 < len(each) == len(set(each)) for each in read)) > len(read) / 2:
        logger.warning(
            "On %d of the pilot's %d items, no two cheap samples agreed, so little can be saved. "
            "If the answers hold free text, pass a key that reads only what must agree.",
            *(apart, len(read)),
        )


def _warn_of_gaps(errors: Sequence[Exception], unread: int, count: int, agreement: float) -> None:
    if errors:
        logger.warning(
            "%d of the pilot's %d items failed. They count as disagreements, so the plan may cost "
            "more than it need. The first error: %s",
            *(len(errors), count, errors[0]),
        )
    if unread > (1 - agreement) * count / 2:
        logger.warning(
            "No answer was read in %d of the strong model's %d replies. They count as "
            "disagreements, so the plan may cost more than it need. Check the key and max_tokens.",
            *(unread, count),
        )
