"""From a `ModelRequest` to the body of a Chat Completions request."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..._attachments import as_list, is_attachment, to_parts
from ..._request import ModelRequest, openai_fields
from .. import rules
from ..base import warn_unsupported
from ..http.adjustments import FROM_TOOL, is_short_id, short_id
from ..http.echo import ECHO_KEYS
from ..http.encoder import Encoded, Target, merge_fields, without_repeated_schema
from ..http.schemas import fit_tool, for_openai
from ..turns import merge_user_turns, without_system_role

Message = Mapping[str, Any]

# Gemini takes this in place of a signature, on a call that another model made.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
BREAKPOINT = "prompt_cache_breakpoint"
_FILE_LEFT_OUT = "[an image or a file is left out, since this model cannot be shown one]"


def encode(request: ModelRequest, target: Target, streamed: bool) -> Encoded:
    body, _ = encoded = common_fields(request, target)
    rejected = target.adjustments.rejected
    messages = [_adapt(each, rejected) for each in fit_turns(request, target, body)]
    if any(each["role"] == "tool" for each in messages):
        messages = merge_user_turns(_with_files_after_results(messages, rejected))
    if rules.FILE_PARTS in rejected:
        messages = list(map(_with_files_as_images, messages))
    if rules.LOGPROBS_FLAG in rejected and body.get("logprobs") is True:
        body["logprobs"] = body.pop("top_logprobs", None) or 1
    body["messages"] = list(map(with_breakpoint, messages)) if request.cache_after else messages
    body[target.adjustments.limit_name] = request.max_tokens
    body["stream"] = streamed  # Some gateways stream unless told not to.
    options = body.pop("stream_options", {})
    if streamed:
        body["stream_options"] = {**options, "include_usage": True}
    target.adjustments.drop_rejected(body)
    return encoded


def common_fields(request: ModelRequest, target: Target) -> Encoded:
    """All but the messages and the limit, under the names that Chat Completions gives them."""
    body, schema = encoded = merge_fields(request, target, openai_fields(request.settings))
    is_off = request.settings is not None and request.settings.cache is False
    if (is_off or request.cache_after is not None) and takes_marks(target.adjustments.rejected):
        body.setdefault("prompt_cache_options", {"mode": "explicit"})  # Only marks are written.
    elif is_off:
        warn_unsupported(target.model, "cache=False")  # These servers cache without being asked.
    body["model"] = target.model
    if request.tools:
        is_strict = rules.TOOL_PATTERNS in target.adjustments.rejected
        body["tools"] = [fit_tool(tool, without_patterns=is_strict) for tool in request.tools]
    else:  # These are refused without tools, and `extra_body` puts them on every request.
        body.pop("tool_choice", None)
        body.pop("parallel_tool_calls", None)
    if schema:
        strict = for_openai(schema["schema"])
        spec = {**schema, "schema": strict, "strict": True} if strict else schema
        body["response_format"] = {"type": "json_schema", "json_schema": spec}
    return encoded


def takes_marks(rejected: frozenset[str]) -> bool:
    return rules.FREE_CACHE_WRITES in rejected and rules.CACHE_MARKS not in rejected


def with_breakpoint(message: Message) -> Message:
    """Move the mark that `fit_turns` put on a message to its last part, where OpenAI takes it."""
    if BREAKPOINT not in message:
        return message
    kept = {name: value for name, value in message.items() if name != BREAKPOINT}
    *earlier, last = to_parts(as_list(message["content"]))
    return {**kept, "content": [*earlier, {**last, BREAKPOINT: message[BREAKPOINT]}]}


def fit_turns(request: ModelRequest, target: Target, body: Mapping[str, Any]) -> Sequence[Message]:
    """The messages for a `body` that `common_fields` gave."""
    rejected, mark = target.adjustments.rejected, {BREAKPOINT: {"mode": "explicit"}}
    spec = body.get("response_format", {}).get("json_schema", {}) if request.shared else {}
    if spec.get("strict") and rules.UNMARKED_CACHE not in target.profile._rules:
        request = without_repeated_schema(request, target, spec.get("schema"))
    messages = request.messages
    if request.cache_after and takes_marks(rejected):
        marked = enumerate(request.marked_messages(mark))
        messages = [each | mark if at in request.cache_after else each for at, each in marked]
    is_refused = rules.SYSTEM_ROLE in rejected
    return merge_user_turns(without_system_role(messages) if is_refused else messages)


def _adapt(part: Message, rejected: frozenset[str]) -> Message:
    """A message or a tool call, without what the server would reject, and with what it needs."""
    if part.get("role") in ("user", "system"):
        return part
    if part.get("role") == "assistant" and rules.MISSING_REASONING in rejected:
        part = {**part, "reasoning_content": part.get("reasoning_content") or ""}
    unwanted = {*ECHO_KEYS, *rejected.intersection(rules.ECHO_FIELDS)}
    kept = {
        name: value
        for name, value in part.items()
        if name not in unwanted and (value is not None or name == "content")
    }
    if calls := kept.pop("tool_calls", None):
        if rules.MISSING_SIGNATURE in rejected:  # Only the first call of a turn has one.
            calls = [{"extra_content": _NO_SIGNATURE, **calls[0]}, *calls[1:]]
        kept["tool_calls"] = [_adapt(call, rejected) for call in calls]
    if "function" in kept and not kept["function"].get("arguments"):
        kept["function"] = {**kept["function"], "arguments": "{}"}
    if rules.LONG_IDS in rejected:
        for name in kept.keys() & {"id", "tool_call_id"}:
            kept[name] = kept[name] if is_short_id(kept[name]) else short_id(kept[name])
    return kept


def _with_files_as_images(message: Message) -> Message:
    def as_image(part: Any) -> Any:
        match part:
            case {"type": "file", "file": {"file_data": url}}:
                return {"type": "image_url", "image_url": {"url": url}}
        return part

    parts = message.get("content")
    has_parts = isinstance(parts, list | tuple)
    return {**message, "content": list(map(as_image, as_list(parts)))} if has_parts else message


def _with_files_after_results(
    messages: Sequence[Message], rejected: frozenset[str]
) -> Iterator[Message]:
    """A tool's result can hold only text, so its files follow the results in a user message."""
    is_refused = rules.TOOL_FILES in rejected
    for is_result, group in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        after: list[Any] = []
        for message in group:
            parts = message.get("content")
            if is_result and isinstance(parts, list | tuple) and any(map(is_attachment, parts)):
                note = _FILE_LEFT_OUT if is_refused else "[in the next message]"
                text = "\n".join(note if is_attachment(each) else each["text"] for each in parts)
                message = {**message, "content": text}
                after += [f"{FROM_TOOL}{message['tool_call_id']}:"]
                after += filter(is_attachment, parts)
            yield message
        if after and not is_refused:
            yield {"role": "user", "content": to_parts(after)}
