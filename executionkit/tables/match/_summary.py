"""What a matching found, and what it may have missed."""

from dataclasses import dataclass

from ..._util.frozen import Frozen
from ..._util.notebook import escaped, stacked_bar
from .._shares import Share
from ._missed import TOO_MANY


@dataclass(frozen=True)
class Summary(Frozen):
    """`str()` says it in words. The counts are of left rows.

    Attributes:
        matched: The rows that have a match. In one table, they are those in a group with others.
        several: Those of them that have more than one.
        unmatched: The rows that were asked about, and have none.
        empty: The rows that have nothing to match on, or cannot be sent.
        candidates: How many each row was shown, after any widening.
        missed: The share of matches that lie just past those, with a 95% interval.
        widened_from: If the search was widened, its first `candidates` and their `missed`.
        sampled: How many rows measured that. It is 0 if every row was shown all the others.
        largest: In one table, the largest groups. Each has its number, its size and some texts.
        by_meaning: Whether the search used more than the rows' characters.
    """

    matched: int
    several: int
    unmatched: int
    failed: int
    unfinished: int
    empty: int
    candidates: int
    missed: Share
    widened_from: tuple[int, Share] | None
    sampled: int
    largest: tuple[tuple[int, int, tuple[str, ...]], ...] | None
    by_meaning: bool

    def __str__(self) -> str:
        noun = "match" if self.largest is None else "duplicate"
        lines = [f"Rows with a {noun}: {self.matched:,}. With none: {self.unmatched:,}."]
        others = {"With more than one": self.several, "Failed": self.failed}
        others |= {"Unfinished": self.unfinished, "Not sent": self.empty}
        lines[0] += "".join(f" {name}: {count:,}." for name, count in others.items() if count)
        if self.sampled and not self.unfinished:
            lines += self._describe_search()
        if self.largest:
            lines.append("One wrong link joins two groups, so check the largest:")
            for number, size, texts in self.largest:
                lines.append(f"  Group {number}, of {size:,} rows: {' | '.join(texts)}")
        return "\n".join(lines)

    def _describe_search(self) -> list[str]:
        lines = []
        if self.widened_from:
            width, share = self.widened_from
            lines.append(
                f"Of the matches, {_in_words(share)} lay past a row's nearest {width:,}, so the "
                "search was widened."
            )
        lines.append(
            f"Each row was shown its nearest {self.candidates:,}. A sample of {self.sampled:,} was "
            f"shown more, which puts the missed matches at {_in_words(self.missed)}."
        )
        if self.missed.share > TOO_MANY:
            lines.append("To miss fewer, raise candidates, or match on columns that say more.")
        unseen = "That cannot see a match that looks nothing like its row"
        unseen += ", and a table this large is searched by its letters alone" * (
            not self.by_meaning
        )
        lines.append(f"{unseen}.{' Check some of the rows with none.' * bool(self.unmatched)}")
        return lines

    def _notebook_body(self) -> str:
        bar = stacked_bar({"With a match": self.matched, "With none": self.unmatched})
        return f'{bar}<div style="white-space:pre-wrap">{escaped(self, 4000)}</div>'


def _in_words(share: Share) -> str:
    return f"{share.share:.1%} (95% interval: {share.low:.1%} to {share.high:.1%})"
