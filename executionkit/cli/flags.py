"""The flags that the commands on tables share."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from ..ledger.ledger import LedgerBudget
from ..types import Budget, Price
from .files.instructions import read_instructions, read_labels
from .lasting import LASTING_FLAGS, read_lasting_flags
from .options import (
    EXISTING_FILE,
    NEW_FILE,
    Decorator,
    flag,
    one,
    read_dollars,
    read_price,
    with_flags,
)
from .status import BadInput

_FILE_NAME = re.compile(r"@?[^\s{}]+\.(txt|md|csv|tsv|xlsx|json|ya?ml|prompt)", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """The flags of any command that asks one model about a table.

    Attributes:
        other_files: The files beside `file` that are read, by what each is.
    """

    file: Path
    model: str
    out: Path | None
    usd: Budget | None
    lasting: LedgerBudget | None
    seed: int
    system: str | None
    max_tokens: int | None
    vendor_batch: bool
    base_url: str | None
    price: Price | None
    encoding: str
    overwrite: bool
    other_files: Mapping[str, Path]

    @property
    def is_local(self) -> bool:
        return self.model.strip().lower().partition(":")[0] == "local"

    @property
    def has_cap(self) -> bool:
        return self.usd is not None or bool(self.lasting and self.lasting.budget.usd is not None)

    @property
    def journal(self) -> Path | None:
        """It has no part of the extension, so that another format of output costs nothing."""
        return self.out and self.out.with_suffix(".journal")


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """The flags for one prompt and one model."""

    prompt: str
    labels: Mapping[str, str | None] | None
    schema: Path | None
    votes: int
    known: str | None = None
    sample: int | None
    explode: str | None = None
    agreement: float | None = None
    confidence: float = 0.95


def read_flags(given: dict[str, Any], *, takes_several: bool = False) -> list[Flags]:
    """The flags for each pair of a prompt and a model, with the files that they name read."""
    prompts = [_not_a_file("--prompt", each) for each in given.pop("prompt")]
    paths = given.pop("prompt_file")
    prompts += [read_instructions(each, "--prompt-file") for each in paths]
    if not prompts:
        raise BadInput("Give the question, with --prompt TEMPLATE or --prompt-file FILE.")
    prompts, files = list(dict.fromkeys(prompts)), {f"the prompt {each}": each for each in paths}
    if not takes_several and len(prompts) * len(set(given["model"])) > 1:
        raise BadInput(
            "This command takes one prompt and one model. To try several, use `executionkit "
            "compare`, or run each with its own --out."
        )
    given["other_files"] = files | ({"the schema": given["schema"]} if given["schema"] else {})
    _read_from_file(given, "labels", read_labels)
    models = _read_models(given, takes_several)
    return [Flags(prompt=prompt, **model, **given) for prompt in prompts for model in models]


def read_model_flags(given: dict[str, Any], other_files: dict[str, Path]) -> ModelFlags:
    if len(set(given["model"])) > 1:
        raise BadInput("This command takes one model. Run each with its own --out.")
    given["other_files"] = other_files
    return ModelFlags(**_read_models(given, takes_several=False)[0], **given)


def _read_models(given: dict[str, Any], takes_several: bool) -> list[dict[str, Any]]:
    """Takes each model's own flags out of `given`, and reads the system prompt."""
    given["system"] = given["system"] and _not_a_file("--system", given["system"])
    _read_from_file(given, "system", read_instructions)
    given["lasting"], models = read_lasting_flags(given), given.pop("model")
    urls = _for_each(models, "--base-url", given.pop("base_url"), takes_several)
    prices = _for_each(models, "--price", given.pop("price"), takes_several)
    different = dict.fromkeys(zip(models, urls, prices, strict=True))
    return [{"model": model, "base_url": url, "price": price} for model, url, price in different]


def _read_from_file(given: dict[str, Any], name: str, read: Callable[[Path, str], object]) -> None:
    if path := given.pop(f"{name}_file"):
        if given[name]:
            raise BadInput(f"Give --{name} or --{name}-file, not both.")
        given[name], given["other_files"][f"the {name} file"] = read(path, f"--{name}-file"), path


def _for_each(
    models: Sequence[str], flag: str, values: Sequence[Any], is_paired: bool
) -> list[Any]:
    if len(values) < 2 or not is_paired:
        return [values[-1] if values else None] * len(models)
    if len(values) != len(models):
        raise BadInput(f"Give {flag} once for all models, or once for each, in the same order.")
    return list(values)


