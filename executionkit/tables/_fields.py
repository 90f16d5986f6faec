"""The columns that a schema gives, and their types."""

import datetime
import enum
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, get_args

from .._parsing.output_schema import OutputSchema
from .._util.data import without_surrogates
from .._util.frozen import jsonable, plain
from ..answers import normalized
from ..patterns._steps import as_key

_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool}
_CONFIDENCE = re.compile(r"(?i)(?<![a-z])(?:confidence|certainty)(?:_?score)?\Z")
_MAX_DEPTH = 8  # A schema may refer to itself.


class Fields:
    """The fields of an object's schema. Any other schema has the one field `answer`.

    Attributes:
        kinds: Each column's type, as in `RowJob.kinds`. The fields come first, and then the
            computed ones. If the schema invites other fields, a last column holds them all.
        not_voted: The fields that a vote leaves out: free text, and the model's own confidence.
    """

    _root: Any
    _is_type: bool
    _parts: Mapping[str, Any]

    def __init__(self, schema: Any, part_of: tuple["Fields", str] | None = None) -> None:
        """With `part_of`, these are the fields of an item in that list field."""
        self._type, own_name = schema, "answer"
        if part_of:
            whole, own_name = part_of
            self._root, self._is_type = whole._root, whole._is_type
            described = self._choices(whole._parts[own_name])[0].get("items", {})
        else:
            OutputSchema(schema, constrained=False)  # It refuses a schema that cannot be used.
            self._is_type = not isinstance(schema, Mapping)
            described = self._root = _describe(schema) if self._is_type else plain(schema)
        choices = self._choices(described)
        properties = choices[0].get("properties") if len(choices) == 1 else None
        self._is_object = bool(properties)
        self._parts = parts = properties or {own_name: described}
        self._voters = list(parts)
        self.kinds = {name: self._kind(part) for name, part in parts.items()}
        free = [name for name, part in parts.items() if self._has_free_text(part)]
        numbers = [name for name, kind in self.kinds.items() if kind in (int, float)]
        left_out = free + list(filter(_CONFIDENCE.search, numbers))
        self._is_all_text = len(free) == len(parts)
        self.not_voted = next(each for each in (left_out, free, []) if len(each) < len(parts))
        self._extra: str | None = None
        if self._is_object:
            self._add_other_columns(schema, choices[0])

    def _add_other_columns(self, schema: Any, described: Mapping[str, Any]) -> None:
        """A vote leaves these out. A computed field follows from the fields that it covers."""
        unlisted = [name for name in described.get("required", ()) if name not in self.kinds]
        self.kinds |= dict.fromkeys(unlisted, object)
        for name, returned in _computed_fields(schema).items():
            self.kinds[name] = returned if returned in _SCALARS.values() else object
        if described.get("additionalProperties") or described.get("patternProperties"):
            names = ("extra", *(f"extra_{number}" for number in range(2, len(self.kinds) + 2)))
            self._extra = next(name for name in names if name not in self.kinds)
            self.kinds[self._extra] = object
        self.not_voted = [*self.not_voted, *unlisted, *filter(None, [self._extra])]

    def items_of(self, name: str) -> "Fields":
        """The fields of each item in a list field."""
        kinds = {n: [each.get("type") for each in self._choices(p)] for n, p in self._parts.items()}
        if name not in (lists := [n for n, each in kinds.items() if each == ["array"]]):
            found = f"Give one of these: {', '.join(lists)}." if lists else "It has no such field."
            raise ValueError(f"explode must name a list in the schema, not {name!r}. {found}")
        field = getattr(self._type, "__pydantic_fields__", {}).get(name)
        return Fields(field.annotation if field else self._type, (self, name))

    def split(self, value: Any) -> list[Any]:
        """A cell for each column."""
        return [self._cell(value, name) for name in self.kinds]

    def _cell(self, value: Any, name: str) -> Any:
        return to_cell(self.value_of(value, name), self.kinds[name])

    def value_of(self, value: Any, name: str) -> Any:
        if getattr(value, "__pydantic_root_model__", False):
            value = value.root
        if name == self._extra:
            given = value if isinstance(value, Mapping) else getattr(value, "model_extra", None)
            others = (given or {}).items()
            return {k: v for k, v in others if k == name or k not in self.kinds} or None
        if value is None or not self._is_object:
            return value
        if isinstance(value, Mapping):
            return value.get(name)
        return getattr(value, name, None) if name in self._voters else getattr(value, name)

    def key(self, value: Any) -> str:
        """What samples must agree on."""
        return as_key(list(self.voted(value).values()))

    def voted(self, value: Any) -> dict[str, Any]:
        """The cells that count in a vote, by name."""
        names = [name for name in self._voters if name not in self.not_voted]
        cells = {name: self._cell(value, name) for name in names}
        return {
            name: normalized(cell) if self._is_all_text and isinstance(cell, str) else cell
            for name, cell in cells.items()
        }

    def _choices(self, schema: Any, depth: int = 0) -> list[Mapping[str, Any]]:
        """The schemas that a value other than null may have, with references followed."""
        if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
            return [{}]
        if "properties" in schema:
            return [schema] if "allOf" not in schema else [{}]
        parts = schema.get("anyOf") or schema.get("oneOf")
        if "$ref" in schema:
            target = self._root
            for step in schema["$ref"].split("/")[1:]:
                target = target.get(step) if isinstance(target, Mapping) else None
            parts = [target]
        elif len(schema.get("allOf", ())) == 1:
            parts = schema["allOf"]
        elif isinstance(schema.get("type"), list):
            parts = [{**schema, "type": each} for each in schema["type"]]
        if parts:
            return [each for part in parts for each in self._choices(part, depth + 1)]
        return [] if schema.get("type") == "null" else [schema]

    def _kind(self, schema: Any, *, in_list: bool = False) -> Any:
        kinds: set[Any] = set()
        for each in self._choices(schema):
            if values := [each["const"]] if "const" in each else each.get("enum"):
                found = {type(value) for value in values if value is not None}
                kinds |= {kind if kind in _SCALARS.values() else object for kind in found}
            elif self._is_type and not in_list and each.get("format") in ("date", "date-time"):
                kinds.add(datetime.date if each["format"] == "date" else object)
            elif each.get("type") == "array" and not in_list and "prefixItems" not in each:
                item = self._kind(each.get("items"), in_list=True)
                kinds.add(object if item is object else list[item])  # type: ignore[valid-type]
            else:
                kinds.add(_SCALARS.get(str(each.get("type")), object))
        return float if kinds == {int, float} else kinds.pop() if len(kinds) == 1 else object

    def _has_free_text(self, schema: Any, depth: int = 0) -> bool:
        choices = self._choices(schema)
        if any(each.get("type") == "number" for each in choices):
            return False  # A `Decimal` may also be written as a string.
        for each in choices:
            if each.keys() & {"enum", "const", "format", "pattern"}:
                continue
            inner = [*each.get("properties", {}).values(), *each.get("prefixItems", ())]
            inner += [each[name] for name in ("items", "additionalProperties") if each.get(name)]
            if inner and depth < _MAX_DEPTH:
                if any(self._has_free_text(part, depth + 1) for part in inner):
                    return True
            elif each.get("type") not in ("integer", "boolean"):
                return True
        return False


