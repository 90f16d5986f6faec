"""Record a run, then print it as a tree or save it as one HTML page."""

import os
import threading
from pathlib import Path

from ..._util.checks import check_int, check_type
from ...engine.scope import CONTEXT, Scope
from ...observability import TraceEvent
from ...types import Budget
from .._events import DELTAS, without_content
from ._page import render_page
from ._run import Run, render_tree

__all__ = ["Recorder"]


class Recorder:
    """A listener that keeps a run's events. `print(recorder)` shows them as a tree.

    It may record several runs, from several threads, and be read while they go on.

    Args:
        include_content: Also keep prompts, replies, tool arguments and results, and error
            messages. Whoever gets the saved page can then read them.
        max_events: Later events are dropped, and the tree and the page say how many. A call makes
            two events, and so does a pattern.
    """

    def __init__(self, *, include_content: bool = False, max_events: int = 1_000_000) -> None:
        check_type("include_content", include_content, bool, optional=False)
        check_int("max_events", max_events)
        self.include_content = include_content
        self._max_events = max_events
        self._events: list[TraceEvent] = []
        self._dropped = 0
        self._around: dict[Scope, Budget] | None = None
        self._lock = threading.Lock()

    def __call__(self, event: TraceEvent) -> None:
        if event.kind in DELTAS:
            return  # The whole reply follows.
        event = event if self.include_content else without_content(event)
        with self._lock:
            if len(self._events) >= self._max_events:
                self._dropped += 1
                return
            self._events.append(event)
            if event.kind.endswith("_start"):
                self._note_scopes(CONTEXT.get().budgets.scopes)

    def _note_scopes(self, scopes: tuple[Scope, ...]) -> None:
        """Keep the scopes that enclose every event so far, with what each had left at first.

        Events alone cannot tell ten patterns under one cap from ten with a cap each.
        """
        if self._around is None:
            self._around = {each: each.remaining for each in scopes}
        else:
            self._around = {each: left for each, left in self._around.items() if each in scopes}

    @property
    def events(self) -> tuple[TraceEvent, ...]:
        """The events so far, in the order received, without the pieces of streamed replies."""
        with self._lock:
            return tuple(self._events)

    def tree(self, *, times: bool = True, max_children: int | None = 20) -> str:
        """The run as text, with a line for each pattern, agent run, attempt and tool call.

        Args:
            times: Show durations and waits. Without them, equal runs give equal text.
            max_children: The most lines directly under any one. The rest are summed up in one
                more. `None` shows all.
        """
        check_int("max_children", max_children, optional=True)
        return render_tree(self._run(), times, max_children)

    def save_html(self, path: str | os.PathLike[str], *, title: str = "Run report") -> Path:
        """Write the run so far as one page, which uses no network. Returns its path.

        The cap on its chart is what the scopes around the whole recording had left at the start.
        With content, it shows a call's last 50 messages, and 20,000 characters of each.

        Args:
            path: The file to write or replace. Missing folders are made.
            title: The page's heading.
        """
        check_type("title", title, str, optional=False)
        path, page = Path(path), render_page(self._run(), title)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page.encode())
        return path

    def _run(self) -> Run:
        with self._lock:
            events, around, dropped = tuple(self._events), self._around or {}, self._dropped
        return Run(events, list(around.values()), dropped)

    def __str__(self) -> str:
        return self.tree()

    def __repr__(self) -> str:
        return f"<Recorder of {len(self._events):,} events>"
