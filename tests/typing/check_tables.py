"""What mypy sees of `map_rows` from the caller's side. It is checked, never run."""

from typing import Any, Literal, assert_type

import pandas as pd
import polars as pl
from pydantic import BaseModel

from executionkit import (
    Kit,
    LLMProvider,
    PatternResult,
    cascade,
    map_rows,
    map_rows_sync,
    match_rows,
)


class Invoice(BaseModel):
    total: float


async def the_value_has_the_tables_type(
    llm: LLMProvider, kit: Kit, frame: pd.DataFrame, lazy: pl.LazyFrame, rows: list[dict[str, Any]]
) -> None:
    assert_type(await map_rows(llm, frame, "{a}", labels=[1, 2]), PatternResult[pd.DataFrame])
    assert_type(map_rows_sync(llm, lazy, "{a}", schema=Invoice).value, pl.LazyFrame)
    assert_type(map_rows_sync([llm, llm], rows, "{a}", cascade).value, list[dict[str, Any]])
    result = await kit.map_rows(lazy.collect(), "{a}", schema=Literal["a", "b"], votes=5)
    assert_type(result.value, pl.DataFrame)
    assert_type((await match_rows(llm, frame, rows, on={"a": "b"})).value, pd.DataFrame)
    assert_type((await kit.match_rows(lazy, on=["a", "b"])).value, pl.LazyFrame)
    await map_rows(llm, frame, "{a}", votes="5")  # type: ignore[arg-type]
