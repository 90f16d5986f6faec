"""An output schema: how it is shown to a model, and how a reply is read against it."""

import dataclasses
import functools
import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from .._util.data import without_surrogates
from .._util.frozen import plain
from .fitting import Schema, fit, listed_spelling, objects_in
from .json_schema import describe_errors, schema_checker, sendable
from .json_text import extract_answer

_DEFINITIONS = ("$defs", "definitions")
# References that would point elsewhere once the schema is a property of another.
_ROOTED = re.compile(r'"\$id":|"\$(?:ref|dynamicRef)": "(?!#/(?:\$defs|definitions)/)')
_NUMBER = re.compile(r"[0-9]++(?:\.[0-9]++)?(?:[eE][+-]?[0-9]{1,4})?")


class OutputSchema:
    """A type, a JSON Schema or `None`, made ready for one provider.

    Attributes:
        options: The provider's arguments for constrained output, if it can be used.
        is_wrapped: Whether the model is asked for the value inside an object.
    """

    def __init__(self, schema: object, *, constrained: bool) -> None:
        described, self._build = _read_schema(schema)
        self._schema: dict[str, Any] | None = sendable(described)
        self.is_wrapped, self._unwrapped = False, self._schema
        self.options: dict[str, Any] = {}
        if self._schema is None or not constrained:
            return
        name = re.sub(r"[^A-Za-z0-9_-]", "_", str(self._schema.get("title") or "answer"))[:64]
        # Many vendors take only an object at the top level.
        if self._schema.get("type") != "object":
            if _ROOTED.search(json.dumps(self._schema)):
                return
            self._schema, self.is_wrapped = _wrap(self._schema), True
        named = {"name": name, "schema": self._schema}
        self.options["response_format"] = {"type": "json_schema", "json_schema": named}

    @property
    def instruction(self) -> str:
        """It states the schema, since a server may ignore `response_format`."""
        return f"Reply with one JSON value and nothing else.{self.in_words}"

    @functools.cached_property
    def in_words(self) -> str:
        schema = json.dumps(self._schema, ensure_ascii=False)
        return "" if self._schema is None else f" It must fit this JSON Schema:\n{schema}"

    def read(self, text: str) -> Any:
        """The value in a reply. Raises `ValueError`, in words for the model."""
        schema = self._unwrapped or {}
        data: Any = listed_spelling(text.strip(), schema)  # It may come with no quotes.
        data = without_surrogates(extract_answer(text)) if data is None else data
        _refuse_echo(data, self._schema or {})
        if self.is_wrapped and isinstance(data, dict) and data.keys() == {"value"}:
            _refuse_echo(data := data["value"], schema)
        data = fit(data, schema) if schema else data
        value = self._build(data)
        for part, schemas in objects_in(data, schema) if schema else ():
            for each in schemas:
                _refuse_echo(part, each)
            if (fault := _misplaced_fields(part, schemas)) and not self._has_read(
                part, data, value
            ):
                raise ValueError(fault)
        _check_digits(text, value)
        return value

    def _has_read(self, part: dict[str, Any], data: Any, value: Any) -> bool:
        """Whether `value` has fields from `part` under names that the schema does not show."""
        if value is data or any(isinstance(each, dict) for each in part.values()):
            return False
        kept = dict(part)
        part.clear()
        try:
            return bool(self._build(data) != value)
        except ValueError:
            return True
        finally:
            part.update(kept)


def _refuse_echo(data: Any, schema: Schema) -> None:
    """Where every field has a default, the schema or a part of it would pass as an answer."""
    if not (schema and isinstance(data, dict)):
        return
    names, fields = schema.get("properties", {}).keys(), data.get("properties")
    is_part = all(name in schema and schema[name] == part for name, part in data.items())
    # Its titles or descriptions may have been changed.
    is_alike = isinstance(fields, dict) and fields.keys() == names and "properties" not in names
    is_object = data.get("type") == "object"
    if data == schema or (is_object and (is_alike or (is_part and not data.keys() <= names))):
        raise ValueError("That is the schema itself, not a value that fits it.")


