"""Reading columns from a table in memory, and making a copy of it with new ones."""

import datetime
import functools
import sys
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, Protocol, get_args

from .._util.data import as_periods, period_units, without_views
from .._util.process import require_extra
from ..observability import logger
from ..patterns._steps import as_text


class NewColumn(NamedTuple):
    name: str
    kind: Any  # As in `RowJob.kinds`, or `None` if `cells` is an array of the table's library.
    cells: Any


class Frame(Protocol):
    """A table as it was when the run began."""

    columns: Sequence[Hashable]

    def read(self, column: Hashable) -> Sequence[object]: ...

    def with_columns(self, new: Sequence[NewColumn], rows: Sequence[int] | None) -> Any:
        """A copy that has the rows at these positions, or all rows, and then the new columns."""

    def pick(self, column: int, rows: Sequence[int | None], name: str, into: "Frame") -> NewColumn:
        """Some cells of the column at a position, for another table. `None` is an empty cell."""


def open_frame(table: object, name: str = "table") -> Frame:
    if isinstance(table, list):
        return _Dicts(table)
    if (pandas := sys.modules.get("pandas")) and isinstance(table, pandas.DataFrame):
        return _Pandas(table)
    kinds = {(each.__module__.partition(".")[0], each.__name__) for each in type(table).__mro__}
    if kinds & {("polars", "DataFrame"), ("polars", "LazyFrame"), ("pyarrow", "Table")}:
        return _Narwhals(table)
    advice = "Convert it to one of those."
    if hasattr(table, "to_frame"):
        advice = "Call its .to_frame()."
    elif isinstance(table, str) or hasattr(table, "__fspath__"):
        advice = "Read the file into one of those first."
    raise TypeError(
        f"{name} must be a pandas or Polars frame, an Arrow table or a list of dicts, not "
        f"{type(table).__name__}. {advice}"
    )


class _Dicts:
    columns: Sequence[Hashable]

    def __init__(self, rows: list[Any]) -> None:
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise TypeError(
                    f"Row {index} must be a dict, not {type(row).__name__}. Make each row a dict "
                    "of its cells, or use batch for a list of prompts."
                )
        self._rows = [dict(row) for row in rows]
        self.columns = list(dict.fromkeys(name for row in rows for name in row))

    def read(self, column: Hashable) -> Sequence[object]:
        return [row.get(column) for row in self._rows]

    def pick(self, column: int, rows: Sequence[int | None], name: str, into: Frame) -> NewColumn:
        return _picked(self.read(self.columns[column]), rows, name)

    def with_columns(self, new: Sequence[NewColumn], rows: Sequence[int] | None) -> Any:
        return [
            self._rows[at] | {column.name: column.cells[index] for column in new}
            for index, at in enumerate(range(len(self._rows)) if rows is None else rows)
        ]


class _Pandas:
    """Narwhals refuses repeated column names, and would not choose pandas' nullable types."""

    columns: Sequence[Hashable]

    def __init__(self, table: Any) -> None:
        if table.columns.nlevels > 1:
            raise ValueError(
                "The table's columns have several levels, so a template cannot name one. Flatten "
                'them first: table.columns = ["_".join(map(str, c)) for c in table.columns]'
            )
        self._table, own = table.copy(), list(table.columns)
        self._levels = [name for name in table.index.names if name is not None and name not in own]
        self.columns = [*own, *self._levels]

    def read(self, column: Hashable) -> Sequence[object]:
        return list(self._array(self.columns.index(column)))

    def _array(self, at: int) -> Any:
        if at < len(self._table.columns):
            return self._table.iloc[:, at].array
        return self._table.index.get_level_values(self.columns[at]).array

    def pick(self, column: int, rows: Sequence[int | None], name: str, into: Frame) -> NewColumn:
        import numpy
        import pandas

        cells = self._array(column)
        if isinstance(cells, pandas.arrays.SparseArray):
            cells = pandas.Series(cells.to_dense()).array
        if not isinstance(into, _Pandas):
            plain = pandas.Series(cells).astype(object)
            values = plain.where(plain.notna(), None).tolist()
            for at, each in enumerate(values):
                if isinstance(each, pandas.Timestamp) and not each.nanosecond:
                    values[at] = each.to_pydatetime()
            return _picked(values, rows, name)
        if isinstance(cells, pandas.arrays.NumpyExtensionArray) and cells.dtype.kind in "iub":
            cells = pandas.array(cells.to_numpy())  # With a gap, an id would become a float.
        places = numpy.array([-1 if at is None else at for at in rows], numpy.intp)
        return NewColumn(name, None, cells.take(places, allow_fill=True))

    def with_columns(self, new: Sequence[NewColumn], rows: Sequence[int] | None) -> Any:
        import pandas

        dtypes = {str: "string", int: "Int64", float: "Float64", bool: "boolean"}
        dtypes[datetime.date] = "datetime64[s]"
        table = self._table.copy(deep=False) if rows is None else self._table.take(rows)
        for column in new:
            dtype = dtypes.get(_kind_of(column), object) if column.kind else column.cells.dtype
            cells = pandas.Series(column.cells, dtype=dtype)
            # Given as an array, the cells go in by position, whatever the index is.
            table.insert(len(table.columns), column.name, cells.array)
        return table


