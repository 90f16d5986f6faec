"""Deciding when a loop makes room in its prompt, and what it leaves out.

Room is made seldom and in large steps, since each step loses the prefix that the vendor has cached.
Only the transcript and the counts in replies decide it, so a replayed run sends the same requests.

A journal in format 1 or 2 holds requests that were trimmed one message at a time, and never ahead
of an overflow. While a loop's replies come from such records, it asks in that way.
"""

import math
from typing import NamedTuple

from ..._attachments import text_of
from ...engine.messages import user_message
from ...engine.provider_info import read_providers
from ...errors import ContextLengthError
from ...journal import journal_in
from ...provider import LLMProvider
from ...types import LLMResponse
from .._run import PatternRun
from ._record import LoopRecord, Trimming
from ._stored import store_trimming, stored_trimmings, without_trimming
from ._summaries import SUMMARY_PREFIX, Summarizer, summary_of, to_summarize
from ._window import Cut, Message, Transcript, text_tokens

WINDOW_SHARE = 0.75  # The rest is for the reply, and for error in the estimate.
_LIMIT_SHARE = 0.9  # Of `max_history_tokens`, for the same error.
ROUNDS_PER_SUMMARY = 10
_FEWEST_MESSAGES = 8  # A step under `max_history_messages` leaves at least this many.
_SMALL_TOKENS = 1000  # Such a prompt fits any model, and is mostly the vendor's own text.
_SMALLEST_PIECE = 200


class Limits(NamedTuple):
    messages: int | None
    tokens: int | None
    summarizer: Summarizer | None


