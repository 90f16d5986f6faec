"""Parquet. A file is measured before it is unpacked, since a few bytes can expand to gigabytes."""

import datetime
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..._util.data import as_periods, period_units, without_views
from ..status import BadInput
from .limits import CELL, COLUMNS, NESTING, ROW, VALUE_BYTES, VALUES, Expansion
from .table import Output, Row, Table
from .text import as_text, as_utf8, fits_a_float

_BATCH_ROWS = 10_000
_TYPES = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    datetime.date: pa.date32(),
    datetime.datetime: pa.timestamp("us"),
    datetime.time: pa.time64("us"),
    datetime.timedelta: pa.duration("us"),
}


class _Original(NamedTuple):
    """A copy of the input, from which the output takes its columns with their exact types."""

    file: IO[bytes]
    batch_rows: int


def read(path: Path, wanted: Sequence[str], encoding: str, table: Table) -> None:
    copy = table.copy_of(path)
    try:
        batch_rows = safe_batch_rows(copy, path, _BATCH_ROWS)
        table.original, source = _Original(copy, batch_rows), open_parquet(copy)
        table.header = [name if name.strip() else "unnamed" for name in source.schema_arrow.names]
        units = period_units(source.schema_arrow)
        ranges = _range_indexes(source)
        table.header += ranges
        numbers = [iter(each) for each in ranges.values()]
        for batch in source.iter_batches(batch_rows):
            named = zip(batch.schema.names, batch.columns, strict=True)
            columns = [as_periods(_cells(each), units.get(name)) for name, each in named]
            for row in zip(*columns, strict=True):
                table.add([*row, *map(next, numbers)], f"Row {len(table) + 1:,} of {path}")
    except ImportError:
        raise BadInput(
            f"{path} has a column of pandas' periods. Install pandas to read it."
        ) from None
    except (pa.ArrowException, OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno:  # Arrow's own have no number.
            raise
        if "too deeply nested" in str(error):
            raise NESTING.error(str(path)) from None
        raise BadInput(f"{path} cannot be read as Parquet. Export it again. ({error})") from None


def _range_indexes(source: Any) -> dict[str, range]:
    """pandas stores an index of evenly spaced numbers, such as ids, only as their range."""
    listed = (source.schema_arrow.pandas_metadata or {}).get("index_columns", ())
    named = [each for each in listed if isinstance(each, dict) and each.get("name")]
    found = {str(each["name"]): range(each["start"], each["stop"], each["step"]) for each in named}
    rows, columns = source.metadata.num_rows, source.schema_arrow.names
    return {name: ids for name, ids in found.items() if len(ids) == rows and name not in columns}


def _cells(column: Any) -> list[Any]:
    if pa.types.is_float32(column.type):  # Widened directly, 0.1 would become 0.10000000149.
        column = column.cast(pa.string()).cast(pa.float64())
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):  # Python's times have no nanoseconds, and end in 9999.
        as_texts = _with_times(column.type, lambda _: pa.string())
    try:
        return list(column.cast(as_texts).to_pylist())
    except pa.ArrowInvalid:  # This machine does not know the time zone.
        return list(column.cast(_with_times(column.type, _in_utc)).cast(as_texts).to_pylist())


def _in_utc(kind: Any) -> Any:
    return pa.timestamp(kind.unit, "+00:00") if getattr(kind, "tz", None) else kind


def _with_times(kind: Any, change: Callable[[Any], Any]) -> Any:
    """The type, with `change` applied to each type of time inside it."""
    if pa.types.is_struct(kind):
        return pa.struct([each.with_type(_with_times(each.type, change)) for each in kind])
    if pa.types.is_map(kind):
        return pa.map_(_with_times(kind.key_type, change), _with_times(kind.item_type, change))
    if hasattr(kind, "value_field"):
        return pa.large_list(_with_times(kind.value_type, change))
    return change(kind) if pa.types.is_temporal(kind) else kind


def write(file: IO[bytes], output: Output) -> None:
    original = output.original if isinstance(output.original, _Original) else None
    source = open_parquet(original.file) if original else None
    own = source.schema_arrow if source else pa.schema([])
    kept = len(own) + len(_range_indexes(source) if source else ())
    taken, written = dict(_taken_columns(output)), 0
    types = [(at, taken[at].type if at in taken else e) for at, e in enumerate(_types(output))][
        kept:
    ]
    fields = [each.with_name(name) for each, name in zip(own, output.columns, strict=False)]
    fields += [pa.field(_text(output.columns[at]), kind) for at, kind in types]
    schema = pa.schema(fields, own.metadata)
    with pq.ParquetWriter(file, schema) as writer:
        for arrays, rows in _batches(original, output.rows()):
            for at, kind in types:
                exact = taken[at].slice(written, len(rows)) if at in taken else None
                arrays.append(_array([row[at] for row in rows], kind) if exact is None else exact)
            writer.write_table(pa.table(arrays, schema=schema))
            written += len(rows)


def _taken_columns(output: Output) -> Iterator[tuple[int, Any]]:
    for first, original, rows in output.taken:
        if isinstance(original, _Original):
            table = without_views(open_parquet(original.file).read())
            yield from enumerate(table.take(pa.array(rows, pa.int64())).columns, first)


def _batches(
    original: _Original | None, rows: Iterator[Row]
) -> Iterator[tuple[list[Any], list[Row]]]:
    """Some rows at a time, each time with the input's own arrays for them, if it has any."""
    batches = open_parquet(original.file).iter_batches(original.batch_rows) if original else ()
    for batch in batches:
        yield list(batch.columns), list(itertools.islice(rows, len(batch)))
    while some := list(itertools.islice(rows, _BATCH_ROWS)):
        yield [], some


