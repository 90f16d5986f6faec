"""An agent's messages, as a provider is sent them."""

from collections.abc import Sequence
from typing import Any

from .._attachments import has_attachment, to_parts
from .._request import TRIMMING_KEY
from ..patterns.react_loop._history import PINNED
from .types import Message, Role


def as_sent(
    messages: Sequence[Message], agent: str, pins_task: bool = False
) -> list[dict[str, Any]]:
    """One system message and then turns that alternate, which is all that some servers take.

    Others' replies become the user's turns. `pins_task` tells a tool loop which one the user wrote.
    """
    ordered = sorted(messages, key=lambda message: message.role is not Role.SYSTEM)
    turns: list[tuple[str, list[Any]]] = []
    task = None
    for number, message in enumerate(ordered, 1):
        role, text = message.role, message.content
        parts = message.parts or [text]
        # A reply in last place is there to be answered, even if it is the agent's own.
        to_answer = message.name and (message.name != agent or number == len(ordered))
        # Vendors refuse a tool message that answers no call.
        if role is Role.TOOL or (role is Role.ASSISTANT and to_answer):
            role, source = Role.USER, f"From {message.name or 'a tool'}:"
            parts = [source, *parts] if message.parts else [f"{source}\n{text}"]
        if turns and turns[-1][0] == role:
            turns[-1][1].extend(parts)
        else:
            turns.append((role.value, list(parts)))
        task = len(turns) - 1 if message.role is Role.USER else task
    sent: list[dict[str, Any]] = [
        {"role": role, "content": to_parts(parts) if has_attachment(parts) else "\n\n".join(parts)}
        for role, parts in turns
    ]
    if pins_task and task is not None:
        sent[task][TRIMMING_KEY] = PINNED
    return sent


# In the metadata of a message that asks for a decision: the options for constrained output.
DECISION = "executionkit.decision"


def check_messages(name: str, messages: object) -> None:
    if not isinstance(messages, list | tuple) or not all(isinstance(m, Message) for m in messages):
        raise TypeError(f"{name} must be a list of Message, such as [Message.user(text)].")


def task_in(messages: Sequence[Message]) -> str:
    """The text that an agent is to answer, without the tool results that a hand-off adds."""
    said = (each for each in reversed(messages) if each.role not in (Role.TOOL, Role.SYSTEM))
    return next(said, messages[-1]).content
