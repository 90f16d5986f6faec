"""Keys for `consensus`: each gives what a sample is voted on, or `None` to abstain.

`final_number`, `choice` and `label` read these forms, and abstain on others:

- The answer alone, or at the end of a plain statement such as `She has 72 clips.`
- A phrase or a named line, such as `The answer is 42`, `Answer: 42` or `Category: billing`.
- A tag, a JSON field or a box: `<answer>42</answer>`, `{"answer": 42}` or `\\boxed{42}`.

If a reply gives different answers, the key abstains, unless the later answer follows a correction
such as "Actually". The keys match English wording and do not understand it. For example, they
miss a retraction such as "Just kidding", and `choice` reads `E. coli` as E.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

from ._parsing import answer_forms as forms
from ._parsing.answer_reader import find_answer, plain
from ._parsing.json_text import extract_answer, without_thinking
from ._util.checks import check_callable, check_type

__all__ = ["after", "boxed", "choice", "final_number", "json_field", "label", "normalized"]

_WRAPPERS = [(mark, mark) for mark in ("```", "**", "__", "*", "_", "`", '"', "'", "$$", "$")]
_WRAPPERS += [("\u201c", "\u201d"), ("\u2018", "\u2019"), ("\\(", "\\)"), ("\\[", "\\]")]


def normalized(text: str) -> str | None:
    """The default key: the text, less case, spacing, surrounding markup and a final full stop.

    "Billing" and "**billing.**" agree. Signs, decimal points and other punctuation count, so
    -5 and 5, or 1.5 and 15, do not. A think block is left out. Empty text abstains.
    """
    text = re.sub(r"(?s)\A```[\w+-]*[ \t]*\n(.*)```\Z", r"\1", without_thinking(text).strip())
    text = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    for _ in range(16):  # A limit keeps the time linear.
        if (inner := _unwrap(text).strip()) == text:
            break
        text = inner
    return text or None


def final_number(text: str) -> Decimal | None:
    """The number that a reply gives as its answer, so that 1,200, $1200.00 and 1200 agree.

    A fraction, a date, a range, a choice of numbers or an unknown word of scale abstains. A word
    after the number must be a common unit or a plural, so `1 apple` abstains. Units are not
    converted. A comma groups thousands, so `1.200` is 1.2.
    """
    return find_answer(text, _number, mention=r"\d(?>[.,]?\d)*+")


def choice(text: str) -> str | None:
    """The letter that a multiple-choice reply gives, in upper case. "A or B" abstains."""
    letter = r"(?-i:\b(?![AI] (?!is )[a-z])[A-J]\b(?!')|^\(?[A-Za-z][).]?$)"
    return find_answer(text, _letter, mention=letter)


def label(*labels: str | Iterable[str]) -> Callable[[str], str | None]:
    """Make a key for the label that a reply gives, as in `label("billing", "technical")`.

    Pass the labels, or one list of them. They match in any case, and keep your spelling.
    """
    names = [name for each in labels for name in ([each] if isinstance(each, str) else each)]
    for name in names:
        check_type("A label", name, str, optional=False)
    spelled = {_words(name): name for name in names}
    if not names or "" in spelled or len(spelled) < len(set(names)):
        raise ValueError("Give at least one label, with none empty and no two alike but for case.")
    known = "|".join(map(re.escape, sorted([*spelled, *names], key=len, reverse=True)))
    mention = rf"(?<!\w)(?:{known})(?![^\W_]|(?<=\bno) (?!because)\w)"
    ending = rf"[.!]*$|,? (?:- )?(?:because|since) |(?:[,:;)] | - | \()(?!.*(?:\?|{mention}))(.+)"
    form = re.compile(rf"(?:|{forms.IS})(?>({known}))(?:(?<!no) issue)?[\"'$\]*]*+(?:{ending})")

    def read(sentence: str) -> str | None:
        if not (found := form.match(_words(sentence))):
            return None
        doubt = rf"{forms.DOUBT}|^(?!(?:{forms.THE}|it(?! is)|they|as) )"  # As in "Safe: false".
        if found[1] in ("yes", "no"):
            doubt = rf"\b(?:{forms.IF}|but|depends|not sure|i cannot|i can't)\b"
        return None if found[2] and re.search(doubt, found[2]) else spelled[found[1]]

    def key(text: str) -> str | None:
        return find_answer(text, read, mention=mention)

    vars(key)["_labels"] = tuple(spelled)  # A cascade's plan records them.
    return key


def boxed(text: str) -> str | None:
    """What a reply's `\\boxed{}` holds, less LaTeX's spacing. Boxes that disagree abstain.

    It does no algebra: `\\dfrac{1}{2}` agrees with `\\frac{1}{2}`, but not with 0.5.
    """

    def read(box: str) -> str | None:
        box = re.sub(r"\\(?:left|right)\b|\\[,;! ]|\s+", "", re.sub(forms.LATEX_TEXT, r"\1", box))
        return re.sub(r"\\[dt]frac", r"\\frac", box) or None

    box = find_answer(text, read, marker=forms.BOX)
    # A number must also agree with the other marks.
    return None if box and box.isdigit() and final_number(text) is None else box


def after(
    marker: str = "Answer:", key: Callable[[str], object] = normalized
) -> Callable[[str], object]:
    """Make a key for the line after `marker`. It abstains on no marker, or on lines that disagree.

    Args:
        marker: Matched in any case, in bold or not.
        key: Reads the rest of the marker's line, or the next line if that is empty.
    """
    check_type("marker", marker, str, optional=False)
    check_callable("key", key, optional=False)
    if not (marker := plain(marker)):
        raise ValueError('marker is empty. Give the text that comes first, such as "Answer:".')
    start = r"(?<!\w)" if marker[0].isascii() and marker[0].isalnum() else ""
    return lambda text: find_answer(text, key, marker=start + re.escape(marker))


def json_field(*path: str | int) -> Callable[[object], object]:
    """Make a key for one field, as in `json_field("total")` or `json_field("lines", 0, "sku")`.

    The key takes text that holds JSON, or a value from `structured`. A field that is missing or
    null abstains, and so does text that `structured` would not read. Values must match exactly.

    Args:
        *path: The keys, attributes or list indexes that lead to the field.
    """
    if not path or not all(isinstance(step, str | int) for step in path):
        raise TypeError('json_field takes the names that lead to a field: json_field("total").')

    def key(sample: object) -> object:
        try:
            value = extract_answer(sample) if isinstance(sample, str) else sample
            for step in path:
                value = _member(value, step)
        except (ValueError, LookupError, TypeError):
            return None
        return value

    return key


def _member(value: Any, step: str | int) -> Any:
    if isinstance(value, Mapping | list | tuple) and not hasattr(value, "_fields"):
        return value[step]  # type: ignore[index]
    fields = getattr(type(value), "model_fields", {})
    if step not in fields:
        step = next((name for name, field in fields.items() if field.alias == step), step)
    member = getattr(value, str(step), None)
    return None if callable(member) else member  # A string's "title" is a method, not a field.


def _letter(sentence: str) -> str | None:
    found = re.match(forms.LETTER, sentence)
    return found[1].upper() if found else None


def _number(sentence: str) -> Decimal | None:
    text = re.sub(r"(?<=\d)(?:[\u2009\u202f]|\\,|\{,\}|,\\!)(?=\d)", ",", sentence.lower())
    text = re.sub(r"\\[()$]|\\(?=%)|\$|[\u20ac\u00a3](?=\d)|\^\{?\\circ\}?|<<[^<>]*>>", "", text)
    text = re.sub(r"(?<=[ck]m)(?:[\u00b2\u00b3]|\^[23])", "", text)
    text = re.split(r"\b(?:because|since)\b|\(check\b", " ".join(text.split()), maxsplit=1)[0]
    found = re.fullmatch(forms.NUMBER, text.replace("\\times", "x")) if len(text) <= 1000 else None
    if not found or re.search(forms.CHANGES_NUMBER, found["unit"] or ""):
        return None
    sign, kept, exponent = Decimal(found["digits"].replace(",", "")).as_tuple()
    # Built from its digits, since arithmetic would round to the application's precision.
    exact = f"{Decimal((sign, kept, int(exponent) + forms.POWERS.get(found['scale'], 0))):f}"
    return Decimal(exact.rstrip("0").rstrip(".") if "." in exact else exact)


def _words(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().replace("_", " ").split())


def _unwrap(text: str) -> str:
    if text.endswith((".", "\u3002")) and not text.endswith(".."):
        return text[:-1]
    for left, right in _WRAPPERS:
        inner = text[len(left) : -len(right)]
        # In `"a" or "b"`, the outer quotes are no pair.
        if inner and text == left + inner + right and (left not in inner or left in ("**", "'")):
            return inner
    return re.sub(r"\A(?:<([a-z]+)>(.*)</\1>\Z|#{1,6} )", r"\2", text)  # A tag, or a heading.
