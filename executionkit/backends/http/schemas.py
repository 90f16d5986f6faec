"""Fitting a JSON Schema to the subset that vendors can enforce while they sample."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..._util.frozen import plain

_DEFINITIONS = {"$defs", "definitions"}
_ANTHROPIC_KEYWORDS = {
    *(*_DEFINITIONS, "anyOf", "const", "enum", "type", "items"),
    *("properties", "required", "additionalProperties", "description", "title"),
}
_OPENAI_KEYWORDS = {
    *(*_ANTHROPIC_KEYWORDS, "pattern", "minLength", "maxLength", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_OPENAI_FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uuid"),
)
_ANTHROPIC_FORMATS = (*_OPENAI_FORMATS, "uri")
# A look-around or a back-reference, which no grammar can express.
_NOT_REGULAR = re.compile(r"\(\?(<?[=!]|P=)|\\[1-9k]")


class _CannotEnforce(Exception):
    """Enforcing the subset would forbid values that the schema is there to allow."""


def for_openai(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """The schema for strict mode: no optional fields, free-form objects or unknown keywords."""
    try:
        closed = _close(schema, anthropic=False)
    except _CannotEnforce:
        return None
    return closed if closed.get("type") == "object" and "anyOf" not in closed else None


def for_anthropic(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """The schema without the constraints that Anthropic rejects. The caller still checks them."""
    try:
        return _close(schema, anthropic=True)
    except _CannotEnforce:
        return None


def has_all_of(fitted: Any, schema: Any) -> bool:
    """Whether fitting left out nothing that a model needs to be told."""
    if isinstance(schema, Mapping) and isinstance(fitted, Mapping):
        names = schema.keys() - {"$schema", "default"}
        return all(name in fitted and has_all_of(fitted[name], schema[name]) for name in names)
    if isinstance(schema, list) and isinstance(fitted, list):
        return all(map(has_all_of, fitted, schema))
    return bool(fitted == schema)


def _close(schema: object, anthropic: bool) -> dict[str, Any]:
    if not isinstance(schema, Mapping) or schema.keys() & {"patternProperties", "prefixItems"}:
        raise _CannotEnforce
    node = dict(schema)
    if "properties" in node and node.keys() & {"allOf", "$ref"}:
        raise _CannotEnforce  # Closed objects would exclude each other's fields.
    if parts := node.pop("allOf", None):
        if len(parts) > 1 or not isinstance(parts[0], Mapping):
            raise _CannotEnforce
        return _close({**parts[0], **node}, anthropic)
    literal = anthropic and node.keys() & {"enum", "const"}  # OpenAI wants their type as well.
    if not (literal or node.keys() & {"type", "$ref", "anyOf", "oneOf"}):
        raise _CannotEnforce
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    for name in node.keys() & {"properties", *_DEFINITIONS}:
        node[name] = {key: _close(part, anthropic) for key, part in node[name].items()}
    if "$ref" in node:
        if node["$ref"] != "#" and not node["$ref"].startswith(("#/$defs/", "#/definitions/")):
            raise _CannotEnforce  # Its target may be named by a keyword that is left out.
        beside = {"$ref", *_DEFINITIONS, *(["description"] if anthropic else [])}
        return {name: value for name, value in node.items() if name in beside}
    if "anyOf" in node:
        node["anyOf"] = [_close(part, anthropic) for part in node["anyOf"]]
    if "items" in node:
        node["items"] = _close(node["items"], anthropic)
    elif "array" in node.get("type", ()) and not anthropic:
        raise _CannotEnforce
    if "object" in node.get("type", ()):
        fields, required = set(node.get("properties", ())), set(node.get("required", ()))
        free = node.get("additionalProperties", not fields) is not False
        if free or required - fields or (fields - required and not anthropic):
            raise _CannotEnforce
        node["additionalProperties"] = False
    if _NOT_REGULAR.search(str(node.get("pattern", ""))):
        del node["pattern"]
    keywords = _ANTHROPIC_KEYWORDS if anthropic else _OPENAI_KEYWORDS
    formats = _ANTHROPIC_FORMATS if anthropic else _OPENAI_FORMATS
    return {
        name: value
        for name, value in node.items()
        if name in keywords or (name == "format" and value in formats)
    }


_COMBINATIONS = ("oneOf", "anyOf", "allOf")
_MAX_DEPTH = 3  # Of choices within choices, which may refer to each other.
_HOLD_VALUES = ("const", "default", "enum", "examples")
_HOLD_NAMES = ("properties", "$defs", "definitions")


def fit_tool(tool: Mapping[str, Any], *, without_patterns: bool) -> Mapping[str, Any]:
    """An OpenAI-style tool. What cannot be said as a keyword is said in a description."""
    function = tool.get("function")
    schema = function and function.get("parameters")
    if not (function and schema and (without_patterns or schema.keys() & _COMBINATIONS)):
        return tool
    schema = _as_one_object(schema := plain(schema), schema)
    schema = _without_patterns(schema) if without_patterns else schema
    return {**tool, "function": {**function, "parameters": schema}}


def _as_one_object(
    schema: dict[str, Any], root: Mapping[str, Any], depth: int = 0
) -> dict[str, Any]:
    """OpenAI and Anthropic refuse a choice of schemas at the top, so its fields are merged."""
    rule = {name: schema.pop(name) for name in _COMBINATIONS if name in schema}
    if not rule:
        return schema
    choices: dict[str, list[Any]] = {}
    required = list(schema.get("required", ()))
    for kind, branches in rule.items():
        branches = [_resolved(each, root) for each in branches if isinstance(each, dict)]
        if depth < _MAX_DEPTH:
            branches = [_as_one_object(dict(each), root, depth + 1) for each in branches]
        needs = [each.get("required", ()) for each in branches]
        for branch in branches:
            for name, field in branch.get("properties", {}).items():
                if field not in choices.setdefault(name, []):
                    choices[name].append(field)
            for name in branch.get("required", ()):
                if name not in required and (kind == "allOf" or all(name in n for n in needs)):
                    required.append(name)
    merged = {
        name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in choices.items()
    }
    schema.update(type="object", required=required)
    schema["properties"] = merged | schema.get("properties", {})
    return _with_note(schema, f"The arguments must also fit: {json.dumps(rule)}")


def _resolved(branch: dict[str, Any], root: Mapping[str, Any]) -> dict[str, Any]:
    match str(branch.get("$ref")).split("/"):
        case ["#", place, name] if isinstance(found := root.get(place, {}).get(name), dict):
            return {**found, **branch}
    return branch


def _without_patterns(node: Any) -> Any:
    if isinstance(node, list):
        return [_without_patterns(each) for each in node]
    if not isinstance(node, dict):
        return node
    kept = {}
    for name, value in node.items():
        if name in _HOLD_NAMES:
            kept[name] = {key: _without_patterns(each) for key, each in value.items()}
        elif name != "pattern":
            kept[name] = value if name in _HOLD_VALUES else _without_patterns(value)
    return _with_note(kept, f"It must match {node['pattern']}") if "pattern" in node else kept


def _with_note(schema: dict[str, Any], note: str) -> dict[str, Any]:
    return {**schema, "description": f"{schema.get('description', '')} {note}".strip()}
