"""Reading and writing tables. A file's extension gives its format."""

import contextlib
import importlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._util.process import require_extra
from ..status import BadInput, CannotRead
from .header import find_column
from .table import Output, Table, is_blank

# For each extension, the module that reads and writes it. It is imported on first use.
FORMATS = {
    ".csv": "delimited",
    ".tsv": "delimited",
    ".txt": "delimited",
    ".jsonl": "json_lines",
    ".ndjson": "json_lines",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
}
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
_EXTRAS = {"parquet": ["pyarrow"], "xlsx": ["openpyxl", "xlfmt"]}  # Each has its module's name.
_XLSX_ROWS, _XLSX_COLUMNS = 1_048_575, 16_384
_TOTAL = re.compile(r"(?i)\s*(?:(?:grand |sub)?totals?|sum):?\s*")


def read_table(path: Path, wanted: Sequence[str], encoding: str) -> Table:
    """Read and check the whole file. If it has no wanted column, it may be left with no rows."""
    reader = _module(path)
    with contextlib.ExitStack() as on_failure:
        try:
            table = on_failure.enter_context(Table(path))
            reader.read(path, wanted, encoding, table)
            table.finish()
        except OSError as error:
            raise CannotRead(
                f"{path} cannot be read and copied to the temporary folder ({error.strerror}). "
                "Check its permissions, and that the folder has room. TMPDIR names another."
            ) from None
        for name in wanted:
            find_column(table.header, name)  # Here, a name that is there twice still shows.
        first = next((cell for _, cell in sorted(table.last_row.items()) if not is_blank(cell)), "")
        if isinstance(first, str) and _TOTAL.fullmatch(first):
            table.notes.append(f"The last row begins with {first!r}, and is read like any other.")
        on_failure.pop_all()
    return table


def check_output(path: Path, flag: str, protected: Mapping[str, Path]) -> None:
    """Raise now if `path` could not be written later, or is one of the `protected` files."""
    for role, other in protected.items():
        if is_same_file(path, other):
            raise BadInput(f"{flag} {path} is {role}, which is never replaced. Give another name.")
    _module(path)
    try:
        target = _real(path)
        if not target.parent.is_dir():
            raise BadInput(f"The folder of {flag} {path} does not exist. Create it first.")
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise BadInput(f"{flag} {path} is a folder or cannot be written. Give another name.")
        with _draft(target):
            pass
    except OSError as error:
        raise BadInput(
            f"{flag} {path} cannot be written ({error.strerror}). Give another name or folder."
        ) from None


def check_export(path: Path, last_columns: Sequence[str], protected: Mapping[str, Path]) -> None:
    """Raise unless `path` is new, empty, or an earlier export, which ends with those columns."""
    check_output(path, "--export", protected)
    if not (path.exists() and path.stat().st_size):
        return
    with contextlib.suppress(BadInput), read_table(path, last_columns, "utf-8-sig") as earlier:
        if earlier.columns[-len(last_columns) :] == list(last_columns):
            return
    raise BadInput(f"--export {path} holds other data. Give another name, or delete it first.")


def check_size(path: Path, flag: str, rows: int, columns: int) -> None:
    if is_workbook(path) and (rows > _XLSX_ROWS or columns > _XLSX_COLUMNS):
        raise BadInput(
            f"An xlsx sheet holds {_XLSX_ROWS:,} rows of {_XLSX_COLUMNS:,} columns, and this needs "
            f"{rows:,} of {columns:,}. Give {flag} a name that ends in .csv, .jsonl or .parquet."
        )


def check_copy(path: Path, original: object, new_columns: Sequence[str]) -> list[str]:
    """Raise if `path` is a workbook that cannot be written. Returns notes on what it loses."""
    if not is_workbook(path):
        return []
    return list(_module(path).check_copy(original, path, new_columns))


def write_table(path: Path, output: Output) -> None:
    """Replace `path` in one step, so that it is never half written."""
    separator = _SEPARATORS.get(path.suffix.lower())
    options = {"separator": separator} if separator else {}
    target = _real(path)
    with _draft(target) as draft:
        if target.exists():
            shutil.copymode(target, draft)
        with draft.open("wb") as file:
            _module(path).write(file, output, **options)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)


def is_same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return _real(one) == _real(other)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


@contextlib.contextmanager
def _draft(target: Path) -> Iterator[Path]:
    draft = target.with_name(f".executionkit-{secrets.token_hex(4)}.tmp")
    draft.touch(exist_ok=False)
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def is_workbook(path: Path) -> bool:
    return FORMATS.get(path.suffix.lower()) == "xlsx"


def _module(path: Path) -> Any:
    extension = path.suffix.lower()
    if extension not in FORMATS:
        raise BadInput(
            f"The format of {path} is not known from its name. Use a file whose name ends in "
            ".csv, .tsv, .jsonl, .parquet or .xlsx."
        )
    name = FORMATS[extension]
    try:
        for library in _EXTRAS.get(name, ()):
            require_extra(library, name)
    except ImportError as error:
        raise BadInput(f"{path} is a {extension} file. {error}") from None
    return importlib.import_module(f"{__name__}.{name}")