def _describe(kind: Any) -> Any:
    import pydantic

    adapter = kind if isinstance(kind, pydantic.TypeAdapter) else pydantic.TypeAdapter(kind)
    return adapter.json_schema(by_alias=False)


def _computed_fields(kind: Any) -> dict[str, Any]:
    """The name and the type of each computed field of a Pydantic model or dataclass."""
    found = {}
    optional = [item for each in get_args(kind) for item in get_args(each)]
    for each in getattr(kind, "_type", kind), *get_args(kind), *optional:  # See `TypeAdapter`.
        decorators = getattr(each, "__pydantic_decorators__", None)
        for name, field in decorators.computed_fields.items() if decorators else ():
            found[name] = getattr(field.func, "__annotations__", {}).get("return")
    return found


class Lines:
    """A schema's value as lines of cells: one line, or one for each item of the field `explode`.

    An item that is an object has a column for each of its fields, in the place of the list.
    """

    def __init__(self, fields: Fields, explode: str | None) -> None:
        self._fields, self._name, self.kinds = fields, explode or "", fields.kinds
        self._items = None if explode is None else fields.items_of(explode)
        if self._items:
            self._at, columns = list(self.kinds).index(self._name), list(self.kinds.items())
            taken = self.kinds.keys() - {explode}
            columns[self._at : self._at + 1] = [
                (f"{explode}_{name}" if name in taken else name, kind)
                for name, kind in self._items.kinds.items()
            ]
            self.kinds = dict(columns)
            if len(self.kinds) < len(columns):
                raise ValueError(f"Rename the schema's field that begins with {explode}_.")

    def split(self, value: Any) -> list[list[Any]]:
        """An empty list still has a line, so that its row is not lost."""
        cells = self._fields.split(value)
        if not self._items:
            return [cells]
        items = map(self._items.split, self._fields.value_of(value, self._name) or [None])
        return [[*cells[: self._at], *each, *cells[self._at + 1 :]] for each in items]


def to_cell(value: Any, kind: Any = object) -> Any:
    """A value as a cell: a date, a `datetime`, a `Decimal`, or JSON data."""
    if isinstance(value, enum.Enum):
        value = value.value
    if kind in (object, datetime.date) and isinstance(value, datetime.date | Decimal):
        return value
    if type(value) in (int, float):  # JSON has one kind of number.
        if kind is int and value % 1 == 0:
            return int(value)
        return float(value) if kind is float and abs(value) < 1e308 else value
    data = without_surrogates(jsonable(value))
    if get_args(kind) and isinstance(data, list):
        return [to_cell(item, *get_args(kind)) for item in data]
    return data
