"""Pairing the rows of two versions of a table, which may have been sorted, cut or added to."""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

# A row's identity, a hash of its answer, and whatever is to be given back for it.
Entry = tuple[Sequence[int], int, Any]

# What two rows must share, from the surest to the least sure. Equal rows are paired in order.
_BY_PLACE = ("exact, at", "exact, answer", "exact", "rough, at", "rough, answer", "rough")
_BY_ANSWER = tuple(each for each in _BY_PLACE if not each.endswith(", at"))
_BY_PROMPT = ("prompt, id", "prompt")
_BY_ID = "id"  # This pairs only a row whose id no other row has.
_PAIRED = "a, pairs, b WHERE a.at = pairs.a AND b.at = pairs.b"


class Pairing:
    """Each row of `left` with at most one of `right`.

    Args:
        by_place: Whether a row's place may tell it from equal rows.
        by_id: Whether rows with one id are the same row, though their prompts differ.
    """

    def __init__(
        self,
        db: sqlite3.Connection,
        left: Iterable[Entry],
        right: Iterable[Entry],
        *,
        by_place: bool = False,
        by_id: bool = False,
    ) -> None:
        self._db, self._last_levels = db, [*_BY_PROMPT, *[_BY_ID] * by_id]
        db.execute("CREATE TABLE pairs (a INTEGER PRIMARY KEY, b INTEGER UNIQUE)")
        for side, entries in ("a", left), ("b", right):
            columns = "at INTEGER PRIMARY KEY, exact, rough, prompt, id, answer, data"
            db.execute(f"CREATE TABLE {side} ({columns})")
            rows = ((at, *e[0], e[1], pickle.dumps(e[2])) for at, e in enumerate(entries))
            db.executemany(f"INSERT INTO {side} VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
        # In a table that was sorted, places would show more changed answers than there are.
        fewest = self._pair_all(_BY_ANSWER)
        if by_place and self._pair_all(_BY_PLACE) > fewest:
            self._pair_all(_BY_ANSWER)

    def _pair_all(self, levels: Sequence[str]) -> int:
        """Returns how many of the pairs differ in their answer."""
        self._db.execute("DELETE FROM pairs")
        for columns in (*levels, *self._last_levels):
            self._pair(columns)
        return int(
            self._db.execute(f"SELECT count(*) FROM {_PAIRED} AND a.answer != b.answer").fetchone()[
                0
            ]
        )

    def _pair(self, columns: str) -> None:
        for side in "ab":
            is_unique = f"AND id IN (SELECT id FROM {side} GROUP BY id HAVING count(*) = 1)"
            self._db.executescript(f"""
                DROP TABLE IF EXISTS free_{side};
                CREATE TABLE free_{side} AS
                SELECT at AS place, {columns},
                    row_number() OVER (PARTITION BY {columns} ORDER BY at) AS n
                FROM {side} WHERE at NOT IN (SELECT {side} FROM pairs)
                {is_unique * (columns == _BY_ID)};
                CREATE INDEX order_{side} ON free_{side} ({columns}, n);
            """)
        self._db.execute(
            "INSERT INTO pairs SELECT free_a.place, free_b.place "
            f"FROM free_a JOIN free_b USING ({columns}, n)"
        )

    def by_right(self) -> Iterator[tuple[Any, Any]]:
        """Each row of the right in its order, after its row of the left or `None`."""
        return self._read(
            "b LEFT JOIN pairs ON b.at = pairs.b LEFT JOIN a ON a.at = pairs.a ORDER BY b.at"
        )

    def left_over(self) -> Iterator[tuple[Any, Any]]:
        """Each row of the left that has no pair, with an equal row of the right or `None`."""
        self._db.execute("CREATE INDEX roughs ON b (rough)")
        return self._read(
            "a LEFT JOIN b ON b.at = (SELECT max(at) FROM b WHERE b.rough = a.rough) "
            "WHERE a.at NOT IN (SELECT pairs.a FROM pairs) ORDER BY a.at"
        )

    def in_doubt(self) -> Iterator[tuple[Any, Any]]:
        """The pairs whose left row has moved, and has lost what told it from another row."""
        alike = "SELECT rough FROM b GROUP BY rough HAVING count(DISTINCT exact) > 1"
        return self._read(
            f"{_PAIRED} AND a.exact != b.exact AND a.at != b.at AND a.rough IN ({alike})"
        )

    def _read(self, source: str) -> Iterator[tuple[Any, Any]]:
        for left, right in self._db.execute(f"SELECT a.data, b.data FROM {source}"):
            yield left and pickle.loads(left), right and pickle.loads(right)
