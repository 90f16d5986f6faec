"""What agents and patterns pass to each other."""

from __future__ import annotations

import copy
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, TypeVar, cast

from .._attachments import Content, Document, Image, has_attachment, read_content, to_parts
from .._util.checks import check_type
from .._util.frozen import Frozen, dumped_by_to_dict, fields_as_data, read_only
from .._util.private import with_private
from ..types import TokenUsage

# The type of an agent's answer.
if TYPE_CHECKING:
    import typing_extensions

    T_co = typing_extensions.TypeVar("T_co", covariant=True, default=Any)
else:
    T_co = TypeVar("T_co", covariant=True)


class Role(StrEnum):
    """Who a message is from."""

    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


@dataclass(frozen=True, init=False)
class Message(Frozen, Generic[T_co]):
    """One message.

    Attributes:
        role: A `Role`, or its value.
        content: The text. It may be given as a list of text, `Image`s and `Document`s.
        name: Who wrote it. A provider is told only of another agent's name, or a tool's.
        metadata: Read-only details. A compressed reply has its whole text in `original`.
            `calls_in_doubt` lists the tool calls that may have run. An agent that is given the
            message refuses to repeat them.
        parts: That list, if it has an image or a document, and otherwise empty.
    """

    role: Role
    content: str
    name: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    parts: Sequence[str | Image | Document] = field(default=(), kw_only=True, repr=False)

    def __init__(
        self,
        role: Role | str,
        content: Content,
        name: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        *,
        parts: Sequence[str | Image | Document] = (),
    ) -> None:
        self._set("role", role)
        self._set("content", content)
        self._set("name", name)
        self._set("metadata", metadata)
        self._set("parts", parts)
        self.__post_init__()

    def __post_init__(self) -> None:
        check_type("name", self.name, str)
        items, parts = read_content("content", self.content), self.parts
        text = _text_in(items)
        if not has_attachment(items):
            # `dataclasses.replace` gives the old parts beside the text, which may be new.
            files = tuple(each for each in parts if not isinstance(each, str))
            items = tuple(parts) if text == _text_in(parts) else files and (text, *files)
        self._set("role", Role(self.role))
        self._set("content", text)
        self._set("metadata", read_only(self.metadata or {}))
        self._set("parts", items)
        # A journal knows a batch's item by its attributes, and format 1 had no `parts`.
        if not items:
            vars(self).pop("parts", None)

    @property
    def value(self) -> T_co:
        """The validated answer of an agent that has a `schema`, and otherwise `content`."""
        return cast(T_co, self.metadata.get("value", self.content))

    @classmethod
    def system(cls, content: str, name: str | None = None) -> Self:
        """A message that sets the model's instructions."""
        return cls(Role.SYSTEM, content, name)

    @classmethod
    def user(cls, content: Content, name: str | None = None) -> Self:
        """A message from the user."""
        return cls(Role.USER, content, name)

    @classmethod
    def assistant(cls, content: str, name: str | None = None) -> Self:
        """A message from a model."""
        return cls(Role.ASSISTANT, content, name)

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> Message:
        """From what `to_dict` gives. A typed `value` comes back as plain data."""
        return to_message(data)

    def to_dict(self) -> dict[str, Any]:
        """Its attributes as JSON data. Any `parts` are in OpenAI's form, with the files' bytes."""
        return fields_as_data(self) | ({"parts": to_parts(self.parts)} if self.parts else {})

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        dump = core_schema.plain_serializer_function_ser_schema(
            cls.to_dict, return_schema=(data := core_schema.dict_schema())
        )
        return core_schema.no_info_plain_validator_function(
            to_message, json_schema_input_schema=data, serialization=dump
        )


def to_message(data: Message | Mapping[str, Any]) -> Message:
    """From what `to_dict` gives, or from an OpenAI-style message with no tool call."""
    if isinstance(data, Message):
        return data
    try:
        content = data.get("parts") or data["content"]
        content = content if isinstance(content, str) else list(map(_from_part, content))
        return Message(data["role"], content, data.get("name"), data.get("metadata"))
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"A message needs a role and content ({error!r}).") from None


def _from_part(part: Mapping[str, Any]) -> str | Image | Document:
    if image := part.get("image_url"):
        return Image(_no_path(image["url"]), detail=image.get("detail"))
    return Document(_no_path(part["file"]["file_data"])) if "file" in part else str(part["text"])


def _no_path(url: str) -> str:
    """A message may have come from a client, who must not be able to name a file of the server."""
    if not (url.startswith("data:") or url.lower().startswith(("http://", "https://"))):
        raise ValueError("A message's file must be a data URL or an http(s) URL.")
    return url


def _text_in(parts: Sequence[object]) -> str:
    return "\n\n".join(each for each in parts if isinstance(each, str))


LLMCallable: TypeAlias = Callable[[list[Message]], Awaitable[str]]
"""An async function from messages to text, which an `Agent` takes in place of a provider.

It cannot be told `max_tokens`, its tokens are estimated, and it has no price. So a token budget
can be passed by one reply, and a dollar budget is refused. If it makes engine calls, their tokens
replace the estimate. Its own call still holds a reservation, so a tight token budget refuses them.
A journal knows it by the agent's name and the function's name, and does not notice changed code.
"""


@dataclass
class Context:
    """The state of a pattern's run. Give each concurrent run its own.

    Attributes:
        task: What is being worked on. `Pattern.run` sets it.
        messages: A record of each run's task and replies. A task whose run did not end has
            `unanswered` in its metadata. Only a `Supervisor` sends it to a model. Store each
            message with `Message.to_dict`.
        metadata: Yours to use. A paused run's state does not store it.
        parent_id: The `id` of the context that this is a child of.
        id: Random, and unique to this context.
    """

    task: str
    messages: list[Message] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    parent_id: str | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex, kw_only=True)

    def child(self, task: str | None = None) -> Context:
        """A context for a part of the work, with its own copies of `messages` and `metadata`.

        A value that cannot be copied, such as a connection, is shared.
        """
        task = self.task if task is None else task
        return Context(task, list(self.messages), _copied(self.metadata), self.id)


def _copied(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except (TypeError, copy.Error):
        if isinstance(value, Mapping):
            return {key: _copied(item) for key, item in value.items()}
        return [_copied(item) for item in value] if isinstance(value, list) else value


@dataclass
class Result:
    """What a pattern returns. `str()` gives the output.

    Attributes:
        output: The answer.
        messages: The agents' replies, those of nested patterns included.
        metadata: `pattern_type`, `termination_reason`, and the keys that each pattern lists.
        duration_seconds: How long the run took.
        token_estimate: The tokens of everything beneath it: exact if the providers report them.
        cost_estimate: The dollars of the calls that had a price. `usage.usd` is `None` if some
            had none.
        usage: The whole cost, unconfirmed spend included.
    """

    output: str
    messages: list[Message] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    duration_seconds: float = 0.0
    token_estimate: int = 0
    cost_estimate: float = 0.0
    _: KW_ONLY
    usage: TokenUsage = field(default_factory=TokenUsage)

    def __post_init__(self) -> None:
        self.messages, self.metadata = with_private(self.messages), with_private(self.metadata)

    def __str__(self) -> str:
        return self.output

    def to_dict(self) -> dict[str, Any]:
        """Its attributes as JSON data. Like any serialised result, it holds no system prompt."""
        return fields_as_data(self)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        return dumped_by_to_dict(handler(source), "always")


def estimate_tokens(text: str) -> int:
    """About four bytes a token, which is near the truth for English."""
    return -(-len(text.encode(errors="surrogatepass")) // 4)
