"""Fitting a JSON Schema to the subset that vendors can enforce while they sample."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_ANTHROPIC_KEYWORDS = {
    *("$defs", "$ref", "definitions", "allOf", "anyOf", "const", "enum", "type", "items"),
    *("properties", "required", "additionalProperties", "description", "title"),
}
_ANTHROPIC_FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "uri", "ipv4", "ipv6", "uuid"),
)


class _Unfit(Exception):
    """Enforcing the subset would forbid values that the schema is there to allow."""


def for_openai(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """The schema for strict mode, which has no optional fields and no free-form objects."""
    try:
        return _close(schema, anthropic=False) if schema.get("type") == "object" else None
    except _Unfit:
        return None


def for_anthropic(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """The schema without the constraints that Anthropic rejects. The caller still checks them."""
    try:
        return _close(schema, anthropic=True)
    except _Unfit:
        return None


def _close(schema: object, anthropic: bool) -> dict[str, Any]:
    if not isinstance(schema, Mapping) or schema.keys() & {"patternProperties", "prefixItems"}:
        raise _Unfit
    node = dict(schema)
    if not node.keys() & {"type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"}:
        raise _Unfit
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
        node.pop("discriminator", None)
    for name in node.keys() & {"properties", "$defs", "definitions"}:
        node[name] = {key: _close(part, anthropic) for key, part in node[name].items()}
    for name in node.keys() & {"anyOf", "allOf"}:
        node[name] = [_close(part, anthropic) for part in node[name]]
    if len(node.get("allOf", ())) > 1:
        raise _Unfit  # Closed objects would exclude each other's fields.
    if "items" in node:
        node["items"] = _close(node["items"], anthropic)
    if "object" in node.get("type", ()):
        fields, required = set(node.get("properties", ())), set(node.get("required", ()))
        free = node.get("additionalProperties", not fields) is not False
        if free or required - fields or (fields - required and not anthropic):
            raise _Unfit
        node["additionalProperties"] = False
    if not anthropic:
        return node
    return {
        name: value
        for name, value in node.items()
        if name in _ANTHROPIC_KEYWORDS or (name == "format" and value in _ANTHROPIC_FORMATS)
    }
