"""From a `ModelRequest` to the body of a request to the Responses API."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..._request import ModelRequest
from ..base import warn_unsupported
from ..http.adjustments import short_id
from ..http.echo import is_unchanged
from ..http.encoder import Encoded, Target
from ..reasoning import is_reasoning
from .encode import BREAKPOINT, common_fields, fit_turns, with_breakpoint

Item = Mapping[str, Any]

_MAX_ID_CHARS = 64


def encode(request: ModelRequest, target: Target, streamed: bool) -> Encoded:
    body, _ = encoded = common_fields(request, target)
    messages = map(with_breakpoint, fit_turns(request, target, body))
    _refuse_or_drop(body, target.model)
    _rename(body)
    if target.profile.reasons is not None and is_reasoning(
        request, target.defaults, target.profile
    ):
        _include(body, "reasoning.encrypted_content")  # A model that does not reason refuses this.
    try:
        body["input"] = [item for message in messages for item in _items(message, target)]
    except KeyError as missing:
        raise ValueError(f"A message or one of its parts has no {missing}.") from None
    body.update(max_output_tokens=request.max_tokens, stream=streamed)
    body.setdefault("store", False)
    target.adjustments.drop_rejected(body)
    return encoded


def is_needed_by(request: ModelRequest) -> bool:
    """Chat Completions takes no document by its URL, and none of OpenAI's own tools."""
    lists = (each["content"] for each in request.messages if type(each.get("content")) is list)
    if any("file_url" in _part(part) for parts in lists for part in parts):
        return True
    return any(tool.get("type") not in ("function", "custom") for tool in request.tools or ())


def _refuse_or_drop(body: dict[str, Any], model: str) -> None:
    for name in "stop", "background":
        if body.pop(name, None):
            raise ValueError(
                f"This call to {model} uses the Responses API, on which {name} cannot be set. Drop "
                'it, or give the provider api="chat" if the model can do this call there.'
            )
    for hint in "seed", "frequency_penalty", "presence_penalty":
        if body.pop(hint, None):
            warn_unsupported(model, hint)
    body.pop("stream_options", None)


def _rename(body: dict[str, Any]) -> None:
    if effort := body.pop("reasoning_effort", None):
        body["reasoning"] = {**body.get("reasoning", {}), "effort": effort}
    if verbosity := body.pop("verbosity", None):
        body["text"] = {**body.get("text", {}), "verbosity": verbosity}
    if output := body.pop("response_format", None):
        if spec := output.get("json_schema"):
            output = {"type": "json_schema", "name": "output", "strict": False, **spec}
        body["text"] = {**body.get("text", {}), "format": output}
    if body.pop("logprobs", None):
        _include(body, "message.output_text.logprobs")
    if isinstance(choice := body.get("tool_choice"), Mapping) and "function" in choice:
        body["tool_choice"] = {"type": "function", **choice["function"]}
    if "tools" in body:
        body["tools"] = [_tool(each) for each in body["tools"]]


def _include(body: dict[str, Any], name: str) -> None:
    body["include"] = list(dict.fromkeys([*body.get("include", ()), name]))


def _tool(tool: Item) -> Item:
    if "function" not in tool:
        return tool
    # Unless `strict` is stated, the server makes every parameter required.
    return {"type": "function", "strict": False, "parameters": None, **tool["function"]}


def _items(message: Item, target: Target) -> Iterator[Item]:
    role, content = message["role"], message.get("content") or ""
    if role == "tool":
        call_id = _id(message["tool_call_id"])
        yield {"type": "function_call_output", "call_id": call_id, "output": _content(content)}
    elif role != "assistant":
        yield {"role": role, "content": _content(content)}
    elif (own := target.adjustments.echoed(message, "responses")) and is_unchanged(message):
        yield from own
    else:
        if content:
            text = content if isinstance(content, str) else "".join(p["text"] for p in content)
            yield {"type": "message", "role": role, "content": text}
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"].get("arguments") or "{}"
            asked = {"call_id": _id(call["id"]), "name": name, "arguments": arguments}
            yield {"type": "function_call", **asked}


def _id(call_id: str) -> str:
    return call_id if len(call_id) <= _MAX_ID_CHARS else short_id(call_id)


def _content(content: Any) -> Any:
    return content if isinstance(content, str) else [_part(each) for each in content]


def _part(part: Any) -> Any:
    is_marked = isinstance(part, Mapping) and BREAKPOINT in part
    return (
        {**_unmarked_part(part), BREAKPOINT: part[BREAKPOINT]}
        if is_marked
        else _unmarked_part(part)
    )


def _unmarked_part(part: Any) -> Any:
    match part:
        case str(text) | {"type": "text", "text": text}:
            return {"type": "input_text", "text": text}
        case {"type": "image_url", "image_url": image}:
            url, detail = (
                (image, None) if isinstance(image, str) else (image["url"], image.get("detail"))
            )
            return {"type": "input_image", "image_url": url, "detail": detail or "auto"}
        case {"type": "file", "file": {"file_data": str(url)}} if url.startswith("http"):
            return {"type": "input_file", "file_url": url}
        case {"type": "file", "file": file}:
            return {"type": "input_file", **file}
    return part  # It may be in this API's own form.