class _Narwhals:
    """A Polars frame or an Arrow table. A lazy frame is collected, and is lazy again at the end."""

    columns: Sequence[Hashable]

    def __init__(self, table: Any) -> None:
        require_extra("narwhals", "tables")
        import narwhals

        try:
            frame = narwhals.from_native(table)
        except narwhals.exceptions.DuplicateError as error:
            raise ValueError(
                f"Two columns have the same name. Rename or drop one of them. {error}"
            ) from None
        self._is_lazy = isinstance(frame, narwhals.LazyFrame)
        self._frame = frame.collect() if self._is_lazy else frame.clone()
        self.columns = self._frame.columns

    def read(self, column: Hashable) -> Sequence[object]:
        import narwhals

        cells = self._frame.get_column(column)
        if cells.dtype == narwhals.Float32:  # As Python's float, 0.1 would be 0.10000000149.
            return [text and float(text) for text in cells.cast(narwhals.String).to_list()]
        if self._frame.implementation.is_pyarrow():
            units = period_units(self._frame.to_arrow().schema)
            return as_periods(cells.to_list(), units.get(str(column)))
        return list(cells.to_list())

    def pick(self, column: int, rows: Sequence[int | None], name: str, into: Frame) -> NewColumn:
        import narwhals as nw

        backend = self._frame.implementation
        if not (isinstance(into, _Narwhals) and into._frame.implementation is backend):
            return _picked(self.read(self.columns[column]), rows, name)
        cells = self._to_take_from.get_column(self.columns[column]).to_native()
        places = nw.new_series("", rows, nw.Int64, backend=backend).to_native()
        taken = cells.take(places) if backend.is_pyarrow() else cells.gather(places)
        return NewColumn(name, None, nw.from_native(taken, series_only=True).alias(name))

    def with_columns(self, new: Sequence[NewColumn], rows: Sequence[int] | None) -> Any:
        frame = self._frame if rows is None else self._to_take_from[list(rows), :]
        frame = frame.with_columns(*map(self._series, new))
        return (frame.lazy() if self._is_lazy else frame).to_native()

    @functools.cached_property
    def _to_take_from(self) -> Any:
        import narwhals

        is_arrow = self._frame.implementation.is_pyarrow()
        return (
            narwhals.from_native(without_views(self._frame.to_arrow())) if is_arrow else self._frame
        )

    def _series(self, column: NewColumn) -> Any:
        """These libraries need one type for a column. Cells that have none become JSON text."""
        import narwhals as nw

        if column.kind is None:
            return column.cells
        dtypes: dict[Any, Any] = {str: nw.String, int: nw.Int64, float: nw.Float64}
        dtypes |= {bool: nw.Boolean}
        dtypes |= {list[kind]: nw.List(dtype) for kind, dtype in dtypes.items()}  # type: ignore[valid-type]
        dtypes |= {datetime.date: nw.Date, datetime.datetime: None, Decimal: None, bytes: None}
        backend = self._frame.implementation
        if (kind := _kind_of(column)) in dtypes:
            try:
                series = nw.new_series(column.name, column.cells, dtypes[kind], backend=backend)
                if series.to_list() == column.cells:  # A library may round what it cannot hold.
                    return series
            except Exception as error:  # Each library has its own errors for a value too large.
                logger.warning("Column %r is text, since: %s", column.name, error)
        texts = [None if cell is None else as_text(cell) for cell in column.cells]
        return nw.new_series(column.name, texts, nw.String, backend=backend)


def _picked(cells: Sequence[object], rows: Sequence[int | None], name: str) -> NewColumn:
    return NewColumn(name, object, [None if at is None else cells[at] for at in rows])


def _kind_of(column: NewColumn) -> Any:
    """The type that all of a column's cells have, or `object`.

    It may differ from the schema's, since a validator can return anything.
    """
    cells = [cell for cell in column.cells if cell is not None]
    kinds = set(map(type, cells))
    if not cells or (kinds == {list} and get_args(column.kind)):
        return column.kind
    most = 2**53 if float in kinds else 2**63 - 1
    if int in kinds and any(type(cell) is int and abs(cell) > most for cell in cells):
        return object
    return kinds.pop() if len(kinds) == 1 else float if kinds == {int, float} else object
