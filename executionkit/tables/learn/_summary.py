"""What a run with `agreement` saved, and what it guarantees."""

from dataclasses import dataclass

from ..._amounts import format_usd
from ..._util.frozen import Frozen
from ..._util.notebook import escaped, stacked_bar
from ...patterns._cascade_plan import percent


@dataclass(frozen=True)
class Summary(Frozen):
    """`str()` says it in words.

    Attributes:
        asked: The rows that the model answered.
        guessed: The rows that the classifier labelled.
        usd_saved: About what those would have cost, or `None` if no price is known.
        allowed: The most of them that may be wrong, with that confidence.
        audited: How many rows like them the model was asked about.
        disagreements: For those, each (classifier's label, model's label, rows), commonest first.
    """

    asked: int
    guessed: int
    usd_saved: float | None
    agreement: float
    confidence: float
    allowed: int = 0
    audited: int = 0
    disagreements: tuple[tuple[object, object, int], ...] = ()

    def __str__(self) -> str:
        rows = self.asked + self.guessed
        if not self.guessed:
            return (
                f"The model labelled all {rows:,} rows, so nothing was saved. A classifier cannot "
                "help with a table that is small, very hard, or already paid for."
            )
        saved = f", which saved about {format_usd(self.usd_saved)}" if self.usd_saved else ""
        wrong = sum(count for *_, count in self.disagreements)
        lines = [
            f"The model labelled {self.asked:,} of {rows:,} rows ({self.asked / rows:.1%}). A "
            f"classifier labelled the others{saved}.",
            f"With {percent(self.confidence)} confidence, at least {percent(self.agreement)} of "
            "the labels are those that the model would have given.",
            f"In the audit, the model disagreed with the classifier on {wrong:,} of "
            f"{self.audited:,} rows{', most often:' if wrong else '.'}",
        ]
        for guess, answer, count in self.disagreements[:5]:
            said = "gave no label" if answer is None else f"said {answer}"
            lines.append(f"{count:>6,}  the classifier said {guess}, and the model {said}")
        return "\n".join(lines)

    def _notebook_body(self) -> str:
        bar = stacked_bar({"Model": self.asked, "Classifier": self.guessed})
        return f'{bar}<div style="white-space:pre-wrap">{escaped(self, 2000)}</div>'
