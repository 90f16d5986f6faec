"""Asking for one of a few labels, and reading it in a reply."""

import contextlib
import difflib
import enum
from collections.abc import Iterable, Mapping, Set
from typing import Any, Unpack

from .._parsing.output_schema import OutputSchema
from .._util.data import from_array, without_missing
from ..answers import _words, label
from ..engine.messages import to_messages
from ..engine.provider_info import ProviderInfo
from ..errors import PatternError
from ..patterns._run import CommonOptions, PatternRun, lists_options
from ..patterns._steps import as_text
from ..provider import LLMProvider
from ..types import PatternResult
from ..vendor_batches.suspension import may_run_again
from ._template import RowPrompt

Label = str | int | float | bool
LabelsGiven = Iterable[object] | Mapping[Any, str | None]

_HEADING = "Reply with exactly one of these labels, and nothing else:\n"
_MAX_LISTED = 8


class Labels:
    """The labels that a row may get. The model sees each as text.

    Attributes:
        kind: The type that all the labels have, or `object` if they have several.
        values: The labels, as the caller wrote them.
        in_words: Each label's text, with its description.
        instruction: What the model is told about them.
    """

    def __init__(self, labels: LabelsGiven) -> None:
        self._by_text, descriptions = _read_labels(labels)
        self.values = list(self._by_text.values())
        self.in_words = [f"{text} {descriptions.get(text, '')}".strip() for text in self._by_text]
        self._by_words = {_words(text): each for text, each in self._by_text.items()}
        kinds = set(map(type, self._by_text.values()))
        self.kind: type = kinds.pop() if len(kinds) == 1 else object
        try:
            self.key = label(self._by_text)
        except ValueError:
            raise ValueError(
                "Two labels differ only in case, spaces or underscores, so a reply could mean "
                f"either. Keep one spelling of each: {list(self._by_text)!r:.200}."
            ) from None
        self._by_line = {f"{text}: {meaning}": text for text, meaning in descriptions.items()}
        described = "\n".join(["What the labels mean:", *self._by_line, "\n"])
        self.instruction = described * bool(descriptions) + _HEADING + "\n".join(self._by_text)
        schema = {"type": "string", "enum": list(self._by_text)}
        self._output = OutputSchema(schema, constrained=True)

    def add_instruction(self, prompt: RowPrompt) -> RowPrompt:
        text = self.instruction
        return f"{prompt}\n\n{text}" if isinstance(prompt, str) else [*prompt, text]

    def add_to_system(self, system: str | None) -> str:
        return f"{system}\n\n{self.instruction}" if system else self.instruction

    @staticmethod
    def are_listed_in(system: str | None) -> bool:
        return _HEADING in (system or "")

    def named_by(self, text: str) -> Label | None:
        """The label in a cell that a person filled in. Case and spaces do not matter."""
        words = _words(text)
        return self._by_words.get(words, self._by_words.get(f"{words}.0"))

    def advice_for(self, text: str) -> str:
        """A sentence for a cell that names no label."""
        if near := difflib.get_close_matches(_words(text), self._by_words, 1):
            return f"Did you mean {self._by_words[near[0]]!r}?"
        listed = ", ".join(map(repr, self.values[:_MAX_LISTED]))
        return f"The labels are {listed}{' and others' * (len(self.values) > _MAX_LISTED)}."

    def find(self, reply: object) -> str | None:
        """The text of the label that a reply gives, or `None` if it gives none or several."""
        text = str(reply) if isinstance(reply, bool) else as_text(reply).strip()
        if text in self._by_text or text in self._by_line:
            return self._by_line.get(text, text)
        if text.startswith(("{", "`")):
            with contextlib.suppress(ValueError):
                return str(self._output.read(text))
        return self.key(text)

    def read(self, reply: object) -> Label:
        """The label that a reply gives, as the caller wrote it."""
        if (text := self.find(reply)) is None:
            raise PatternError(
                f"The reply does not give exactly one of the labels: {as_text(reply)[:200]!r}. "
                "Add a label for such rows, or make the template clearer.",
                partial=reply,
            )
        return self._by_text[text]

    def make_step(self) -> Any:
        """A step that makes one call, constrained to the labels where the provider can do that."""

        @may_run_again
        @lists_options
        async def choose(
            provider: LLMProvider,
            prompt: RowPrompt,
            *,
            temperature: float | None = 0.0,
            **options: Unpack[CommonOptions],
        ) -> PatternResult[Label]:
            run = PatternRun("label", provider, temperature=temperature, **options)
            constraint = self._output.options if ProviderInfo(provider).supports_schema else {}
            # A small model copies the first label if the list is the last thing that it reads.
            messages = run.messages(to_messages(prompt, system=self.instruction))
            async with run:
                return run.result(self.read(await run.text(provider, messages, **constraint)))

        return choose


def _read_labels(labels: LabelsGiven) -> tuple[dict[str, Label], dict[str, str]]:
    """The labels and their descriptions, each by the label's text."""
    _check_kind(labels)
    found: dict[str, Label] = {}
    descriptions: dict[str, str] = {}
    for each in labels:
        meaning = without_missing(labels[each]) if isinstance(labels, Mapping) else None
        each = without_missing(each.value if isinstance(each, enum.Enum) else each)
        if (converted := from_array(each)) is not NotImplemented:
            each = converted
        if not isinstance(each, Label) or each != each or not str(each).strip():
            raise ValueError(
                f"A label must be text that is not empty, a number or a bool, not {each!r:.80}. "
                "Remove it from labels."
            )
        found.setdefault(text := str(each).strip(), each)
        if not (meaning is None or isinstance(meaning, str) or meaning != meaning):
            raise TypeError(
                f"The description of the label {text!r} must be text, not {meaning!r:.80}. For "
                "labels with no descriptions, pass a list."
            )
        if isinstance(meaning, str) and meaning.strip():
            descriptions[text] = meaning.strip()
    if len(found) < 2:
        raise ValueError(f"labels must have two or more to choose from, not {list(found)}.")
    # A set has another order in each process, and a journal would not know the prompt again.
    return dict(sorted(found.items())) if isinstance(labels, Set) else found, descriptions


def _check_kind(labels: Any) -> None:
    """A table would give its column names, and a Series with named rows only its values."""
    is_named_series = getattr(getattr(getattr(labels, "index", 0), "dtype", 0), "kind", "") == "O"
    if hasattr(labels, "columns"):
        advice = 'From a table, pass dict(zip(table["label"], table["description"])).'
    elif is_named_series:
        advice = "Pass its .to_dict() for labels with descriptions, or list() of what you mean."
    elif isinstance(labels, str | bytes) or not isinstance(labels, Iterable):
        advice = 'An example is ["yes", "no"].'
    else:
        return
    raise TypeError(
        "labels must be a list, or a dict from each label to its description, not "
        f"{type(labels).__name__}. {advice}"
    )
