"""Ask several times, and vote."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from typing import Literal, NamedTuple, Unpack

from .._util.checks import check_int, check_number
from ..engine.scope import CONTEXT
from ..provider import LLMProvider
from ..types import PatternResult, Prompt, TerminationReason, VotingStrategy
from ..vendor_batches.suspension import may_run_again
from ._binding import Step
from ._run import CommonOptions, PatternRun, lists_options
from ._steps import MAX_SAMPLES, Draw, T, make_draw
from ._voting import Vote, key_for, tally, with_schema
from .batch._calls import item_in
from .structured import NO_SCHEMA, Schema


@may_run_again
@lists_options
async def consensus(
    provider: LLMProvider,
    prompt: Prompt,
    *,
    num_samples: int = 5,
    strategy: VotingStrategy | Literal["majority", "unanimous"] = "majority",
    key: Callable[[T], object] | None = None,
    confidence: float | None = None,
    min_agreement: float | None = None,
    schema: Schema[T] | None = NO_SCHEMA,
    sampler: Step[T] | None = None,
    temperature: float | None = 0.9,
    max_concurrency: int = 5,
    **options: Unpack[CommonOptions],
) -> PatternResult[T]:
    """Ask the same question several times and return the commonest answer.

    Makes at most `num_samples` calls, plus retries. The winner needs more votes than any other
    answer, and more than there are abstentions. It does not need more than half of the votes.
    Empty and truncated samples abstain. Samples on which the provider fails are not counted, and
    the vote fails if half or more are lost in that way. With a `seed`, sample n gets `seed + n`.

    Args:
        provider: Takes the calls.
        prompt: Text, or a list of messages.
        schema: A type or a JSON Schema. Each sample is then drawn by `structured`, which may ask
            for up to three repairs.
        num_samples: How many samples to draw, up to 100,000. When `confidence` is set, this is
            the maximum.
        strategy: With `"majority"`, the commonest answer wins, even with two votes of five. With
            `"unanimous"`, every sample must give the same answer.
        key: Gives what a sample is voted on, or `None` to abstain. The default ignores case,
            spacing, surrounding markup and a final full stop. With a schema, it is the whole value.
        confidence: Stop early when P(Beta(a + 1, b + 1) > 1/2) reaches this value, where `a` and
            `b` are the top two counts. Also stop when the samples left cannot change the leader,
            which is the only rule at 1.0. Each round draws the fewest samples that could end the
            vote.
        min_agreement: The least share that the winner needs, of the samples that voted or
            abstained. Use 0.51 to demand more than half. With 0, the leader always wins, and a tie
            goes to the lowest-numbered sample.
        sampler: A step that draws each sample. One that raises `PatternError` abstains.
        temperature: For each sample. At 0, samples tend to agree even when they are wrong.
        max_concurrency: The most samples drawn at once.
        **options: `system`, `max_tokens`, `settings`, `max_cost`, `retry` and `trace`.

    Returns:
        The first sample of the winning group, scored by that group's share of the answered
            samples. Its metadata holds `answer` (the winning key), `votes`, `samples`,
            `agreement_ratio`, `unique_responses`, `tie_count` (1 is no tie), `failed_samples`
            and `termination_reason`.

    Raises:
        BudgetExhaustedError: The budget ran out. `partial` holds the vote so far.
        ConsensusFailedError: It was a tie, too many samples abstained or failed, or too few
            agreed. `partial` holds the vote.
        LLMError: The provider failed on every sample.
    """
    check_int("num_samples", num_samples, 1, MAX_SAMPLES)
    check_number("confidence", confidence, 0, 1, optional=True, exclusive=True)
    check_number("min_agreement", min_agreement, 0, 1, optional=True)
    check_int("max_concurrency", max_concurrency)
    if strategy not in tuple(VotingStrategy):
        raise ValueError(f'strategy must be "majority" or "unanimous", not {strategy!r}.')
    unanimous = strategy == VotingStrategy.UNANIMOUS
    if unanimous and confidence is not None:
        raise ValueError("A unanimous vote needs every sample. Drop confidence, or the strategy.")
    run = PatternRun("consensus", provider, temperature=temperature, **options)
    draw = make_draw(run, provider, prompt, with_schema(sampler, schema))
    vote = Vote(key_for(key, schema), num_samples, unanimous=unanimous, min_agreement=min_agreement)
    async with run:
        run.partial = lambda: vote.result(run, TerminationReason.INTERRUPTED)
        if confidence is None:
            await vote.sample([draw] * num_samples, max_concurrency)
            reason = TerminationReason.NATURAL
        else:
            reason = await _sample_in_waves(vote, draw, confidence, max_concurrency)
        if not vote.ballots and vote.cast[0] and vote.cast[0].sample.error:
            raise vote.cast[0].sample.error
        if min_agreement == 0 or item_in(CONTEXT.get()):  # A batch goes on after an item's tie.
            vote.warn_if_none_agree()
        vote.check()
        return vote.result(run, reason)


async def _sample_in_waves(
    vote: Vote, draw: Draw, confidence: float, max_concurrency: int
) -> TerminationReason:
    while True:
        ballots = vote.ballots
        count = tally(ballots)
        first, second, *_ = (*sorted(count.votes.values(), reverse=True), 0, 0)
        abstained = 0 if vote.min_agreement == 0 else count.abstained
        least = vote.min_agreement or 0
        standing = _Standing(
            first, second, abstained, len(ballots), vote.failed, vote.remaining, least
        )
        if reason := standing.reason_to_stop(confidence):
            return reason
        # A provider that failed on the whole first wave is down, and is not asked again.
        if not vote.remaining or (vote.failed and not ballots) or standing.is_hopeless:
            return TerminationReason.NATURAL
        await vote.sample([draw] * standing.next_wave(confidence), max_concurrency)


class _Standing(NamedTuple):
    """Where a vote stands."""

    first: float  # The votes for the leading answer.
    second: float
    abstained: float  # The leader needs more votes than this.
    answered: int
    failed: float
    remaining: int
    min_agreement: float

    @property
    def is_hopeless(self) -> bool:
        """Whether even all the samples left could not make the leader win."""
        best = (self.first + self.remaining) / (self.answered + self.remaining)
        return best < self.min_agreement or self.first + self.remaining <= self.abstained

    def reason_to_stop(self, confidence: float) -> TerminationReason | None:
        """Why the vote can stop now, if it can."""
        lead = self.first - max(self.second, self.abstained)
        if lead <= 0 or self.answered <= self.failed:
            return None
        if self.first / self.answered < self.min_agreement:
            return None
        # The margin lets an exact 15/16 reach a confidence of 0.9375.
        doubt = _chance_second_is_likelier(self.first, self.second)
        if confidence < 1 and doubt <= (1 - confidence) * (1 + 1e-9):
            return TerminationReason.CONFIDENT
        return TerminationReason.DECIDED if 0 < self.remaining < lead else None

    def next_wave(self, confidence: float) -> int:
        """The fewest samples that could end the vote, by all going to the leader."""

        def ends(more: int) -> bool:
            later = self._replace(first=self.first + more, answered=self.answered + more)
            return bool(later._replace(remaining=self.remaining - more).reason_to_stop(confidence))

        return bisect.bisect_left(range(self.remaining), True, key=ends)


def _chance_second_is_likelier(first: float, second: float) -> float:
    """P(Beta(first + 1, second + 1) <= 1/2), for `first` above `second`.

    That is the chance of at most `second` heads in `first + second + 1` tosses of a fair coin.
    """
    tosses, heads = first + second + 1, second
    ways = math.lgamma(tosses + 1) - math.lgamma(heads + 1) - math.lgamma(tosses - heads + 1)
    term, total = math.exp(ways - tosses * math.log(2)), 0.0
    while term > total * 1e-17:  # The terms only shrink, and reach 0 below no heads.
        total += term
        term *= heads / (tosses - heads + 1)
        heads -= 1
    return total
