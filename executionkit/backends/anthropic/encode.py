"""From a `ModelRequest` to the body of a request to Anthropic's Messages API."""

import re
from collections.abc import Mapping
from typing import Any

from ..._request import ModelRequest, ModelSettings, openai_fields
from .. import rules
from ..base import warn_unsupported
from ..http.adjustments import short_id
from ..http.decoder import read_arguments
from ..http.echo import THOUGHTS, is_unchanged
from ..http.encoder import Encoded, Target, merge_fields, without_repeated_schema
from ..http.schemas import fit_tool, for_anthropic
from ..reasoning import thinking_budget

Block = Mapping[str, Any]

_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}


def encode(request: ModelRequest, target: Target, streamed: bool) -> Encoded:
    settings = _settings(request, request.settings, target) if request.settings else {}
    fields, optional_schema = merge_fields(request, target, settings)
    body = _rename_fields(fields)
    body.update(model=target.model, max_tokens=request.max_tokens, stream=streamed)
    if request.tools:
        body["tools"] = [_tool(tool, target) for tool in request.tools]
    else:
        body.pop("tool_choice", None)  # It may come from extra_body, and is refused without tools.
    schema = for_anthropic(optional_schema["schema"]) if optional_schema else None
    if spec := body.get("response_format", {}).get("json_schema"):
        schema = spec.get("schema")  # The caller set `strict`, so it goes as it is.
        del body["response_format"]
    if schema:
        output = {"format": {"type": "json_schema", "schema": schema}}
        body["output_config"] = {**body.get("output_config", {}), **output}
    target.adjustments.drop_rejected(body)
    sent = schema if "output_config" in body else None
    system, body["messages"] = _messages(without_repeated_schema(request, target, sent), target)
    if system:
        body["system"] = system
    return Encoded(body, optional_schema)


def _settings(request: ModelRequest, settings: ModelSettings, target: Target) -> dict[str, Any]:
    fields = openai_fields(settings)
    if "logprobs" in fields:
        raise ValueError("Anthropic's API gives no log probabilities. Drop logprobs from settings.")
    if fields.pop("seed", None) is not None:
        warn_unsupported(target.model, "seed")
    if (effort := fields.pop("reasoning_effort", None)) == "none":
        is_refused = rules.DISABLED_THINKING in target.profile._rules
        fields["thinking"] = {"type": "between_tools" if is_refused else "disabled"}
    elif effort and rules.ADAPTIVE_THINKING in target.profile._rules:
        budget = thinking_budget(request, target.defaults, target.profile)
        if budget >= (request.max_tokens or 0):
            raise ValueError(
                f"{target.model} needs a max_tokens above {budget:,} to reason. Leave max_tokens "
                "unset, or drop reasoning from settings."
            )
        fields["thinking"] = {"type": "enabled", "budget_tokens": budget}
    elif effort:
        effort = "low" if effort == "minimal" else effort
        fields["output_config"] = {**target.defaults.get("output_config", {}), "effort": effort}
        if target.defaults.get("thinking", {}).get("type") in (None, "disabled"):
            fields["thinking"] = {"type": "adaptive"}
    if settings.cache is not None:
        own = target.defaults.get("cache_control")
        fields["cache_control"] = (own or {"type": "ephemeral"}) if settings.cache else None
    return fields


def _messages(request: ModelRequest, target: Target) -> tuple[list[Block], list[Block]]:
    """The system prompt, and turns that alternate between user and assistant."""
    system: list[Block] = []
    turns: list[Block] = []
    mark = {"cache_control": {"type": "ephemeral"}}
    for index, message in enumerate(request.marked_messages(mark)):
        try:
            role, blocks = _turn(message, target)
        except KeyError as missing:
            raise ValueError(f"Message {index} has a part with no {missing}.") from None
        if blocks and index in (request.cache_after or ()):
            blocks[-1] = {**blocks[-1], **mark}
        if role in ("system", "developer"):
            system += blocks
        elif turns and turns[-1]["role"] == role:
            turns[-1]["content"].extend(blocks)
        elif blocks:  # An empty message is rejected, though the model may have written it.
            turns.append({"role": role, "content": blocks})
    for turn in turns:
        turn["content"].sort(key=lambda block: block.get("type") != "tool_result")
    return system, turns


