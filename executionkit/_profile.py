"""What a model takes, and how it bills."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from ._util.checks import check_int, check_number, check_type
from ._util.frozen import Frozen
from .types import Budget

Api: TypeAlias = Literal["chat", "responses"]


def check_api(api: object) -> None:
    if api not in (None, "chat", "responses"):
        raise ValueError(f'api must be "chat" or "responses", not {api!r}.')


@dataclass(frozen=True, kw_only=True)
class ModelProfile(Frozen):
    """Facts about a model. Pass it as a provider's `profile`, for one that the library lacks.

    A field that is `None` keeps what the library knows of that model.

    Attributes:
        api: `"responses"` for a model that only the Responses API serves.
        reasons: `True` if it reasons unless told not to, and `False` if only when asked. While it
            reasons, the default output limit is 25,000 tokens and the default timeout 600 seconds.
        refuses: Request fields to leave out, such as `"temperature"`. With `"system"`, the system
            prompt goes in the first user message.
        refuses_when_reasoning: The same, only while it reasons. With `"tools"`, such a call uses
            the Responses API.
        limit_covers_reasoning: `False` if reasoning is billed on top of `max_tokens`.
        default_max_tokens: Replaces the library's default output limit.
        context_window: The most tokens of a prompt and its reply. A tool loop keeps within it.
        timeout: Replaces the library's default timeout.
        min_max_tokens: The lowest output limit that it takes.
        min_cache_tokens: The shortest prompt that it may write to its cache.
        image_tokens: The most tokens for an image: a number, or `(width, height, detail) -> int`.
        page_tokens: The most tokens for a PDF's page, besides its text.
        extra_cost: The most that one call may be billed for what its request does not bound:
            reasoning outside the limit, more runs of a model, the vendor's own tools, or input that
            the vendor fetches. Its tokens are priced at the model's rates, and `usd` is for fees.
    """

    api: Api | None = None
    reasons: bool | None = None
    refuses: Sequence[str] | None = None
    refuses_when_reasoning: Sequence[str] | None = None
    limit_covers_reasoning: bool | None = None
    default_max_tokens: int | None = None
    context_window: int | None = None
    timeout: float | None = None
    min_max_tokens: int | None = None
    min_cache_tokens: int | None = None
    image_tokens: int | Callable[[int, int, str | None], int] | None = None
    page_tokens: int | None = None
    extra_cost: Budget | None = None
    # Whose server it is, and the ways in which its requests must differ. See `backends.profiles`.
    _vendor: str | None = field(default=None, repr=False)
    _searches: bool | None = field(default=None, repr=False)  # Whether it does so unasked.
    _has_agents: bool | None = field(default=None, repr=False)  # Whether a call runs it many times.
    _cache_seconds: int | None = field(default=None, repr=False)  # How long a prefix is kept.
    # For a tier that the price table lacks, the percentage of the list price that it costs.
    _tier_percents: tuple[tuple[str, int], ...] | None = field(default=None, repr=False)
    _standard_tier: str | None = field(default=None, repr=False)  # If its name is not "default".
    # The most that this host may charge, as a percentage of the list price. 0 if that is not known.
    _price_percent: int | None = field(default=None, repr=False)
    _rules: frozenset[str] = field(default=frozenset(), repr=False)

    def __post_init__(self) -> None:
        check_api(self.api)
        check_type("reasons", self.reasons, bool)
        check_type("limit_covers_reasoning", self.limit_covers_reasoning, bool)
        for name in "default_max_tokens", "min_max_tokens", "min_cache_tokens", "page_tokens":
            check_int(name, getattr(self, name), optional=True)
        check_int("context_window", self.context_window, optional=True)
        if not callable(self.image_tokens):
            check_int("image_tokens", self.image_tokens, optional=True)
        check_number("timeout", self.timeout, optional=True, exclusive=True)
        check_type("extra_cost", self.extra_cost, Budget)
        if self.extra_cost and (self.extra_cost.total_tokens or self.extra_cost.llm_calls):
            raise ValueError("extra_cost takes only input_tokens, output_tokens and usd.")
        for name in "refuses", "refuses_when_reasoning":
            if (names := getattr(self, name)) is None:
                continue
            if isinstance(names, str) or not all(isinstance(each, str) for each in names):
                raise TypeError(f'{name} must be a list of field names, such as ["temperature"].')
            self._set(name, tuple(names))


UNKNOWN = ModelProfile()


def merge_profiles(known: ModelProfile, given: ModelProfile) -> ModelProfile:
    changes = {name: value for name, value in vars(given).items() if value is not None}
    changes.update(_rules=known._rules | given._rules, _vendor=known._vendor)
    return replace(known, **changes)
