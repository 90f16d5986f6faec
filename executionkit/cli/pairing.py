"""Pairing the rows of two versions of a table, which may have been sorted, cut or added to."""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

# A row's identity, a hash of its answer, and whatever is to be given back for it.
Entry = tuple[Sequence[int], int, Any]

# What two rows must share, from the surest to the least sure. Equal rows are paired in order.
SAME_PLACE, SAME_ANSWER = "whole, at", "whole, answer"
SAME_PROMPT = ("whole", "prompt, id", "prompt")
SAME_ID = "id"  # This pairs only a row whose id no other row has.


class Pairing:
    """Each row of `left` with at most one of `right`."""

    def __init__(
        self,
        db: sqlite3.Connection,
        left: Iterable[Entry],
        right: Iterable[Entry],
        levels: Sequence[str],
    ) -> None:
        self._db = db
        db.execute("CREATE TABLE pairs (a INTEGER PRIMARY KEY, b INTEGER UNIQUE)")
        for side, entries in ("a", left), ("b", right):
            db.execute(
                f"CREATE TABLE {side} (at INTEGER PRIMARY KEY, whole, prompt, id, answer, data)"
            )
            rows = ((at, *e[0], e[1], pickle.dumps(e[2])) for at, e in enumerate(entries))
            db.executemany(f"INSERT INTO {side} VALUES (?, ?, ?, ?, ?, ?)", rows)
        for columns in levels:
            self._pair(columns)

    def _pair(self, columns: str) -> None:
        for side in "ab":
            is_unique = f"AND id IN (SELECT id FROM {side} GROUP BY id HAVING count(*) = 1)"
            self._db.executescript(f"""
                DROP TABLE IF EXISTS free_{side};
                CREATE TABLE free_{side} AS
                SELECT at AS place, {columns},
                    row_number() OVER (PARTITION BY {columns} ORDER BY at) AS n
                FROM {side} WHERE at NOT IN (SELECT {side} FROM pairs)
                {is_unique * (columns == SAME_ID)};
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
        self._db.execute("CREATE INDEX wholes ON b (whole)")
        return self._read(
            "a LEFT JOIN b ON b.at = (SELECT max(at) FROM b WHERE b.whole = a.whole) "
            "WHERE a.at NOT IN (SELECT pairs.a FROM pairs) ORDER BY a.at"
        )

    def _read(self, source: str) -> Iterator[tuple[Any, Any]]:
        for left, right in self._db.execute(f"SELECT a.data, b.data FROM {source}"):
            yield left and pickle.loads(left), right and pickle.loads(right)
