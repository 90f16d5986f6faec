"""Ask several times, and vote."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from .._checks import check_callable, check_int
from ..cost import BudgetLike
from ..engine.messages import to_messages
from ..engine.retry import RetryConfig
from ..engine.run import PatternRun
from ..engine.tasks import run_branches
from ..errors import BudgetExhaustedError, ConsensusFailedError, LLMError, PatternError
from ..observability import TraceCallback
from ..provider import LLMProvider
from ..types import PatternResult, Prompt, TerminationReason, VotingStrategy
from ._steps import Step, bind_step
from ._vote import Ballot, default_key, hashable, tally

if TYPE_CHECKING:
    import typing_extensions

    T = typing_extensions.TypeVar("T", default=str)
else:
    T = TypeVar("T")

MAX_SAMPLES = 100_000


async def consensus(
    provider: LLMProvider,
    prompt: Prompt,
    *,
    num_samples: int = 5,
    strategy: VotingStrategy | str = "majority",
    key: Callable[[T], object] | None = None,
    sampler: Step[T] | None = None,
    temperature: float | None = 0.9,
    max_concurrency: int = 5,
    system: str | None = None,
    max_tokens: int | None = None,
    max_cost: BudgetLike | None = None,
    retry: RetryConfig | None = None,
    trace: TraceCallback | None = None,
) -> PatternResult[T]:
    """Ask the same question several times and return the commonest answer.

    Makes at most `num_samples` calls, plus retries. A tie goes to the lowest-numbered sample.
    Empty and truncated samples abstain. If the provider fails on some samples, the vote stands
    while more than half of those launched were answered; an abstention is an answer.

    Args:
        provider: Takes the calls.
        prompt: Text, or a list of messages.
        num_samples: How many samples to draw, up to 100,000.
        strategy: `"majority"`, or `"unanimous"`, for which every sample must vote alike.
        key: Gives what a sample is voted on, or `None` to abstain. The default ignores case,
            spacing, surrounding markup and a final full stop.
        sampler: A step that draws each sample. One that raises `PatternError` abstains.
        temperature: For each sample.
        max_concurrency: The most samples drawn at once.
        system: A system message to put first.
        max_tokens: The output limit of each call. `None` is the provider's default.
        max_cost: A ceiling on everything spent inside.
        retry: `None` means the enclosing Kit's, else `DEFAULT_RETRY`.
        trace: Hears every event inside.

    Returns:
        The first sample of the winning group, scored by that group's share of the answered
            samples. Its metadata holds `answer` (the winning key), `votes`, `samples`,
            `agreement_ratio`, `unique_responses`, `tie_count` (1 is no tie), `failed_samples`
            and `termination_reason`.

    Raises:
        BudgetExhaustedError: The budget ran out. `partial` holds the vote so far.
        ConsensusFailedError: No sample voted, too many failed, or it was not unanimous.
        LLMError: The provider failed on every sample.
    """
    check_int("num_samples", num_samples)
    if num_samples > MAX_SAMPLES:
        raise ValueError(f"num_samples must be at most {MAX_SAMPLES:,}, not {num_samples:,}.")
    check_int("max_concurrency", max_concurrency)
    check_callable("key", key)
    if strategy not in tuple(VotingStrategy):
        raise ValueError(f'strategy must be "majority" or "unanimous", not {strategy!r}.')
    messages = to_messages(prompt, system)
    run = PatternRun(
        "consensus",
        provider,
        system=system,
        max_tokens=max_tokens,
        temperature=temperature,
        max_cost=max_cost,
        retry=retry,
        trace=trace,
    )
    step = sampler and bind_step("sampler", sampler, run.step_options)

    async def draw() -> Any:
        return (await step(provider, prompt)).value if step else await run.text(provider, messages)

    poll = _Poll(run, key or default_key, num_samples, strategy == VotingStrategy.UNANIMOUS)
    async with run:
        run.partial = lambda: poll.result(TerminationReason.INTERRUPTED)
        await poll.sample(draw, num_samples, max_concurrency)
        poll.check()
        return poll.result(TerminationReason.NATURAL)


class _Poll:
    """The samples of one vote, by number: a ballot, the provider's error, or `None` as yet."""

    def __init__(
        self, run: PatternRun, key: Callable[[Any], object], most: int, unanimous: bool
    ) -> None:
        self._run, self._key, self._unanimous = run, key, unanimous
        self._fatal_failures = 1 if unanimous else (most + 1) // 2
        self._failures = 0
        self._samples: list[Ballot | LLMError | None] = []

    @property
    def ballots(self) -> list[Ballot]:
        return [each for each in self._samples if isinstance(each, Ballot)]

    async def sample(
        self, draw: Callable[[], Awaitable[Any]], count: int, max_concurrency: int
    ) -> None:
        await run_branches([lambda: self._cast(draw)] * count, max_concurrency, self._samples)

    async def _cast(self, draw: Callable[[], Awaitable[Any]]) -> Ballot | LLMError | None:
        if self._failures >= self._fatal_failures:
            return None  # The vote is already lost, so more samples would be wasted.
        try:
            value = await draw()
        except BudgetExhaustedError:
            raise
        except PatternError as error:
            return Ballot(error.partial, None)
        except LLMError as error:
            self._failures += 1
            return error
        empty = isinstance(value, str) and not value.strip()
        return Ballot(value, None if empty else hashable(self._key(value)))

    def check(self) -> None:
        """Raise unless the vote stands."""
        errors = [each for each in self._samples if isinstance(each, LLMError)]
        ballots = self.ballots
        count = tally(ballots)
        if not ballots:
            raise errors[0]
        if errors and (self._unanimous or len(errors) >= min(len(ballots), self._fatal_failures)):
            raise ConsensusFailedError(
                f"The provider failed on {len(errors)} of {len(errors) + len(ballots)} samples, "
                f"too many for the vote to stand. The first failure: {errors[0]}"
            ) from errors[0]
        if count.winner is None:
            raise ConsensusFailedError(
                f"All {len(ballots)} samples abstained: they were empty, cut at max_tokens, or "
                "had no key. Raise max_tokens, or ask for the form that key reads."
            )
        if self._unanimous and count.share < 1:
            raise ConsensusFailedError(
                f"Only {count.votes[count.winner.key]} of {len(ballots)} samples agreed. "
                'Use strategy="majority" to accept that.'
            )

    def result(self, reason: TerminationReason) -> PatternResult[Any]:
        ballots = self.ballots
        count = tally(ballots)
        return self._run.result(
            count.winner.value if count.winner else None,
            count.share,
            reason,
            **count.metadata(),
            samples=tuple(ballot.value for ballot in ballots),
            failed_samples=self._failures,
        )
