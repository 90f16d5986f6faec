"""A batch's progress bar."""

import asyncio
import time
import warnings
from collections.abc import Callable
from typing import Any

_REFRESH_SECONDS = 0.2


class Progress:
    """A bar on standard error, or a widget in a notebook."""

    _drawn: tuple[int, str] | None = None

    def __init__(
        self,
        total: int | None,
        describe: Callable[[int | None], str],
        bar: Any = None,
        leave: bool = True,
    ) -> None:
        with warnings.catch_warnings():
            # In a notebook without ipywidgets, tqdm warns and then draws a text bar, which is fine.
            warnings.filterwarnings("ignore", "IProgress not found")
            from tqdm.auto import tqdm

        if bar is None:
            bar = tqdm(total=total, unit="item", dynamic_ncols=True, leave=leave)
        self._bar = bar
        self._total, self._details = total, describe
        self._described, self._ended, self._failed = 0.0, 0, 0
        self._timer = asyncio.get_running_loop().call_later(_REFRESH_SECONDS, self._refresh)

    def advance(self, ok: bool) -> None:
        self._ended += 1
        self._failed += not ok
        if time.monotonic() - self._described > 0.1:
            self._describe()
        self._bar.update()

    def close(self) -> None:
        self._timer.cancel()
        self._describe()
        self._bar.close()

    def _refresh(self) -> None:
        """No item ends while a vendor batch is open, and its state still changes."""
        self._timer = asyncio.get_running_loop().call_later(_REFRESH_SECONDS, self._refresh)
        self._draw(self._describe())

    def _draw(self, details: str) -> None:
        if self._drawn != (now := (self._ended, details)):
            self._drawn = now
            self._bar.refresh()

    def _describe(self) -> str:
        self._described = time.monotonic()
        text = f"{self._failed:,} failed, {self._details(self._total)}"
        self._bar.set_postfix_str(text, refresh=False)
        return text
