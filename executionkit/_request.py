"""The request that goes from a pattern to a backend, and the settings that shape it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ._attachments import as_list, to_parts
from ._util.checks import check_int, check_number, check_type
from ._util.frozen import Frozen, plain, read_only

_USE_MAX_TOKENS = "Use max_tokens or default_max_tokens; the provider renames it where needed."
_USE_A_VOTE = "Use consensus, best_of or fan_out for several samples."
# Each would let the vendor bill more than was reserved, or change how the reply comes.
_RESERVED = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), _USE_MAX_TOKENS),
    **dict.fromkeys(("max_new_tokens", "n_predict", "num_predict"), _USE_MAX_TOKENS),
    **dict.fromkeys(("n", "n_cmpl", "best_of"), _USE_A_VOTE),
    **dict.fromkeys(("model", "models"), "Make a provider for each model, so that it is priced."),
    **dict.fromkeys(("messages", "system", "tools"), "Give the prompt and tools with each call."),
    "stream": "Use checked_stream or stream.",
}


def refuse_reserved(names: Iterable[str], where: str) -> None:
    for name in names:
        if name in _RESERVED:
            raise ValueError(f"{where} cannot set {name}. {_RESERVED[name]}")


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Frozen):
    """How a model should answer. Pass it as `settings` to a pattern, a scope, a Kit or an Agent.

    Settings merge field by field, and the innermost wins. `None` leaves a field as it is. A judge
    never inherits `stop` or `tool_choice`.

    Attributes:
        top_p: The share of probability to sample from, from 0 to 1.
        stop: A text that ends the reply, or a list of them. An empty list clears an outer one.
        seed: Asks for repeatable sampling. Where a pattern draws several samples, sample n gets
            `seed + n`.
        reasoning: How much the model should think, such as `"none"`, `"low"` or `"high"`. Up to
            Claude 4.5, it becomes a thinking budget of 1,024 to 16,384 tokens.
        tool_choice: `"auto"`, `"none"`, `"required"`, or the name of the tool to call. It applies
            only to calls that have tools. `react_loop` forces a call only in its first round.
        logprobs: `True` asks for each token's log probability. A number also asks for that many
            alternatives.
        cache: `True` has the vendor cache every prompt, and `False` none. By default, a prompt is
            cached where it is known to be used again.
        extra_body: Other fields for the request, in the vendor's own terms. They merge by key.
    """

    top_p: float | None = None
    stop: str | Sequence[str] | None = None
    seed: int | None = None
    reasoning: str | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    logprobs: bool | int | None = None
    cache: bool | None = None
    extra_body: Mapping[str, Any] | None = field(default=None, repr=False)  # It may hold a key.

    def __post_init__(self) -> None:
        check_number("top_p", self.top_p, 0, 1, optional=True)
        check_int("seed", self.seed, -(2**63), optional=True)
        check_type("reasoning", self.reasoning, str)
        check_type("cache", self.cache, bool)
        if not isinstance(self.logprobs, bool):
            check_int("logprobs", self.logprobs, 0, optional=True)
        if not isinstance(self.tool_choice, Mapping):
            check_type("tool_choice", self.tool_choice, str)
        if self.stop is not None:
            stop = self.stop if isinstance(self.stop, list | tuple) else [self.stop]
            if not all(isinstance(text, str) and text for text in stop):
                raise TypeError("stop must be a str that is not empty, or a list of them.")
            self._set("stop", tuple(stop))
        if self.extra_body is not None:
            check_type("extra_body", self.extra_body, Mapping)
            refuse_reserved(self.extra_body, "extra_body")
            self._set("extra_body", read_only(plain(self.extra_body)))


def merge_settings(
    outer: ModelSettings | None, inner: ModelSettings | None
) -> ModelSettings | None:
    if outer is None or inner is None:
        return outer or inner
    changes = {name: value for name, value in vars(inner).items() if value is not None}
    if outer.extra_body:
        replaced = changes.keys() | openai_fields(inner).keys()
        kept = {name: value for name, value in outer.extra_body.items() if name not in replaced}
        changes["extra_body"] = {**kept, **(inner.extra_body or {})}
    return replace(outer, **changes)


def openai_fields(settings: ModelSettings | None) -> dict[str, Any]:
    """The settings that have a name in OpenAI's Chat Completions API, under those names."""
    if settings is None:
        return {}
    choice, logprobs = settings.tool_choice, settings.logprobs
    if isinstance(choice, str) and choice not in ("auto", "none", "required"):
        choice = {"type": "function", "function": {"name": choice}}
    fields = {
        "top_p": settings.top_p,
        "stop": settings.stop or None,
        "seed": settings.seed,
        "reasoning_effort": settings.reasoning,
        "tool_choice": choice,
        "logprobs": None if logprobs is None or logprobs is False else True,
        "top_logprobs": None if isinstance(logprobs, bool) else logprobs,
    }
    return {name: plain(value) for name, value in fields.items() if value is not None}