def _not_a_file(flag: str, text: str) -> str:
    if _FILE_NAME.fullmatch(text) or os.path.isfile(text.removeprefix("@")):
        raise BadInput(
            f"{flag} takes the text itself, and {text} is a file's name. To read that file, pass "
            f"{flag}-file {text.removeprefix('@')}."
        )
    return text


def _count(text: str) -> int:
    if not (str(text).isdecimal() and int(text)):
        raise ValueError(f"give a whole number from 1, not {text!r}.")
    return int(text)


def _labels(text: str) -> dict[str, None]:
    labels = dict.fromkeys(each.strip() for each in text.split(",") if each.strip())
    if len(labels) < 2:
        raise ValueError(
            f"give two or more, with commas between, such as yes,no, not {text!r}. To read them "
            "from a file, use --labels-file."
        )
    return labels


def job_flags(out_help: str, *own: Any, needs_out: bool = False) -> Decorator:
    """Gives a command the parameters for `read_flags`, with its `own`."""
    text_file, several = {"type": EXISTING_FILE}, {"multiple": True}
    return model_flags(
        out_help,
        click.argument("file", type=EXISTING_FILE),
        flag("--prompt", "TEMPLATE", "The question. {column} is a row's cell.", **several),
        flag("--prompt-file", "FILE", "A UTF-8 file with the question.", **text_file, **several),
        one("--labels", "A,B", "The answers to choose from.", type=_labels),
        one(
            "--labels-file",
            "FILE",
            "One label a line, or a table whose first two columns are the label and its "
            "description. A JSON file may hold a list, or an object of descriptions.",
            **text_file,
        ),
        one("--schema", "FILE", "A JSON Schema. Each field gets a column.", **text_file),
        *own,
        flag("--sample", "N", "Take only N random rows.", type=_count),
        flag(
            "--votes",
            "N",
            "Vote over up to N samples for each row. The default is one call, at temperature 0.",
            type=_count,
            default=1,
        ),
        needs_out=needs_out,
    )


def model_flags(out_help: str, *own: Any, needs_out: bool) -> Decorator:
    """Gives a command the parameters for `read_model_flags`, with its `own`."""
    text_file, several = {"type": EXISTING_FILE}, {"multiple": True}
    flags = [
        *own,
        flag(
            "--model",
            "VENDOR:MODEL",
            "Such as openai:gpt-6-luna, or local. The key is read from the vendor's environment "
            "variable, such as OPENAI_API_KEY.",
            required=True,
            **several,
        ),
        one(
            "--out",
            "FILE",
            f"{out_help} The journal is kept beside it.",
            type=NEW_FILE,
            required=needs_out,
        ),
        flag(
            "--usd",
            "CAP",
            "The most to spend, in all runs that share the journal. A paid model needs a cap.",
            type=read_dollars,
        ),
        LASTING_FLAGS,
        flag(
            "--seed",
            "N",
            "Decides which rows are drawn. The default is 0.",
            type=click.IntRange(0),
            default=0,
        ),
        one("--system", "TEXT", "The system prompt."),
        one("--system-file", "FILE", "A UTF-8 file with the system prompt.", **text_file),
        flag("--max-tokens", "N", "The most tokens in a reply. A cut reply fails.", type=_count),
        click.option(
            "--vendor-batch",
            is_flag=True,
            help="Use OpenAI's or Anthropic's batch API, which takes up to a day. `quote` says "
            "whether that costs less. Set --max-tokens too, so that the cap has room for many rows "
            "at once.",
        ),
        flag("--base-url", "URL", "The server, if it is not the vendor's usual one.", **several),
        flag(
            "--price",
            "IN,OUT",
            "Dollars for a million tokens. The rates for cached input and for cache writes may "
            "follow, as in 3,15,0.3. With --vendor-batch, give the batch rates.",
            type=read_price,
            **several,
        ),
        flag("--encoding", "NAME", "The encoding of FILE.", default="utf-8-sig", show_default=True),
        click.option(
            "--overwrite",
            is_flag=True,
            help="Replace --out even if it is not an earlier output beside its journal, or has "
            "edits that cannot be kept.",
        ),
    ]

    return with_flags(*flags)
