"""An upper bound on the input tokens of a request's text, without a tokenizer.

No token is shorter than a byte, so UTF-8 size bounds the count. The allowances cover what
vendors add.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .._attachments import is_attachment

PER_REQUEST = 128  # Chat templates add a default system prompt; llama.cpp's took 24 tokens.
PER_MESSAGE = 8  # Role markers took about 6.
HIDDEN_PROMPT = 1024  # Vendors explain tools and schemas to the model in a prompt of their own.
# The vendor writes the definition of a tool such as bash. Anthropic lists up to 1,234 tokens for
# one, and 7,550 for a toolset.
PER_VENDOR_TOOL, PER_TOOLSET = 2048, 12_000
CACHE_MARKS = "cache_control", "prompt_cache_options", "prompt_cache_breakpoint"
_NUMBER = int | float
_JSON = json.JSONEncoder(
    ensure_ascii=False, default=lambda each: dict(each) if isinstance(each, Mapping) else str(each)
)
as_json = _JSON.encode


def added_bound(messages: Sequence[Mapping[str, Any]], has_hidden_prompt: bool) -> int:
    """For messages that follow a prompt of a known size. The vendor's own text may change too."""
    return PER_REQUEST + HIDDEN_PROMPT * has_hidden_prompt + sum(map(_message_size, messages))


def input_bound(messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> int:
    size = PER_REQUEST + sum(map(_message_size, messages))
    if options.get("tools") or options.get("response_format"):
        size += HIDDEN_PROMPT + sum(map(_definition_size, options.get("tools") or ()))
    return size + fields_bound(options)


def fields_bound(fields: Mapping[str, Any]) -> int:
    """Any field with text in it may end up in the prompt."""
    return sum(
        [size_of(each) for each in fields.values() if each and not isinstance(each, _NUMBER)]
    )


def schema_bound(schema: object) -> int:
    """The bound for an output schema, which `count_tokens` is not shown."""
    return HIDDEN_PROMPT + size_of(schema) if schema else 0


def _definition_size(tool: Mapping[str, Any]) -> int:
    if (kind := tool.get("type") or "function") in ("function", "custom", "namespace"):
        return 0
    return PER_TOOLSET if "toolset" in kind else PER_VENDOR_TOOL


def _message_size(message: Mapping[str, Any]) -> int:
    size = PER_MESSAGE
    for key, value in message.items():
        if key == "content" and isinstance(value, list | tuple):
            size += sum(size_of(part) for part in value if not is_attachment(part))
        elif key != "role" and value is not None:
            size += size_of(value)
    return size


def size_of(value: object) -> int:
    if not isinstance(value, str):
        value = as_json(value)
    return len(value) if value.isascii() else len(value.encode(errors="surrogatepass"))
