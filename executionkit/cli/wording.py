"""The library's messages and amounts, in the words of the command."""

import functools
import re
from decimal import Decimal

from .._amounts import format_usd
from ..errors import ExecutionKitError
from ..types import TokenUsage
from .status import Stopped

_VENDORS_WORDS = "It said: "
_QUOTED = r"""(?P<quoted>(?<![^\s(\[])(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"))"""
# Each phrase that names something in Python, and what a user of the command can do. In order.
_PHRASES = {
    r"\b(?:usd in )?max_cost\b": "--usd",
    r"([Rr]aise) its (day|month) limit": r"\1 --usd-per-\2",
    r"its write_off\(\)": "`executionkit spend LEDGER --name NAME --write-off`",
    r"its cap on usd\. Raise the budget": "its cap. Raise the cap",
    r"([Rr]aise) the budget": r"\1 --usd",
    r"write_off\(\) on the journal or the RedisBudget|journal\.write_off\(\)": (
        "`executionkit journal FILE --write-off`"
    ),
    r"either replies do not count fees that extra_cost allows for, or ": "",
    r", or give the provider count_tokens, so that it reserves less": "",
    r"\bmax_tokens\b": "--max-tokens",
    r"\bbase_url\b": "--base-url",
    r"Check model, and": "Check --model, and",
    r"(--base-url)(?: and model|, model and api)\.": r"\1 and --model.",
    r", or pass api_key=": "",
    r"Use api_key= or headers=\.": "Put the key in the vendor's environment variable.",
    r"Check api_key": "Check the key in the vendor's environment variable",
    r"--base-url=": "--base-url",
    r"A provider's name is": "--model is",
    r"use Provider\(--base-url, model\)": "use openai:MODEL with --base-url",
    r"and use Provider\.": "and use --model llamacpp:MODEL.",
    r"A BatchedProvider collects them": "--vendor-batch collects them",
    r"(Ask for the standard tier .*?, or give|Give) the provider a price": "Pass --price IN,OUT",
    r"give the provider a price": "pass --price IN,OUT",
    r", or tell the provider the most that this may add .*": ".",
    r"; ModelSettings\(reasoning=\"low\"\) asks for less": "",
    r" The cut reply is in \.metadata\[\"response\"\]\.| The vote is in \.partial\.": "",
    r" Raise timeout to wait on\.": "",
    r"Raise max_retries, simplify the schema,": "Simplify --schema,",
    r"^(votes|known|explode|agreement|confidence) (must|gives|names|needs|is)": r"--\1 \2",
    r"^(question|candidates|on|timezone|name|since|until|by) (must|has|pairs|takes)": r"--\1 \2",
    r"needs labels,": "needs --labels or --labels-file,",
    r"that of agreement": "that of --agreement",
    r"go with sample": "go with --sample",
    r"it needs schema too": "it needs --schema too",
    r"pass a schema, or a key from executionkit.answers that reads it": "pass --labels or --schema",
    r" With min_agreement=0, the leader is taken\.": "",
    r"\b([Tt]he) batch (needs|stopped|goes on)": r"\1 job \2",
    r"(?<=\d )item(s?)\b": r"row\1",
    r"Allow more votes": "Raise --votes",
    r"use labels, or fewer fields": "use --labels, or fewer fields",
    r"max_outage=": "",
    r"longer than max_outage": "too long",
    r"The template": "--prompt",
    r"the template": "--prompt",
    r", and do not use an f-string": "",
    r"which usd cannot count": "which --usd cannot count",
    r"Journal\('(.*)', mode='\w+'\)": r"\1",
    r"choose another path|start afresh at another path": "give --out another name",
    r"Choose another path": "Give --out another name",
}


@functools.lru_cache(64)  # Many rows may have the same error.
def in_flags(message: str) -> str:
    """The message with flags in place of Python's arguments. Quoted words are kept."""
    ours, mark, theirs = message.partition(_VENDORS_WORDS)
    for phrase, replacement in _PHRASES.items():
        ours = re.sub(f"{phrase}|{_QUOTED}", functools.partial(_reword, replacement), ours)
    return ours + mark + theirs


def _reword(replacement: str, found: re.Match[str]) -> str:
    return found["quoted"] or found.expand(replacement)


def describe_error(error: BaseException) -> str:
    is_explained = isinstance(error, ExecutionKitError | ValueError | ImportError | Stopped)
    message = str(error) if is_explained else f"{type(error).__name__}: {error}"
    return "\n".join(map(in_flags, [message, *getattr(error, "__notes__", ())]))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def dollars(usd: Decimal | int) -> str:
    return format_usd(float(usd))


def amount(usage: TokenUsage) -> str:
    """Dollars, or tokens where no price is known. Unconfirmed spend is left out."""
    return count(usage.total_tokens, "token") if usage.usd is None else dollars(usage.usd)


def describe_spend(usage: TokenUsage) -> str:
    """What a scope with a journal has counted. Its replayed part is that of all earlier runs."""
    earlier = usage.replayed or TokenUsage()
    text = f"{amount(usage - earlier)} new, {amount(earlier)} replayed"
    if usage.unconfirmed:
        text += f", up to {amount(usage.unconfirmed)} unconfirmed"
    return text