class History:
    """What one loop sends of its transcript. Sizes are those that `Transcript` estimates."""

    def __init__(
        self,
        run: PatternRun,
        provider: LLMProvider,
        record: LoopRecord,
        limits: Limits,
        tools_tokens: int,
    ) -> None:
        self._run, self._record, self._limits, self._tools = run, record, limits, tools_tokens
        self._info = info = read_providers(provider)[0]
        self._said = Transcript(record.messages, info.profile)
        self._learned_under = f"{info.name} {info.profile.context_window} {limits.tokens}"

    async def open(self) -> None:
        """Go on from the trimming that an earlier turn stored, unless everything now fits."""
        said, record = self._said, self._record
        await said.measure()
        if record.trimming == Trimming() and not record.counts["rounds"]:
            stored = stored_trimmings(said.messages[said.head :], self._learned_under)
            usable = (
                each for each in stored if not (self._limits.summarizer and each.unsummarized)
            )
            done = record.trimming = next(usable, record.trimming)
            if done.skipped or done.shortened:
                whole, limit = Cut(said.head, said.head), await self._token_limit()
                is_over = limit is not None and self._tokens(whole) > limit
                if not is_over and self._start_by_count(len(said.messages)) == said.head:
                    record.trimming = Trimming(fits=done.fits, density=done.density)
        done, journal = record.trimming, journal_in()
        done.trimmed = len(said.dropped(said.head, self._cut.start))
        may_be_old = done.is_format_2 is not False and self._limits.tokens is None
        done.is_format_2 = bool(may_be_old and journal and journal.store.has_format_2)

    async def window(self) -> list[Message]:
        """The messages to send next."""
        said = self._said
        await said.measure()
        old, limit = self._cut, await self._token_limit()
        cut = old._replace(start=max(old.start, self._start_by_count(len(said.messages))))
        if limit is not None and self._tokens(cut) > limit:
            cut = self._with_room(cut, limit)
        if cut != old:
            await self._trim(cut, limit)
        return said.window(self._cut, self._preface())

    @property
    def has_room(self) -> bool:
        """Whether `max_history_messages` lets the next request begin with this one's messages."""
        most, sent = self._limits.messages, self._count(self._cut.start, len(self._said.messages))
        return most is None or sent + 2 <= most

    @property
    def can_shrink(self) -> bool:
        return self._tokens(self._cut) > self._tokens(self._smallest)

    def note_reply(self, reply: LLMResponse, replayed_format: int | None) -> None:
        done, tokens, counts = self._done, self._tokens(self._cut), reply._counts
        before = done.is_format_2, done.density
        done.is_format_2 = self._limits.tokens is None and (replayed_format or 3) < 3
        if counts.is_complete and tokens >= _SMALL_TOKENS:
            done.density = min(max(100 * counts.input // tokens, 100), 400)
        # A later turn must know if the estimate let too much be sent, or the old way has ended.
        is_over = done.density > before[1] and counts.input > (self._limits.tokens or counts.input)
        if is_over or (before[0] and not done.is_format_2 and done.summary):
            self._store()

    def note_overflow(self) -> None:
        fits = self._tokens(self._cut) * 4 // 5
        self._done.fits = max(min(fits, self._done.fits or fits), 1)

    def too_large(self, error: ContextLengthError) -> ContextLengthError:
        """The error for a prompt that overflowed with nothing more to leave out."""
        said, done, end = self._said, self._done, len(self._said.messages)
        if not done.summary:  # A later turn need not do without what this one has left out.
            said.messages[-1] = without_trimming(said.messages[-1])
        task = 0 if said.task is None else said.between(said.task, said.task + 1)
        results = said.between(said.latest + 1, end)
        reply = 0 if said.latest == said.task else said.between(said.latest, said.latest + 1)
        fewer = "Lower max_observation_chars or max_tool_calls_per_round"
        parts = [
            (said.between(0, said.head), "the system prompt", "Shorten it"),
            (self._tools, "the tools' definitions", "Offer fewer tools"),
            (task, "the task", "Shorten it"),
            (sum(map(text_tokens, done.summary)), "the summary", "Have summarizer write less"),
            (reply, "the model's latest message", "Lower max_tokens"),
            (results, "the latest tool results", fewer),
        ]
        tokens, name, remedy = max(parts)
        share = f"{tokens * done.density // 100:,} of {self._in_tokens(self._cut):,} tokens"
        return ContextLengthError(
            f"The prompt does not fit the context window of {self._info.name}, and nothing more "
            f"can be left out. Its largest part is {name}, with about {share}. {remedy}, or use a "
            f"model with a larger window. The provider's error was: {error}",
            status=error.status,
        )

    def facts(self) -> dict[str, int]:
        done, shortened = self._done, self._said.count_shortened(self._cut)
        counts = {"messages_trimmed": done.trimmed, "results_shortened": shortened}
        return {**counts, "summarized": done.summaries}

    @property
    def _done(self) -> Trimming:
        return self._record.trimming

    @property
    def _cut(self) -> Cut:
        return Cut(self._said.head + self._done.skipped, self._said.head + self._done.shortened)

    @property
    def _smallest(self) -> Cut:
        return Cut(self._said.latest, self._said.latest)

    def _tokens(self, cut: Cut) -> int:
        return self._said.tokens(cut) + self._tools + sum(map(text_tokens, self._done.summary))

    def _in_tokens(self, cut: Cut) -> int:
        """Its size as the vendor is likely to count it."""
        return self._tokens(cut) * self._done.density // 100

    def _preface(self) -> list[Message]:
        """The message that stands for those left out. A plain limit on messages has none."""
        done = self._done
        if not (done.unsummarized and done.shortened):
            return done.summary
        texts = map(text_of, [*done.summary, self._said.removal_note(self._cut.start)])
        return [user_message("\n\n".join(texts))]

    async def _token_limit(self) -> int | None:
        said, done, tokens = self._said, self._done, (self._limits.tokens or 0) * _LIMIT_SHARE
        is_small = said.between(0, len(said.messages)) < _SMALL_TOKENS
        if not (tokens or is_small or done.is_format_2):
            tokens = WINDOW_SHARE * (await self._info.context_window() or 0)
        known = math.ceil(tokens * 100 / done.density)
        return min(filter(None, (known, done.fits)), default=None)

    def _count(self, start: int, total: int) -> int:
        said, done = self._said, self._done
        has_preface = self._limits.summarizer or done.summary or done.shortened
        before = bool(has_preface and start > said.head) + len(said.kept_before(start))
        return said.head + before + total - start

    def _start_by_count(self, total: int) -> int:
        """It depends on the transcript alone, so every turn finds the same steps."""
        said, most = self._said, self._limits.messages
        if most is None or total <= most:
            return said.head
        # Earlier turns go whole, since some vendors want a user's message first.
        task, later = said.task or 0, said.starts(said.head + 1)
        starts = [at for at in later if at >= task or said.messages[at]["role"] == "user"]
        last = starts[-1] if starts else said.head
        first = next((at for at in starts if self._count(at, total) <= most), last)
        step = 1 if self._done.is_format_2 else max(most - max(most // 2, _FEWEST_MESSAGES), 1)
        first += -(first - said.head) % step
        return next((at for at in starts if at >= first), last)

    def _with_room(self, cut: Cut, limit: int) -> Cut:
        """`room` is what older messages may take. About a third of it stays in use.

        The newest fifth stays whole. Results before that are shortened, and messages are dropped
        only if that frees too little, or if there are enough of them for a summary.
        """
        said, (start, shortened), latest = self._said, cut, self._said.latest
        least = self._tokens(self._smallest)
        room = max(limit - least, 0)
        target, starts = least + room // 3, [*said.starts(start)] or [start]
        recent = next((at for at in starts if said.between(at, latest) <= room // 5), latest)
        rounds = sum(each["role"] == "assistant" for each in said.messages[start:recent])
        if self._limits.summarizer and rounds >= ROUNDS_PER_SUMMARY:
            return Cut(recent, max(shortened, recent))
        ends = range(max(shortened, start), recent)
        shortened = next((at for at in ends if self._tokens(Cut(start, at)) <= target), recent)
        shortened = max(shortened, cut.shortened)
        if self._tokens(Cut(start, shortened)) > least + room // 2:
            start = next((i for i in starts if self._tokens(Cut(i, shortened)) <= target), latest)
        return Cut(start, max(shortened, start))

    async def _trim(self, cut: Cut, limit: int | None) -> None:
        said, done = self._said, self._done
        before = self._in_tokens(self._cut), done.trimmed, done.summaries
        if self._limits.summarizer:
            await self._summarize(self._limits.summarizer, cut.start, limit)
        else:
            done.unsummarized += len(said.dropped(self._cut.start, cut.start))
        self._move_to(cut)
        if done.shortened:
            self._store()
        payload = {
            "messages_removed": done.trimmed - before[1],
            "results_shortened": said.count_shortened(cut),
            "summaries": done.summaries - before[2],
            "tokens_before": before[0],
            "tokens_after": self._in_tokens(cut),
        }
        if payload["messages_removed"] or payload["results_shortened"]:
            await self._run._span.emit("history_trimmed", payload)

    async def _summarize(self, summarizer: Summarizer, end: int, limit: int | None) -> None:
        """In as many pieces as must be. Each is given the summary of all that went before it."""
        said, done = self._said, self._done
        while said.dropped(start := self._cut.start, end):
            most = min(filter(None, (limit, done.summarizer_fits)), default=None)
            stops = [at for at in said.starts(start + 1) if at <= end]
            stop = next(at for at in stops if said.dropped(start, at))
            fitting = (at for at in stops if not most or said.between(start, at, True) <= most)
            stop = max(stop, *fitting, start)
            new = to_summarize([said.messages[at] for at in said.dropped(start, stop)], most)
            try:
                text = await summary_of(summarizer, [*done.summary, *new])
            except ContextLengthError as error:
                tokens = sum(map(text_tokens, new))
                if (half := min(tokens, most or tokens) // 2) < _SMALLEST_PIECE:
                    error.add_note(
                        "The summarizer's prompt is too long even with one short message."
                    )
                    raise
                done.summarizer_fits = half
                continue
            done.summary, done.summaries = [user_message(SUMMARY_PREFIX + text)], done.summaries + 1
            self._move_to(self._cut._replace(start=stop))
            self._store()

    def _move_to(self, cut: Cut) -> None:
        said, done = self._said, self._done
        done.skipped, done.shortened = cut.start - said.head, cut.shortened - said.head
        done.trimmed = len(said.dropped(said.head, cut.start))

    def _store(self) -> None:
        store_trimming(self._done, self._said.messages, self._said.head, self._learned_under)
