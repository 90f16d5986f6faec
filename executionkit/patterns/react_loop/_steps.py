"""Choosing what a prompt that is too long leaves out.

Room is made seldom and in large steps, since each step loses the prefix that the vendor has cached.
"""

from ._window import Transcript

ROUNDS_PER_SUMMARY = 10
_FEWEST_MESSAGES = 8  # A step under a limit on messages leaves at least this many.


def count_sent(said: Transcript, start: int, has_preface: bool) -> int:
    before = bool(has_preface and start) + len(said.kept_before(start))
    return said.head + before + len(said) - start


def start_by_count(said: Transcript, most: int | None, has_preface: bool, in_steps: bool) -> int:
    """It depends on the transcript alone, so every turn finds the same steps."""
    if most is None or len(said.messages) <= most:
        return 0
    # Earlier turns go whole, since some vendors want a user's message first.
    starts = [at for at in said.starts[1:] if at >= (said.task or 0) or said[at]["role"] == "user"]
    first = next((at for at in starts if count_sent(said, at, has_preface) <= most), said.latest)
    step = max(most - max(most // 2, _FEWEST_MESSAGES), 1) if in_steps else 1
    first += -first % step
    return next((at for at in starts if at >= first), said.latest)


def make_room(
    said: Transcript, start: int, shortened: int, room: int, summarizes: bool
) -> tuple[int, int]:
    """A new `start` and `shortened`, with which about a third of `room` is in use.

    `room` is the tokens that may be sent besides what always is. The newest fifth stays whole.
    Messages before that are shortened. They are dropped only if that frees too little, or if there
    are enough of them for a summary.
    """
    least = said.tokens(said.latest, said.latest)

    def used(start: int, shortened: int) -> int:
        return said.tokens(start, shortened) - least

    starts = [at for at in said.starts if at >= start] or [start]
    recent = next((at for at in starts if said.between(at, said.latest) <= room // 5), starts[-1])
    # The task may well refer to the message before it.
    last = next((at for at in starts[-2:] if used(at, recent) <= room * 0.9), starts[-1])
    rounds = sum(said[at]["role"] == "assistant" for at in starts if at < recent)
    if summarizes and rounds >= ROUNDS_PER_SUMMARY:
        return min(recent, last), max(shortened, recent)
    ends = range(max(shortened, start), recent)
    shortened = next((at for at in ends if used(start, at) <= room // 3), max(shortened, recent))
    if used(start, shortened) > room // 2:
        start = next((at for at in starts if at < last and used(at, shortened) <= room // 3), last)
    return start, max(shortened, start)
