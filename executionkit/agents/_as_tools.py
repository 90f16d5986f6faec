"""Agents and teams as tools: and what one agent's tool calls tell the next."""

import re
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from typing import Any

from ..errors import ToolError
from ..patterns.react_loop._toolbox import AgentTool
from ..types import Tool
from .types import Message, Role, to_message

_TASK = {"type": "string", "description": "What to do. It sees nothing of the conversation."}


def tool_name(name: str) -> str:
    """Vendors take only ASCII, so a name in another script is written as its code points."""
    spelled = re.sub(r"[^\x00-\x7f]", lambda char: f"u{ord(char[0]):x}", name)
    return re.sub(r"[^A-Za-z0-9_-]+", "_", spelled)[:64]


def task_tool(name: str, description: str, run: Callable[[str], Awaitable[object]]) -> Tool:
    async def execute(task: str) -> object:
        if not task.strip():
            raise ToolError("task is empty. Say what to do.")
        return await run(task)

    parameters = {
        "type": "object",
        "properties": {"task": _TASK},
        "required": ["task"],
        "additionalProperties": False,
    }
    # Running it again repeats nothing: a journal or a state has each tool call that it made.
    return AgentTool(name, description, parameters, execute, timeout=None, idempotent=True)


def work_before_handoff(
    giver: str, work: tuple[str, Sequence[Mapping[str, Any]]], handoffs: Container[str]
) -> list[Message]:
    """What the next agent is told. Tool calls become text, since it may lack those tools."""
    passed = Message(Role.TOOL, "I have passed this conversation to you.", giver)
    summary, transcript = work
    earlier = [Message(Role.TOOL, summary, giver)] if summary else []
    return [*earlier, *tool_results(giver, transcript, handoffs), passed]


def tool_results(
    agent: str, transcript: Sequence[Mapping[str, Any]], handoffs: Container[str]
) -> list[Message]:
    calls = [call["function"] for each in transcript for call in each.get("tool_calls", ())]
    results = [each for each in transcript if each["role"] == "tool"]  # In the order of the calls.
    return [
        to_message({**result, "name": f"{agent}'s call of {call['name']} {call['arguments']}"})
        for call, result in zip(calls, results, strict=False)  # A cut reply's calls have none.
        if call["name"] not in handoffs
    ]
