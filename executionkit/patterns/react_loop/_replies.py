"""Asking for a loop's next reply, and sending back one that is no answer."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..._parsing.json_text import whole_value, without_thinking
from ..._parsing.output_schema import OutputSchema
from ..._parsing.repair import CORRECT_THE_JSON, REJECTED, repair_of
from ..._request import ModelSettings
from ...engine.attempt import Call
from ...engine.deltas import TypedOutput
from ...engine.messages import assistant_message, system_message, user_message
from ...engine.provider_info import ProviderInfo, read_providers
from ...provider import LLMProvider
from ...types import LLMResponse
from .._run import PatternRun
from ._history import History
from ._toolbox import Tools
from ._window import Message, text_tokens

MAX_REPAIRS = 3  # As in `structured`.
_GO_ON = "Make a real tool call if you need one. Otherwise, give your answer."
_AUTO, _NO_TOOLS = ModelSettings(tool_choice="auto"), ModelSettings(tool_choice="none")
# Elsewhere, constrained output may keep the model from calling a tool, and make it guess.
_CONSTRAINS_ONLY_ANSWERS = ("anthropic", "openai")


class Replies:
    """The model's side of one loop. Rejected replies are no part of the transcript.

    Attributes:
        value: What the last reply answered, if it did.
        rejected: The text of the replies since the last tool call that did not fit the schema.
        problems: What was wrong with each.
        fault: What the last reply was, if it was not even an attempt at an answer.
    """

    value: Any = None
    fault: str | None = None

    def __init__(
        self, run: PatternRun, provider: LLMProvider, tools: Tools, schema: object
    ) -> None:
        self._run, self._provider, self._tools = run, provider, tools
        self._output = None
        if schema is not None:
            self._output = OutputSchema(schema, constrained=ProviderInfo(provider).supports_schema)
        self.rejected: list[str] = []
        self.problems: list[str] = []
        self._repairs: list[Message] = []
        self._correction: list[Message] = []

    async def ask(self, history: History, *, had_calls: bool, is_last: bool) -> LLMResponse:
        def call_for(window: list[Message], has_room: bool) -> Call:
            return self._call(window, had_calls, goes_on=has_room and not is_last)

        return await history.send(call_for, sum(map(text_tokens, self._repairs + self._correction)))

    def _call(self, window: list[Message], had_calls: bool, goes_on: bool) -> Call:
        output, tools, extra = self._output, self._tools.schemas, self._repairs + self._correction
        # A choice that forces a tool call would never let the model answer.
        settings = _AUTO if had_calls and _forces_a_call(self._run.settings) else None
        options, typed = {}, None
        if output:
            window = _with_instruction(window, output.instruction, bool(tools))
            typed = TypedOutput(output.is_wrapped, shows_text=False)
            vendors = (each.profile._vendor for each in read_providers(self._provider))
            if not tools or all(each in _CONSTRAINS_ONLY_ANSWERS for each in vendors):
                options = output.options
            elif output.options and len(self.problems) > (not had_calls):
                options, settings = output.options, _NO_TOOLS
        is_continued = bool(tools and goes_on and not extra)
        keywords = {"tools": tools, "settings": settings, **options}
        return self._run._call(
            self._provider, window + extra, keywords, is_continued=is_continued, typed_output=typed
        )

    def accept(self, reply: LLMResponse) -> bool:
        """Whether a reply calls tools or answers. If not, the next request says what was wrong."""
        self._correction, self.fault = [], None
        if reply.has_tool_calls:
            self.rejected, self.problems, self._repairs = [], [], []
            return True
        if fault := why_no_answer(reply, self._tools.names):
            self.fault, self._correction = fault, _send_back(reply.content, fault, _GO_ON)
            return False
        try:
            self.value = self.read(reply.content)
        except ValueError as error:
            self.rejected.append(reply.content)
            self.problems.append(str(error) or REJECTED)
            self._repairs += _send_back(reply.content, self.problems[-1], CORRECT_THE_JSON)
            return False
        return True

    def read(self, text: str) -> Any:
        return self._output.read(text) if self._output else text

    def why_stopped(self, max_rounds: int) -> str:
        go_on = "Raise max_rounds, or pass .partial as messages= to go on."
        if self.fault:
            return (
                f"The model gave no answer in {max_rounds} rounds. Its last reply is in "
                f'.metadata["response"]. {self.fault} Check that the server parses this '
                f"model's tool calls, or use another model. {go_on}"
            )
        if self.problems:
            more = "Simplify" if len(self.problems) > MAX_REPAIRS else "Raise max_rounds, simplify"
            return (
                f"No answer fitted the schema, out of {len(self.problems)}. {more} the schema, or "
                f"use a stronger model. The last problem: {self.problems[-1]}"
            )
        return f"The model was still calling tools after {max_rounds} rounds. {go_on}"


def _send_back(text: str, problem: str, instruction: str) -> list[Message]:
    repair = repair_of(text, problem, instruction)
    return [assistant_message(repair.reply), user_message(repair.request)]


def _with_instruction(window: Sequence[Message], text: str, has_tools: bool) -> list[Message]:
    """In the system message, which is the same in every round and so can be cached."""
    text = (
        f"Call any tools that you need first. For your final answer: {text}" if has_tools else text
    )
    first, *rest = window
    if first["role"] == "system" and isinstance(first.get("content"), str):
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    return [system_message(text), *window]


def _forces_a_call(settings: ModelSettings) -> bool:
    choice = (settings.extra_body or {}).get("tool_choice", settings.tool_choice)
    return choice not in (None, "auto", "none", {"type": "auto"}, {"type": "none"})


# How chat templates open a tool call. A server that does not parse one leaves it in the text.
_OPENER = (
    r"<(?:\w+:)?(?:(?:tool|function)[_-]?(?:calls?|use|code|request)|invoke|function)(?=[>= ])"
    r"|<[|\uff5c](?:tool|python_tag)|\[TOOL_(?:CALLS|REQUEST)\]|```tool|\bto=functions\.|functools\["
)
_CALL_ON_A_LINE = re.compile(rf"^[ \t]*(?:{_OPENER})", re.MULTILINE | re.IGNORECASE)
_CALL_IN_A_LINE = re.compile(rf"(?<!`)(?:{_OPENER})", re.IGNORECASE)
_NAME_KEYS = ("name", "tool", "tool_name", "function", "function_name", "action", "recipient_name")
_ARGUMENT_KEYS = re.compile(r"(?:\w+_)?(?:arguments|args|parameters|params|input)")
_HOLDERS = ("tool_calls", "tool_call", "tool_use", "tool_uses", "function", "function_call")
_MAX_STARTS = 20


def why_no_answer(reply: LLMResponse, tools: Collection[str]) -> str | None:
    """What a whole reply with no tool calls is, in words for the model, if it is no answer."""
    text = without_thinking(reply.content).strip()
    if not text:
        return (
            "It held only reasoning."
            if reply.reasoning or reply.content.strip()
            else "It was empty."
        )
    if tools and (_has_tagged_call(text, tools) or _has_json_call(text, tools)):
        return "It wrote a tool call as text, so the tool was not run."
    return None


def _has_tagged_call(text: str, tools: Collection[str]) -> bool:
    name = "|".join(map(re.escape, tools))
    opener = _CALL_IN_A_LINE.search(text)
    if opener and re.search(rf"\b(?:{name})\b", text[opener.end() : opener.end() + 200]):
        return True
    alone = rf"(?:```\w*\s)?\[?(?:functions\.)?(?:{name})\s?(?:\(.*\)|\{{.*\}})\]?(?:\s?```)?"
    marked = rf"^<({name})>.*</\1>\Z|^Action: ?(?:{name})\s*\nAction Input:"
    marked += rf"|(?<=[.!]\n)\n?(?:{name})\([^\n]*\)\Z"  # After a colon, it may be an example.
    return bool(
        _CALL_ON_A_LINE.search(text)
        or re.fullmatch(alone, text, re.DOTALL)
        or re.search(marked, text[-10_000:], re.MULTILINE | re.DOTALL)
    )


def _has_json_call(text: str, tools: Collection[str]) -> bool:
    """A call with prose on both sides is being quoted, and not made."""
    first_line = text.partition("\n")[0].rstrip() if text.startswith(("{", "[")) else ""
    return _ends_in_json_call(text, tools) or _ends_in_json_call(first_line, tools)


def _ends_in_json_call(text: str, tools: Collection[str]) -> bool:
    text = text.removesuffix("```").rstrip()
    if not text.endswith(("}", "]")):
        return False
    starts = re.finditer(r"(?:^|(?<=[.:;] )|(?<=```json))[{\[]", text, re.MULTILINE)
    for start in [each.start() for each in starts][-_MAX_STARTS:]:
        try:
            if (found := whole_value(text[start:])) and _is_call(found.value, tools):
                return True
        except ValueError:  # It is nested too deeply to be a call.
            continue
    return False


def _is_call(value: Any, tools: Collection[str]) -> bool:
    if isinstance(value, list):
        return any(_is_call(each, tools) for each in value)
    if not isinstance(value, Mapping):
        return False
    is_named = any(str(value.get(key)).removeprefix("functions.") in tools for key in _NAME_KEYS)
    if is_named and any(_ARGUMENT_KEYS.fullmatch(key) for key in value):
        return True
    return any(_is_call(value.get(key), tools) for key in _HOLDERS)
