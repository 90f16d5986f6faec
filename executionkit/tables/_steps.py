"""The step that answers a row's prompt: with text, a label, a schema's value or a vote."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, cast

from .._request import SharedText
from ..engine.scope import changed_defaults
from ..errors import ConsensusFailedError, PatternError
from ..patterns._binding import Step, fixed_arguments, keywords_of, takes
from ..patterns._steps import as_key, as_text, is_blank
from ..patterns.complete import complete
from ..patterns.consensus import consensus
from ..patterns.structured import structured
from ..types import PatternResult
from ._fields import Fields
from ._labels import Labels

_CONFIDENCE = 0.95


def wants_key(step: Step[Any] | None) -> bool:
    """Whether a step holds a vote, and was not told what to vote on. A plan has its own key."""
    is_told = fixed_arguments(step).keys() & {"key", "plan"}
    return step is not None and "key" in keywords_of(step)[0] and not is_told


def text_step(step: Step[Any] | None) -> Step[Any]:
    step = step or complete
    return _wrap(step, partial(_text_of, step))


def label_step(step: Step[Any] | None, labels: Labels) -> Step[Any]:
    if step is None:
        return labels.make_step()  # type: ignore[no-any-return]
    if plan := (fixed := fixed_arguments(step)).get("plan"):
        # Its guarantee holds for the prompts and the key that it was tuned on, so both are kept.
        planned = partial(step, key=labels.key) if plan.key and "key" not in fixed else step
        if labels.are_listed_in(plan.system):
            planned = _with_labels_in_system(planned, labels)
        return _wrap(planned, lambda done: labels.read(_answer_of(planned, done)))
    keyed = partial(step, key=labels.find) if wants_key(step) else step
    return _wrap(keyed, lambda done: labels.read(_answer_of(step, done)), labels.add_instruction)


def _with_labels_in_system(step: Step[Any], labels: Labels) -> Step[Any]:
    async def listing(provider: Any, prompt: Any, system: Any = None, **options: Any) -> Any:
        own = system or fixed_arguments(step).get("system")
        return await step(provider, prompt, system=labels.add_to_system(own), **options)

    return _like(step, listing)


def schema_step(step: Step[Any] | None, schema: Any, fields: Fields) -> Step[Any]:
    step = step or cast("Step[Any]", structured)
    if not takes(step, "schema"):
        raise TypeError(
            "schema is passed to the step, and this one takes no schema=. Give it that "
            "parameter, or drop one of the two."
        )
    if not wants_key(step):
        return _wrap(partial(step, schema=schema), partial(_whole_value, fields))
    return _wrap(partial(step, schema=schema, key=fields.key), partial(_commonest, fields))


def vote_step(sampler: Step[Any], votes: int, fields: Fields | None, is_label: bool) -> Step[Any]:
    """An adaptive vote. Without fields or labels, it is on the normalized text."""
    key = fields.key if fields else str if is_label else None
    vote = partial(consensus, sampler=sampler, key=key, num_samples=votes, confidence=_CONFIDENCE)

    @wraps(vote)
    async def reworded(provider: Any, prompt: Any, **options: Any) -> PatternResult[Any]:
        try:
            return await vote(provider, prompt, **options)
        except ConsensusFailedError as error:
            # Its own message advises `min_agreement`, which a table's caller cannot pass.
            if "no_winner" in error.metadata and isinstance(error.partial, PatternResult):
                _refuse_unclear_vote(error.partial)
            raise

    vars(reworded).update(keywords=vote.keywords, func=vote.func)
    return _wrap(reworded, partial(_commonest, fields) if fields else lambda done: done.value)


def with_shared_text(step: Step[Any], shared: SharedText) -> Step[Any]:
    """`step`, with the engine told which text all the rows' prompts have."""

    async def sharing(provider: Any, prompt: Any, **options: Any) -> Any:
        with changed_defaults(shared=shared):
            return await step(provider, prompt, **options)

    return _like(step, sharing) if any(shared) else step


def _text_of(step: Step[Any], result: PatternResult[Any]) -> Any:
    if is_blank(answer := _answer_of(step, result)):
        raise PatternError(
            "The reply is empty, or holds only the model's reasoning. Ask for the answer more "
            "plainly, or raise max_tokens.",
            cost=result.cost,
            partial=result,
        )
    return answer


