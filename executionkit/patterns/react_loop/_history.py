"""Sending a loop's requests, and making room in them when they near the model's window."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ..._request import TRIMMING_KEY, ModelRequest, without_trimming
from ...engine.attempt import Call
from ...engine.call import run_call
from ...engine.provider_info import read_providers
from ...errors import BudgetExhaustedError, ContextLengthError
from ...journal import journal_in
from ...provider import LLMProvider
from ...types import LLMResponse
from .._run import PatternRun
from ._record import LoopRecord, Trimming
from ._steps import count_sent, make_room, start_by_count
from ._stored import store_trimming, stored_trimmings
from ._summaries import Summarizer, summarize_some
from ._window import Message, Transcript, count_system, cut_results, text_tokens

if TYPE_CHECKING:
    from ._recorded import RecordedRequest

# Given the messages to send, and whether the next request may begin with them.
CallFor: TypeAlias = Callable[[list[Message], bool], Call]

PINNED = "pinned"  # As a message's `TRIMMING_KEY`, it has that message always sent.
_SHARE = 0.9  # Of a limit in tokens. The rest is for error in the estimate.
_SMALL_TOKENS = 1000  # Such a prompt fits any model, and is mostly the vendor's own text.


class Limits(NamedTuple):
    messages: int | None
    tokens: int | None
    result_chars: int
    summarizer: Summarizer | None


class History:
    """What one loop sends of its transcript. Sizes are those that `Transcript` estimates."""

    _spare: Trimming | None = None  # An earlier turn's, which this one has not needed yet.
    _earlier: Sequence[Trimming] = ()  # All that earlier turns stored, until the first reply.

    def __init__(
        self, run: PatternRun, provider: LLMProvider, record: LoopRecord, limits: Limits, tools: int
    ) -> None:
        self._run, self._record, self._limits, self._tools = run, record, limits, tools
        self._providers, said = read_providers(provider), record.messages
        for at, each in enumerate(said[count_system(said) :]):
            record.pinned = at if each.get(TRIMMING_KEY) == PINNED else record.pinned
        self._said = Transcript(said, record.pinned)

    async def open(self) -> None:
        """Go on from the trimming that an earlier turn stored, unless everything may now fit."""
        info, (settings, max_tokens) = self._providers[0], self._run._defaults()
        request = ModelRequest([], max_tokens, None, None, None, settings, {})
        self._max_tokens = max_tokens or info.output_limits(request).default
        facts = info.name, info.profile.context_window, self._max_tokens, self._limits.tokens
        self._learned_under = " ".join(map(str, facts))
        await self._said.measure()
        if self._done == Trimming() and not self._record.counts["rounds"]:
            stored = stored_trimmings(self._said, self._learned_under)
            usable = [each for each in stored if each.skipped <= self._said.latest]
            if self._limits.summarizer:
                usable = [each for each in usable if not each.is_unseen]
                usable.sort(key=lambda each: -each.skipped)
            self._spare, self._earlier = next(iter(usable), None), stored
            if stored:
                self._done = Trimming(density=stored[0].density, overflow=stored[0].overflow)
        self._stored_density = self._done.density

    async def send(self, call_for: CallFor, extra: int) -> LLMResponse:
        """The next reply. `extra` is the tokens that `call_for` adds to the messages."""
        before, was_cut, cuts_latest = self._done, False, False
        note_trimming = await self._trim_for_request(call_for)
        while True:
            note_trimming()
            try:
                reply = await run_call(self._call(call_for, self._done, cuts_latest))
            except BudgetExhaustedError as error:
                if self._can_shrink and self._tokens(self._done) > 4 * self._max_tokens:
                    error.args = (f"{error} Or send less, with max_history_tokens.",)
                raise
            except ContextLengthError as error:
                if not self._can_shrink:
                    if cuts_latest or not self._has_long_results:
                        self._forget_overflow(before)
                        raise self._too_large(error, extra) from error
                    cuts_latest = True
            else:
                if was_cut and reply.was_truncated:
                    self._forget_overflow(before)
                if was_cut or not (self._can_shrink and await self._filled_window(reply)):
                    self._earlier = ()
                    await self._learn_density(reply)
                    return reply
                was_cut = True
            self._done = replace(self._done, overflow=self._tokens(self._done))
            await self._make_room()

    def work(self) -> tuple[str, list[Message]]:
        """What another agent is told of: all messages, or once room was made, those still sent."""
        said, done = self._said, self._done
        return (said.preface(done), said.window(done)) if done.shortened else ("", said.messages)

    def facts(self) -> dict[str, int]:
        return {
            "messages_trimmed": len(self._said.dropped(0, self._done.skipped)),
            "messages_shortened": self._said.count_shortened(self._done),
            "summarized": self._done.summaries,
        }

    @property
    def _done(self) -> Trimming:
        return self._record.trimming

    @_done.setter
    def _done(self, done: Trimming) -> None:
        self._record.trimming = done

    def _call(self, call_for: CallFor, done: Trimming, cuts_latest: bool = False) -> Call:
        window, most = self._said.window(done), self._limits.messages
        window = cut_results(window, self._limits.result_chars) if cuts_latest else window
        sent = count_sent(self._said, done.skipped, self._has_preface)
        return call_for(window, most is None or sent + 2 <= most)

    def _tokens(self, done: Trimming) -> int:
        fixed = self._tools + sum(map(text_tokens, done.summary))
        return fixed + self._said.tokens(done.skipped, done.shortened)

    @property
    def _least(self) -> int:
        """The size of what is always sent."""
        latest = self._said.latest
        return self._tokens(replace(self._done, skipped=latest, shortened=latest))

    @property
    def _can_shrink(self) -> bool:
        return self._done.skipped < self._said.latest and self._tokens(self._done) > self._least

    @property
    def _has_long_results(self) -> bool:
        """Only those of a transcript that was passed in can be."""
        window = self._said.window(self._done)
        return cut_results(window, self._limits.result_chars) != window

    @property
    def _has_preface(self) -> bool:
        done = self._done
        return bool(self._limits.summarizer or done.summary or done.shortened)

    @property
    def _start_by_count(self) -> int:
        return start_by_count(self._said, self._limits.messages, self._has_preface, in_steps=True)

    async def _window_tokens(self) -> int | None:
        """Of the model's window, without loading the price table for a small prompt."""
        is_small = self._said.tokens(0, 0) < _SMALL_TOKENS
        return None if is_small else await self._providers[0].context_window()

    async def _limit(self) -> int | None:
        """If what is always sent nears a limit, older messages still get some room."""
        done, least, limits = self._done, self._least, []
        if self._limits.tokens:
            most = _SHARE * self._limits.tokens * 100 / max(done.density, 100)
            limits.append(max(most, least + most / 9))
        if window := await self._window_tokens():
            most = max(window - self._max_tokens, window / 2) * 100 / done.density
            limits.append(max(_SHARE * most, (least + most) / 2))
        if done.overflow:
            limits.append(max(0.8 * done.overflow, (least + done.overflow) / 2))
        return int(min(limits)) if limits else None

    async def _is_over(self) -> bool:
        limit, done = await self._limit(), self._done
        is_large = limit is not None and self._tokens(done) > limit
        return is_large or self._start_by_count > done.skipped

    async def _make_room(self) -> None:
        if self._spare and await self._is_over():
            spare, done, self._spare = self._spare, self._done, None
            self._done = replace(spare, overflow=done.overflow, density=done.density)
            if self._done != spare:
                self._store()
        said, done, summarizer = self._said, self._done, self._limits.summarizer
        limit, first = await self._limit(), self._start_by_count
        start, shortened = max(first, done.skipped), done.shortened
        if limit is not None and self._tokens(replace(done, skipped=start)) > limit:
            if not (summarizer or done.summary):  # What a large message pushed out may fit again.
                start, shortened = first, 0
            room = max(limit - self._least, 0)
            start, shortened = make_room(said, start, shortened, room, bool(summarizer))
        if (start, shortened) == (done.skipped, done.shortened):
            return
        while summarizer and self._done.skipped < start:
            self._done = await summarize_some(summarizer, said, self._done, start, limit)
            self._store()
        if not summarizer:
            has_gap = bool(said.dropped(0, start))
            self._done = replace(self._done, has_gap=has_gap, is_unseen=has_gap)
        later, self._done = self._done, done
        await self._change_to(replace(later, skipped=start, shortened=shortened))

    async def _change_to(self, done: Trimming) -> None:
        before, earlier, self._done = self.facts(), self._done, done
        if done.shortened or done.summary:
            self._store()
        if done.skipped or done.shortened:
            self._spare = None
        if (facts := self.facts()) != before:
            sizes = (self._tokens(each) * done.density // 100 for each in (earlier, done))
            payload = facts | dict(zip(("tokens_before", "tokens_after"), sizes, strict=True))
            await self._run._span.emit("history_trimmed", payload)

    def _store(self) -> None:
        # Behind a fallback, it is not known whose window overflowed.
        done = self._done if len(self._providers) == 1 else replace(self._done, overflow=None)
        store_trimming(self._said, done, self._learned_under)
        self._stored_density = done.density

    def _forget_overflow(self, before: Trimming) -> None:
        """Making room did not help, so later turns keep only a summary that it has paid for."""
        self._done = replace(self._done, overflow=before.overflow)
        self._said.messages[-1] = without_trimming(self._said.messages[-1])
        if self._done.summary:
            self._store()

    async def _trim_for_request(self, call_for: CallFor) -> Callable[[], None]:
        """Trim as a recorded run did, or else as needed. Returns what tells a journal of it."""
        await self._said.measure()
        if (journal := journal_in()) is None:
            await self._make_room()
            return lambda: None
        from ._recorded import RecordedRequest

        limits, account = self._limits, self._run._scope._account
        before, spent, call = self._done, account.settled, functools.partial(self._call, call_for)
        recorded = RecordedRequest(journal, self._said, call, limits.messages, limits.summarizer)
        if noted := await recorded.noted(self._learned_under):
            await self._change_to(noted)
        elif not await self._follows(recorded):
            await self._make_room()

        def note() -> None:
            if self._done != noted and (self._done != before or self._earlier):
                recorded.note(self._done, account.settled.minus(spent), self._learned_under)

        return note

    async def _follows(self, recorded: RecordedRequest) -> bool:
        """Whether a recorded run sent this request with less trimming. If so, this run does too."""
        done = self._done
        if not await self._is_over():
            return False
        if self._start_by_count <= done.skipped and await recorded.has_reply(done):
            return True
        if found := await recorded.in_format_2([done] if done.summary else self._earlier):
            await self._change_to(found)
        return bool(found) and await recorded.has_reply(self._done)

    async def _learn_density(self, reply: LLMResponse) -> None:
        tokens, counts, earlier = self._tokens(self._done), reply._counts, self._stored_density
        if not counts.is_complete or tokens < _SMALL_TOKENS:
            return
        density = min(max(100 * counts.input // tokens, 100 if self._limits.tokens else 25), 400)
        self._done = replace(self._done, density=density)
        limit = self._limits.tokens or await self._window_tokens()
        is_near = limit and tokens * max(density, earlier) / 100 > limit / 2
        if is_near and not 0.9 <= density / earlier <= 1.1:
            self._store()  # The next turn has no reply yet to learn this from.

    async def _filled_window(self, reply: LLMResponse) -> bool:
        """Some servers take a prompt that nearly fills the window, and cut the reply at its end."""
        counts = reply._counts
        if reply.has_tool_calls or not (reply.was_truncated and counts.is_complete):
            return False
        if window := await self._window_tokens():
            return counts.input + counts.output >= 0.98 * window
        is_round = not (counts.output % 1000 and counts.output % 1024)  # As an output limit is.
        return not is_round and counts.output < min(0.9 * self._max_tokens, counts.input / 3)

    def _too_large(self, error: ContextLengthError, extra: int) -> ContextLengthError:
        said, done, latest = self._said, self._done, self._said.latest
        asked = {at for at in (*said.kept_before(latest), said.task) if at is not None}
        reply = 0 if latest in asked or not len(said) else said.between(latest, latest + 1)
        results = said.between(min(latest + 1, len(said)), len(said))
        shorter = "Pass .partial as messages= with a lower max_observation_chars"
        tokens, name, remedy = max(
            (said.system_tokens, "the system prompt", "Shorten it"),
            (self._tools, "the tools' definitions", "Offer fewer tools"),
            (sum(said.between(at, at + 1) for at in asked), "the task", "Shorten it"),
            (sum(map(text_tokens, done.summary)), "the summary", "Have summarizer write less"),
            (reply + extra, "what the model has just written", "Lower max_tokens"),
            (results, "the latest tool results", shorter),
        )
        total = self._tokens(done) + extra
        if self._max_tokens > total:
            remedy += f", lower max_tokens from {self._max_tokens:,}"
        return ContextLengthError(
            f"The prompt does not fit the context window of {self._providers[0].name}, and nothing "
            f"more can be left out. Its largest part is {name}, with about {tokens:,} of {total:,} "
            f"tokens. {remedy}, or use a model with a larger window. The provider's error was: "
            f"{error}",
            status=error.status,
        )
