"""The tags by which a ledger can report spend."""

from collections.abc import Mapping

MOST_TAGS, MOST_IN_NAME, MOST_IN_TEXT = 16, 64, 256
# A report has these columns of its own.
GROUPS = ("budget", "day", "month", "model")
AMOUNTS = (
    *("usd", "unconfirmed_usd", "llm_calls", "tokens", "input_tokens", "output_tokens"),
    *("unconfirmed_tokens", "unpriced_tokens"),
)


def read_tags(tags: object) -> dict[str, str]:
    """A checked copy, in order of name."""
    if not isinstance(tags, Mapping):
        raise TypeError(
            f'tags must be a dict, such as {{"feature": "chat"}}, not {type(tags).__name__}.'
        )
    if len(tags) > MOST_TAGS:
        raise ValueError(
            f"A call may have {MOST_TAGS} tags, with those of the scopes around it, and this one "
            f"would have {len(tags):,}. Drop some."
        )
    for name, text in tags.items():
        if not (isinstance(name, str) and isinstance(text, str)):
            raise TypeError(
                f"A tag and its name must be text, and the tag {name!r:.80} is a "
                f"{type(text).__name__}. Convert both with str()."
            )
        if not 0 < len(name) <= MOST_IN_NAME or len(text) > MOST_IN_TEXT:
            raise ValueError(
                f"The tag {name!r:.80} is too long, or has no name. A name may have {MOST_IN_NAME} "
                f"characters, and its text {MOST_IN_TEXT}."
            )
        if name in GROUPS or name in AMOUNTS:
            raise ValueError(f"A report has a column {name!r} already. Give the tag another name.")
    return dict(sorted(tags.items()))
