"""Making plain data of what JSON cannot carry. No library of tables or arrays is imported."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any


def from_array(value: Any) -> Any:
    """A value of numpy, pandas, Polars, Arrow or torch as Python's own, or `NotImplemented`."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    if libraries.isdisjoint(("numpy", "pandas", "polars", "pyarrow", "torch")):
        return NotImplemented
    if "pandas" in libraries and hasattr(value, "reset_index"):
        return _from_pandas(value)
    if "numpy" in libraries and getattr(getattr(value, "dtype", None), "kind", "") in ("M", "m"):
        return _without_nat(value)  # Its `tolist` may give nanoseconds, as a bare number.
    for method in ("to_dicts", "to_pylist", "as_py", "tolist", "to_list"):
        if hasattr(value, method):
            return getattr(value, method)()
    return NotImplemented


def _from_pandas(table: Any) -> Any:
    index = table.index
    is_plain = not any(index.names) and list(index) == list(range(len(index)))
    if table.ndim == 1 and is_plain:
        return table.tolist()
    if table.ndim == 1 and index.is_unique and not index.to_frame().isna().to_numpy().any():
        return dict(table.items())
    table = table if is_plain else table.reset_index(allow_duplicates=True)
    columns, rows = table.columns.tolist(), list(table.itertuples(index=False, name=None))
    if len(set(map(str, columns))) < len(columns):
        return {"columns": columns, "rows": rows}
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _without_nat(times: Any) -> Any:
    if times.ndim:
        return [_without_nat(each) for each in times]
    return None if str(times) == "NaT" else str(times)


def without_views(table: Any) -> Any:
    """An Arrow table whose rows can be taken. Arrow cannot yet do that with its view types."""
    arrow = sys.modules["pyarrow"]
    plain = {"string_view": arrow.large_string(), "binary_view": arrow.large_binary()}
    fields = [each.with_type(plain.get(str(each.type), each.type)) for each in table.schema]
    return table.cast(arrow.schema(fields, table.schema.metadata))


def without_missing(value: Any) -> Any:
    """`value` with `None` for pandas' missing values. Its missing date passes for 1 January 0001.

    What has none is returned as it is.
    """
    if (pandas := sys.modules.get("pandas")) is None or isinstance(value, str):
        return value
    if value is pandas.NaT or value is pandas.NA:
        return None
    return change_parts(value, without_missing)


def change_parts(value: Any, change: Callable[[Any], Any]) -> Any:
    """A container, model or dataclass with each part changed. If none changes, it is the same."""
    if isinstance(value, type):
        return value
    parts: dict[Any, Any] = {}
    if isinstance(value, dict):
        parts = value
    elif isinstance(value, list | tuple | set | frozenset):
        parts = dict(enumerate(value))
    elif hasattr(value, "__pydantic_fields_set__"):
        parts = vars(value)
    elif dataclasses.is_dataclass(value):
        parts = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    changes = {key: new for key, old in parts.items() if (new := change(old)) is not old}
    if not changes:
        return value
    if hasattr(value, "__pydantic_fields_set__"):
        return value.model_copy(update=changes)
    parts = {**parts, **changes}
    return list(parts.values()) if isinstance(value, list | tuple | set | frozenset) else parts


def without_surrogates(value: Any) -> Any:
    """Text or JSON data, with U+FFFD for each lone half of a surrogate pair.

    A file's name or a cut emoji can leave one in a string. UTF-8 has no way to write it.
    """
    if isinstance(value, str):
        if value.isascii():
            return value
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {without_surrogates(key): without_surrogates(item) for key, item in value.items()}
    return [without_surrogates(each) for each in value] if isinstance(value, list) else value


def period_units(arrow_schema: Any) -> dict[str, str]:
    """The unit of each column of pandas' periods. Arrow holds one, such as 2024-01, as a number."""
    columns = (arrow_schema.pandas_metadata or {}).get("columns", ())
    return {
        each["field_name"]: each["numpy_type"].removeprefix("period[").removesuffix("]")
        for each in columns
        if str(each["numpy_type"]).startswith("period[")
    }


def as_periods(cells: list[Any], unit: str | None) -> list[Any]:
    """Each number as the text of its period. With no unit, the cells are not periods."""
    if unit is None:
        return cells
    import pandas

    return [n if n is None else str(pandas.Period(ordinal=n, freq=unit)) for n in cells]