def _turn(message: Mapping[str, Any], target: Target) -> tuple[str, list[Block]]:
    role, blocks = message["role"], _blocks(message.get("content"))
    if role == "tool":
        result = {"type": "tool_result", "tool_use_id": _id(message.get("tool_call_id"))}
        return "user", [{**result, "content": blocks} if blocks else result]
    blocks += map(_tool_use, message.get("tool_calls") or ())
    own = target.adjustments.echoed(message, "messages") if blocks else ()
    if own and is_unchanged(message):
        return role, list(own)
    return role, [*(block for block in own if block.get("type") in THOUGHTS), *blocks]


def _blocks(content: Any) -> list[Block]:
    parts = content if isinstance(content, list | tuple) else [content or ""]
    blocks = map(_block, parts)
    return [each for each in blocks if each.get("type") != "text" or each["text"].strip()]


def _block(part: Any) -> Block:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        raise TypeError(f"A message's content must be text or parts, not {type(part).__name__}.")
    kind = part.get("type")
    marks = {"cache_control": part["cache_control"]} if "cache_control" in part else {}
    if kind == "image_url":
        image = part["image_url"]
        source = _source(image if isinstance(image, str) else image["url"])
        return {"type": "image", "source": source, **marks}
    if kind == "file" and "file_data" in part["file"]:
        return {"type": "document", "source": _source(part["file"]["file_data"]), **marks}
    return part  # Text is the same in both APIs, and any other block may be Anthropic's own.


def _source(url: str) -> Block:
    if url.startswith(("http://", "https://")):
        return {"type": "url", "url": url}
    head, _, data = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise ValueError("An image or file must be an http(s) URL, or data:TYPE;base64,DATA.")
    return {"type": "base64", "media_type": head.removeprefix("data:").split(";")[0], "data": data}


def _tool_use(call: Mapping[str, Any]) -> Block:
    function = call["function"]
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = read_arguments(arguments) or {}
    return {"type": "tool_use", "id": _id(call["id"]), "name": function["name"], "input": arguments}


def _id(call_id: str | None) -> str:
    """Another vendor's id may hold characters that this one rejects."""
    if not call_id:
        raise ValueError("A tool call and its result need an id. Use tool_message(id, text).")
    return call_id if re.fullmatch(r"[A-Za-z0-9_-]+", call_id) else short_id(call_id)


def _tool(tool: Mapping[str, Any], target: Target) -> Block:
    is_strict = rules.TOOL_PATTERNS in target.adjustments.rejected
    function = fit_tool(tool, without_patterns=is_strict).get("function")
    if function is None:
        return tool
    kept = {
        name: function[name] for name in ("name", "description", "strict") if function.get(name)
    }
    return {**kept, "input_schema": {"type": "object", **(function.get("parameters") or {})}}


def _rename_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the fields that have a counterpart. Others pass as they are."""
    body = dict(fields)
    if body.get("cache_control") is None:
        body.pop("cache_control", None)
    if stop := body.pop("stop", None):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if user := body.pop("user", None):
        body["metadata"] = {"user_id": user, **body.get("metadata", {})}
    choice = body.pop("tool_choice", None)
    if isinstance(choice, str):
        choice = {"type": _TOOL_CHOICES.get(choice, choice)}
    elif choice and "function" in choice:
        choice = {"type": "tool", "name": choice["function"]["name"]}
    if not body.pop("parallel_tool_calls", True) and choice != {"type": "none"}:
        choice = {**(choice or {"type": "auto"}), "disable_parallel_tool_use": True}
    if choice:
        body["tool_choice"] = choice
    return body
