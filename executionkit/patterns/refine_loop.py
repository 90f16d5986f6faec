"""Draft, judge, and revise."""

from collections.abc import Callable
from typing import Any, Unpack

from .._util.callbacks import call_inline
from .._util.checks import check_callable, check_int, check_number
from ..engine.messages import assistant_message, user_message
from ..errors import PatternError
from ..provider import LLMProvider
from ..types import PatternResult, Prompt, TerminationReason
from ._judge import Evaluator, score_draft
from ._run import CommonOptions, PatternRun, lists_options
from ._steps import is_blank, remedy_for_empty


@lists_options
async def refine_loop(
    provider: LLMProvider,
    prompt: Prompt,
    *,
    evaluator: Evaluator | None = None,
    target_score: float = 0.9,
    max_iterations: int = 5,
    patience: int = 3,
    delta_threshold: float = 0.01,
    max_eval_chars: int | None = None,
    temperature: float | None = 0.7,
    on_checkpoint: Callable[[int, dict[str, Any]], object] | None = None,
    **options: Unpack[CommonOptions],
) -> PatternResult[str]:
    """Write a draft, score it, and revise it with the feedback. Returns the best draft.

    Writes at most `max_iterations + 1` drafts, one call each. The default judge adds one call
    for each, or two if its first score cannot be read. An empty draft is not judged: it scores 0,
    and is never returned. A revision is sent only the task, the last draft and its feedback.

    Args:
        provider: Writes the drafts, and judges them by default.
        prompt: The task: text, or a list of messages.
        evaluator: `async (text, provider)`, giving a score from 0 to 1 or a `(score, feedback)`
            pair. The default asks the model.
        target_score: Stop at this score.
        max_iterations: The most revisions after the first draft.
        patience: Stop after this many revisions in a row without a gain.
        delta_threshold: The least rise over the best score that counts as a gain.
        max_eval_chars: A longer draft raises, and is not sent to the default judge.
        temperature: For the drafts. The default judge uses 0.
        on_checkpoint: Called with each draft's number, from 0, and JSON-ready state.
        **options: `system`, `max_tokens`, `settings`, `max_cost`, `retry` and `trace`.

    Returns:
        The best draft and its score. Its metadata holds `iterations` (revisions made),
            `converged` (it reached the target or a plateau), `score_history` and
            `termination_reason`.

    Raises:
        BudgetExhaustedError: The budget ran out. `partial` holds the best draft so far, and
            `partial.metadata["drafts"]` holds every draft.
        LLMError: The provider failed.
        PatternError: A score could not be read, every draft was empty, or a draft was cut at
            `max_tokens` or was over `max_eval_chars`.
    """
    check_callable("evaluator", evaluator)
    check_number("target_score", target_score, 0, 1)
    check_int("max_iterations", max_iterations, 0)
    check_int("patience", patience)
    check_number("delta_threshold", delta_threshold, 0, 1)
    check_int("max_eval_chars", max_eval_chars, optional=True)
    check_callable("on_checkpoint", on_checkpoint)
    run = PatternRun("refine_loop", provider, temperature=temperature, **options)
    messages = task = run.messages(prompt)
    drafts: list[str] = []
    scores: list[float] = []
    async with run:
        run.partial = lambda: _so_far(run, drafts, scores)
        while True:
            drafts.append(draft := await run.text(provider, messages))
            score, feedback = 0.0, "The draft was empty."
            if not is_blank(draft):
                score, feedback = await score_draft(
                    run, provider, task, draft, evaluator, max_eval_chars
                )
            scores.append(score)
            if on_checkpoint:
                await call_inline(on_checkpoint, len(scores) - 1, _state(drafts, scores, feedback))
            if score >= target_score and not is_blank(draft):
                return _best(run, drafts, scores, TerminationReason.TARGET_REACHED)
            if _rounds_without_gain(scores, delta_threshold) >= patience:
                return _best(run, drafts, scores, TerminationReason.PLATEAU)
            if len(drafts) > max_iterations:
                return _best(run, drafts, scores, TerminationReason.MAX_ITERATIONS)
            messages = [*task, assistant_message(draft or "(nothing)"), _revise(score, feedback)]


def _revise(score: float, feedback: str) -> dict[str, Any]:
    advice = f" The reviewer's feedback:\n\n{feedback}\n\n" if feedback else " "
    return user_message(
        f"That draft scored {score * 10:g} out of 10.{advice}"
        "Write a better answer to the original task. Reply with the new answer only."
    )


def _rounds_without_gain(scores: list[float], threshold: float) -> int:
    best, rounds = scores[0], 0
    for score in scores[1:]:
        gain = round(score - best, 12)  # So that 0.11 is 0.01 above 0.10.
        rounds = 0 if gain > 0 and gain >= threshold else rounds + 1
        best = max(best, score)
    return rounds


def _best_index(drafts: list[str], scores: list[float]) -> int:
    return max(range(len(scores)), key=lambda n: (scores[n], not is_blank(drafts[n])), default=0)


def _best(
    run: PatternRun,
    drafts: list[str],
    scores: list[float],
    reason: TerminationReason,
    /,
    **more: Any,
) -> PatternResult[str]:
    best = _best_index(drafts, scores)
    if is_blank(drafts[best]) and reason is not TerminationReason.INTERRUPTED:
        raise PatternError(f"All {len(drafts)} drafts were empty. {remedy_for_empty()}")
    return run.result(
        drafts[best],
        max(scores, default=None),
        reason,
        iterations=len(drafts) - 1,
        converged=reason in (TerminationReason.TARGET_REACHED, TerminationReason.PLATEAU),
        score_history=tuple(scores),
        **more,
    )


def _so_far(run: PatternRun, drafts: list[str], scores: list[float]) -> PatternResult[str] | None:
    if not drafts:
        return None
    # The last draft is paid for, even if it was never scored.
    return _best(run, drafts, scores, TerminationReason.INTERRUPTED, drafts=tuple(drafts))


def _state(drafts: list[str], scores: list[float], feedback: str) -> dict[str, Any]:
    return {
        "draft": drafts[-1],
        "score": scores[-1],
        "feedback": feedback,
        "best_draft": drafts[_best_index(drafts, scores)],
        "best_score": max(scores),
        "score_history": list(scores),
    }