def _types(output: Output) -> list[Any]:
    """For each column, the type that holds all its cells exactly. Failing that, it is text."""
    found: list[set[type]] = [set() for _ in output.columns]
    inexact: set[int] = set()
    for row in output.rows():
        for at, cell in enumerate(row):
            if cell is not None:
                found[at].add(_kind(cell))
            if type(cell) is int and abs(cell) > 2**53:
                inexact.add(at)
    types = []
    for at, kinds in enumerate(found):
        if kinds == {int, float} and at not in inexact:
            kinds = {float}
        kinds = kinds or {output.kinds.get(output.columns[at], str)}
        types.append(_TYPES.get(kinds.pop(), pa.string()) if len(kinds) == 1 else pa.string())
    return types


def _kind(cell: object) -> type:
    if isinstance(cell, Decimal):
        return float if fits_a_float(cell) or Decimal(repr(float(cell))) == cell else str
    return str if isinstance(cell, int) and not -(2**63) <= cell < 2**63 else type(cell)


def _array(cells: list[Any], kind: Any) -> Any:
    if convert := {pa.string(): _text, pa.float64(): float}.get(kind):
        cells = [None if cell is None else convert(cell) for cell in cells]
    return pa.array(cells, kind)


def _text(cell: object) -> str:
    return as_utf8(as_text(cell)).decode()


_BATCH_BYTES = 32_000_000  # A row that is past a limit is larger, and so is measured alone.
# These cannot be read as a dictionary. In the first, a value may repeat the one before it.
_DELTAS = {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}


def open_parquet(file: IO[bytes], **options: Any) -> Any:
    """Newer releases of Arrow have a limit on nesting that is below ours."""
    if "schema_depth_limit" in inspect.signature(pq.ParquetFile).parameters:
        options["schema_depth_limit"] = 2 * NESTING.most + 2  # There, a list is two levels.
    return pq.ParquetFile(file, **options)


def safe_batch_rows(file: IO[bytes], path: Path, most: int) -> int:
    """How many rows, up to `most`, can be unpacked at once. Raises if the file is past a limit."""
    source = open_parquet(file)
    if len(source.schema_arrow) > COLUMNS.most:
        raise COLUMNS.error(str(path))
    _check_nesting(source.schema_arrow, path)
    groups = [source.metadata.row_group(at) for at in range(source.num_row_groups)]
    chunks = [[group.column(at) for at in range(group.num_columns)] for group in groups]
    leaves = [source.schema.column(at) for at in range(len(source.schema))]
    stated = Expansion(path)
    for group in chunks:
        for chunk, leaf in zip(group, leaves, strict=True):
            if chunk.total_uncompressed_size > ROW.most * (chunk.num_values + 1):
                raise CELL.error(f"Column {leaf.path!r} of {path}")
            stated.add(
                chunk.total_uncompressed_size + chunk.num_values * (VALUE_BYTES + leaf.length)
            )
    # Read as a dictionary, a text that is repeated is in memory once.
    deltas = {e.path_in_schema for group in chunks for e in group if _DELTAS & set(e.encodings)}
    texts = [e.path for e in leaves if e.physical_type == "BYTE_ARRAY" and e.path not in deltas]
    packed, measurer = open_parquet(file, read_dictionary=texts), _Measurer(path, most)
    for at, group in enumerate(chunks):
        longest = sum(e.total_uncompressed_size for e in group if e.path_in_schema in deltas)
        rows = min(most, max(stated.limit.most // max(longest, 1), 1))
        for batch in packed.iter_batches(rows, [at], use_threads=False):
            measurer.add(batch)
    return measurer.batch_rows


def _check_nesting(schema: Any, path: Path) -> None:
    level = schema.types
    for _ in range(NESTING.most + 1):
        level = [kind.field(at).type for kind in level for at in range(kind.num_fields)]
    if level:
        raise NESTING.error(str(path))


class _Measurer:
    def __init__(self, path: Path, batch_rows: int) -> None:
        self.batch_rows = batch_rows
        self._path, self._expansion, self._rows = path, Expansion(path), 0

    def add(self, batch: Any) -> None:
        """Halves the batch until each part is small, or is one row."""
        measured = list(map(_measure, batch.columns))
        sizes, counts = [size for size, _ in measured], [count for _, count in measured]
        size = sum(sizes) + sum(counts) * VALUE_BYTES
        if size > _BATCH_BYTES and len(batch) > 1:
            half = len(batch) // 2
            self.add(batch.slice(0, half))
            self.add(batch.slice(half))
            return
        self._expansion.add(size)
        self.batch_rows = min(self.batch_rows, max(_BATCH_BYTES * len(batch) // max(size, 1), 1))
        self._rows += len(batch)
        for limit, found in (CELL, max(sizes, default=0)), (ROW, sum(sizes)), (VALUES, sum(counts)):
            if found > limit.most:
                raise limit.error(f"Row {self._rows:,} of {self._path}")


def _measure(array: Any) -> tuple[int, int]:
    """The bytes of text and the number of values that an array has once it is unpacked."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _measure(array.storage)
    if pa.types.is_map(kind):
        return _measure(array.cast(pa.list_(kind.field(0))))
    if kind.num_fields:
        parts = array.flatten() if pa.types.is_struct(kind) else [array.flatten()]
        sizes, counts = zip(*map(_measure, parts), strict=True)
        return sum(sizes), sum(counts) + len(array)
    is_dictionary = pa.types.is_dictionary(kind)
    values = array.dictionary if is_dictionary else array
    if not any(word in str(values.type) for word in ("string", "binary")):
        return 0, len(array)
    lengths = pc.binary_length(values.cast(pa.large_binary()))
    total = pc.sum(lengths.take(array.indices) if is_dictionary else lengths).as_py()
    return total or 0, len(array)