class SharedText(NamedTuple):
    """Text that every item of a batch has in its first user message.

    Attributes:
        start: It begins the message, and may be cached.
        ends: Instructions that the library added at the end, in that order. They are sent in the
            system message, where they may be cached too.
        schema: The part of those that states the output schema.
    """

    start: str = ""
    ends: tuple[str, ...] = ()
    schema: str = ""


TRIMMING_KEY = "executionkit_history"  # A tool loop keeps this on a message. It is never sent.
SHARED_START = -1  # Among the indexes of messages, this stands for `SharedText.start`.


class ModelRequest(NamedTuple):
    """One request for a reply, in the terms of no particular API.

    Attributes:
        messages: OpenAI-style messages.
        max_tokens: The output limit. `None` is the provider's default.
        temperature: `None` is the provider's default.
        tools: OpenAI-style tool schemas.
        response_format: The OpenAI-style output schema.
        settings: Each backend translates these. Their `extra_body` is already in `fields`.
        fields: Other fields, which a backend passes on. They win over `settings`.
        cache_after: The indexes of the messages at whose end the vendor is to cache the prompt.
            `None` leaves caching as the vendor has it by default.
        shared: If there is any, the first user message has the index 0 or 1.
    """

    messages: Sequence[dict[str, Any]]
    max_tokens: int | None
    temperature: float | None
    tools: Sequence[Mapping[str, Any]] | None
    response_format: Any
    settings: ModelSettings | None
    fields: Mapping[str, Any]
    cache_after: tuple[int, ...] | None = None
    shared: SharedText | None = None

    @property
    def first_turn(self) -> int:
        """The index of the first message, or of the second if the first is the system's."""
        return int(self.messages[0]["role"] == "system")

    def marked_messages(self, mark: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The messages. If the shared start is to be cached, it is a part that has `mark`."""
        messages = list(self.messages)
        if self.shared and SHARED_START in (self.cache_after or ()):
            start, message = self.shared.start, messages[self.first_turn]
            first, *others = to_parts(as_list(message["content"]))
            rest = to_parts([first["text"].removeprefix(start)])
            parts = [{**first, "text": start, **mark}, *rest, *others]
            messages[self.first_turn] = {**message, "content": parts}
        return messages

    def to_keywords(self) -> dict[str, Any]:
        """All but the messages, as the keyword arguments of a provider's `complete`."""
        keywords = {**(openai_fields(self.settings) if self.settings else {}), **self.fields}
        keywords.update(temperature=self.temperature, max_tokens=self.max_tokens, tools=self.tools)
        if self.response_format is not None:
            keywords["response_format"] = self.response_format
        return keywords

    @classmethod
    def from_keywords(
        cls,
        messages: Sequence[dict[str, Any]],
        keywords: Mapping[str, Any],
        settings: ModelSettings | None,
    ) -> ModelRequest:
        fields = dict(keywords)
        max_tokens, temperature = fields.pop("max_tokens", None), fields.pop("temperature", None)
        check_int("max_tokens", max_tokens, optional=True)
        check_number("temperature", temperature, optional=True)
        tools, schema = fields.pop("tools", None) or None, fields.pop("response_format", None)
        messages = list(map(without_trimming, messages))
        return cls(messages, max_tokens, temperature, tools, schema, settings, fields)


def without_trimming(message: dict[str, Any]) -> dict[str, Any]:
    if TRIMMING_KEY not in message:
        return message
    return {name: each for name, each in message.items() if name != TRIMMING_KEY}