def _answer_of(step: Step[Any], result: PatternResult[Any]) -> Any:
    """A vote that was given a key has what that key read as its answer, and not the whole reply."""
    if "key" not in fixed_arguments(step) or "answer" not in result.metadata:
        return result.value
    if result.metadata["answer"] is None:
        raise PatternError(
            f"The key read no answer in {as_text(result.value)[:200]!r}. Check the key, or ask "
            "for the form that it reads.",
            cost=result.cost,
            partial=result,
        )
    return result.metadata["answer"]


def _whole_value(fields: Fields, result: PatternResult[Any]) -> Any:
    """The value, if each of its cells can be made. A computed field is the caller's own code."""
    try:
        fields.split(result.value)
    except Exception as error:
        raise PatternError(
            f"A computed field of the schema raised {error!r:.200}. Make it allow for this answer.",
            cost=result.cost,
            partial=result,
        ) from error
    return result.value


def _commonest(fields: Fields, result: PatternResult[Any]) -> Any:
    """Of the samples that won a vote, the one whose free text was given most often."""
    # A sample that abstained is its rejected text, or `None`.
    samples = [s for s in result.metadata.get("samples", ()) if not isinstance(s, str | None)]
    _refuse_outvoted_field(fields, samples, result)
    winning = fields.key(result.value)
    winners = [each for each in samples if fields.key(each) == winning]
    counts = Counter(map(as_text, winners))
    value = max(winners, key=lambda each: counts[as_text(each)], default=result.value)
    return _whole_value(fields, dataclasses.replace(result, value=value))


def _refuse_outvoted_field(fields: Fields, samples: list[Any], result: PatternResult[Any]) -> None:
    """Samples that differ in one field split their votes, and may lose on another."""
    voted = list(map(fields.voted, samples))
    for name, cell in fields.voted(result.value).items() if voted else ():
        counts = Counter(as_key([each[name]]) for each in voted)
        if counts[as_key([cell])] < max(counts.values()):
            raise ConsensusFailedError(
                f"The vote's winner has {name}={cell!r:.60}, and more samples gave another {name}. "
                "They differ in other fields, so ask for those in a run of their own.",
                cost=result.cost,
                partial=result,
            )


def _refuse_unclear_vote(result: PatternResult[Any]) -> None:
    """Refuse a tie, and a winner with no more votes than there are samples that abstained."""
    if not (votes := result.metadata.get("votes")) or "tie_count" not in result.metadata:
        return
    unread = len(result.metadata.get("samples", ())) - sum(votes.values())
    if (ties := result.metadata["tie_count"]) > 1:
        fault = f"was a tie between {', '.join(f'{each!r:.60}' for each in list(votes)[:ties][:5])}"
    elif unread >= max(votes.values()):
        fault = f"had {max(votes.values())} for its winner, and {unread} samples with no answer"
    else:
        return
    raise ConsensusFailedError(
        f"The vote {fault}. Allow more votes, or narrow the answers: use labels, or fewer fields.",
        cost=result.cost,
        metadata={"no_winner": "tie" if ties > 1 else "abstentions"},
        partial=result,
    )


def _wrap(
    step: Step[Any],
    read: Callable[[PatternResult[Any]], Any],
    prepare: Callable[[Any], Any] = lambda prompt: prompt,
) -> Step[Any]:
    """`step`, with its prompt changed by `prepare` and its value by `read`. A vote must stand."""

    async def wrapped(provider: Any, prompt: Any, **options: Any) -> Any:
        pending = step(provider, prepare(prompt), **options)
        result = await pending if inspect.isawaitable(pending) else pending
        if not isinstance(result, PatternResult):
            return result  # The pattern that runs this step says what is wrong.
        if fixed_arguments(step).get("min_agreement") != 0:
            _refuse_unclear_vote(result)
        return dataclasses.replace(result, value=read(result))

    return _like(step, wrapped)


def _like(step: Step[Any], wrapped: Step[Any]) -> Step[Any]:
    """A pattern reads these attributes to decide which of its options a step is given."""
    vars(wrapped).update(
        __signature__=inspect.signature(step),
        keywords=getattr(step, "keywords", {}),
        func=getattr(step, "func", step),
    )
    return wrapped
