"""Builders for OpenAI-style message dicts."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .._attachments import Content, has_attachment, read_content, with_parts
from .._util.checks import check_type
from .._util.frozen import plain
from ..types import LLMResponse, Prompt, ToolCall

MAX_MESSAGES = 100_000
_MAPPINGS = (dict, Mapping)  # The test for a dict is far quicker, so it goes first.


def system_message(content: str) -> dict[str, Any]:
    """A message that sets the model's instructions."""
    return {"role": "system", "content": content}


def user_message(content: Content | Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A message from the user: text, or a list of text, `Image`s, `Document`s or content parts."""
    return with_parts({"role": "user", "content": plain(content)})


def assistant_message(
    content: str | LLMResponse | None, tool_calls: Sequence[ToolCall] = ()
) -> dict[str, Any]:
    """A message from the model.

    Given a whole `LLMResponse`, it keeps the tool calls, and the thinking blocks and signatures
    that the vendor wants back in the next turn.
    """
    echo: Mapping[str, Any] = {}
    if isinstance(content, LLMResponse):
        tool_calls, echo = content.tool_calls, content.echo
        content = content.content
    message = {**plain(echo), "role": "assistant", "content": content or ""}
    if tool_calls:
        message["content"] = content or None
        message["tool_calls"] = [_tool_call(call) for call in tool_calls]
    return message


def tool_message(
    tool_call_id: str, content: Content | Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """The result of the tool call with that id. It may have images and documents too."""
    return with_parts({"role": "tool", "tool_call_id": tool_call_id, "content": content})


def _tool_call(call: ToolCall) -> dict[str, Any]:
    # Invalid arguments go back as "{}": servers reject a history that holds broken JSON.
    arguments = json.dumps(plain(call.arguments), ensure_ascii=False)
    function = {"name": call.name, "arguments": arguments}
    return {**plain(call.echo), "id": call.id, "type": "function", "function": function}


def copy_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Check a list of messages, and copy it so that nobody changes another's."""
    if not isinstance(messages, list | tuple):
        raise TypeError(
            f"Messages must be a list, not {type(messages).__name__}. "
            "For one piece of text, use [user_message(text)]."
        )
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise ValueError(f"A request takes 1 to {MAX_MESSAGES:,} messages, not {len(messages):,}.")
    for index, message in enumerate(messages):
        if not isinstance(message, _MAPPINGS) or not isinstance(message.get("role"), str):
            raise TypeError(
                f'Message {index} must be a dict with a "role", such as user_message(text). '
                "A list of text is one message only beside an Image or a Document."
            )
    return [with_parts(message) for message in messages]


def to_messages(prompt: Prompt, system: str | None = None) -> list[dict[str, Any]]:
    """A pattern's `prompt` and `system` arguments, as the messages to send."""
    check_type("system", system, str)
    if isinstance(prompt, str):
        if not prompt.strip():
            raise ValueError("prompt is empty. Give the model something to answer.")
        messages = [user_message(prompt)]
    elif has_attachment(prompt):
        messages = [user_message(read_content("prompt", prompt))]
    elif isinstance(prompt, list | tuple):
        messages = copy_messages(prompt)
    else:
        raise TypeError(f"prompt must be a str or a list of messages, not {type(prompt).__name__}.")
    if not system:
        return messages
    first = messages[0]
    if first["role"] == "system" and isinstance(first.get("content"), str):
        # Some chat templates allow only one system message.
        return [{**first, "content": f"{system}\n\n{first['content']}"}, *messages[1:]]
    return [system_message(system), *messages]


def spent_on_reasoning(response: LLMResponse) -> str:
    """A sentence for the error about a cut reply, if reasoning took most of its limit."""
    tokens = response._counts.reasoning
    if tokens * 2 <= response.output_tokens and len(response.reasoning) <= len(response.content):
        return ""
    spent = f"{tokens:,} of those tokens" if tokens else "most of that"
    return (
        f" The model spent {spent} on reasoning, which counts toward the limit; "
        'ModelSettings(reasoning="low") asks for less.'
    )