def _misplaced_fields(data: dict[str, Any], schemas: Sequence[Schema]) -> str | None:
    """Unknown keys are ignored, so fields inside one would take their defaults."""
    if not (schemas and all(each.get("properties") for each in schemas)):
        return None
    names = {name for each in schemas for name in each["properties"]}
    is_open = any(s.get("additionalProperties") or s.get("patternProperties") for s in schemas)
    if data and not is_open and names.isdisjoint(data):
        return (
            f"None of the schema's fields is there. Put {sorted(names)[:10]} at the top level of "
            "their object."
        )
    for key, inner in data.items():
        if key in names or not isinstance(inner, dict) or names.isdisjoint(inner):
            continue
        holds_missing = inner.keys() <= names and not inner.keys() <= data.keys()
        if key == "properties" or (holds_missing and not is_open):
            return f"The schema has no field {key!r}. Move the fields out of it."
    return None


def _check_digits(text: str, value: Any) -> None:
    """Pydantic reads a JSON number into a `Decimal` by way of a float, which may round it."""
    if not (decimals := [each.copy_abs() for each in _decimals(value)]):
        return
    written = set(map(Decimal, _NUMBER.findall(text)))
    rounded = {float(each): each for each in written if Decimal(repr(float(each))) != each}
    for each in decimals:
        if float(each) in rounded and each not in written:
            raise ValueError(
                f"{rounded[float(each)]} would lose digits as a number. Give it as a string."
            )


def _decimals(value: Any) -> Iterator[Decimal]:
    pending, seen = [value], set()  # A model's validator may have tied its parts in a loop.
    while pending:
        if id(part := pending.pop()) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, Decimal):
            yield part
        elif isinstance(part, dict):
            pending += part.values()
        elif isinstance(part, list | tuple | set | frozenset | deque):
            pending += part
        elif dataclasses.is_dataclass(part):
            pending += [getattr(part, each.name, None) for each in dataclasses.fields(part)]
        elif hasattr(part, "__pydantic_fields_set__"):
            pending += vars(part).values()


def _read_schema(schema: object) -> tuple[dict[str, Any] | None, Callable[[Any], Any]]:
    if schema is None:
        return None, lambda data: data
    if not isinstance(schema, Mapping):
        return _read_type(schema)
    from jsonschema import Draft7Validator, Draft202012Validator

    checks = {*Draft7Validator.VALIDATORS, *Draft202012Validator.VALIDATORS} - {"format"}
    if schema and checks.isdisjoint(schema):
        raise ValueError(
            "schema has no JSON Schema keyword that checks a value. Pass a Pydantic model, or "
            '{"type": "object", "properties": {...}}. From a response_format, pass only its '
            '"schema".'
        )
    check = schema_checker(schema, "schema")

    def checked(data: Any) -> Any:
        check(data)
        return data

    return plain(schema), checked


def _read_type(kind: Any) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    import pydantic.json_schema

    class WithoutTitles(pydantic.json_schema.GenerateJsonSchema):
        """A field's made-up title only repeats its name, and small models copy it as the value."""

        def field_title_should_be_set(self, schema: object) -> bool:
            return False

    advice = "schema must be a type that pydantic takes, such as a model, or a JSON Schema dict"
    if isinstance(kind, str | list | tuple | pydantic.BaseModel):
        raise TypeError(f"{advice}, not an instance of {type(kind).__name__}.")
    try:
        adapter: Any = (
            kind if isinstance(kind, pydantic.TypeAdapter) else pydantic.TypeAdapter(kind)
        )
        schema = adapter.json_schema(schema_generator=WithoutTitles)
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        raise TypeError(f"{advice}. {error.message}") from error
    if "$ref" in schema:  # A model that holds itself is only a reference to its definition.
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]

    def build(data: Any) -> Any:
        try:
            # As JSON, so that a strict model takes a string for a date and a list for a tuple.
            return adapter.validate_json(json.dumps(data), by_name=True)
        except pydantic.ValidationError as error:
            problems = ((each["loc"], each["msg"]) for each in error.errors())
            raise ValueError(describe_errors(problems)) from error

    return schema, build


def _wrap(schema: dict[str, Any]) -> dict[str, Any]:
    hoisted = {name: schema[name] for name in ("$schema", *_DEFINITIONS) if name in schema}
    inner = {name: part for name, part in schema.items() if name not in hoisted}
    return {
        "type": "object",
        "properties": {"value": inner},
        "required": ["value"],
        "additionalProperties": False,
        **hoisted,
    }
