"""The patterns, for scripts, threads and notebooks."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

from ._background import run_in_background as _run_sync
from .compose import pipe
from .patterns.batch import batch
from .patterns.best_of import best_of
from .patterns.cascade import cascade
from .patterns.complete import complete
from .patterns.consensus import consensus
from .patterns.embed import embed
from .patterns.map_reduce import map_reduce
from .patterns.react_loop import react_loop
from .patterns.refine_loop import refine_loop
from .patterns.structured import structured
from .patterns.workflow import workflow
from .planning.evaluate import evaluate
from .planning.quote import quote
from .planning.tune_cascade import tune_cascade
from .tables.map_rows import map_rows
from .tables.match.match_rows import match_rows

P = ParamSpec("P")
T = TypeVar("T")


def run_sync(awaitable: Awaitable[T]) -> T:
    """Run any awaitable from sync code, even where a loop is running, as in a notebook.

    It runs on one background loop, inside the caller's scopes, so connections are reused from
    call to call. Ctrl-C cancels it. If a batch is running, the first Ctrl-C lets the calls in
    flight finish, and a second one cancels them.

    Raises:
        RuntimeError: It was called from async code on that background loop.
    """
    if not inspect.isawaitable(awaitable):
        raise TypeError(
            f"run_sync takes an awaitable, such as kit.complete(prompt), "
            f"not {type(awaitable).__name__}."
        )
    return _run_sync(awaitable)


def _twin(pattern: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    @functools.wraps(pattern)
    def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        return _run_sync(pattern(*args, **kwargs))

    twin.__module__ = __name__
    twin.__name__ = twin.__qualname__ = f"{pattern.__name__}_sync"
    return twin


batch_sync = _twin(batch)
"""`batch`, for sync code."""
best_of_sync = _twin(best_of)
"""`best_of`, for sync code."""
cascade_sync = _twin(cascade)
"""`cascade`, for sync code."""
complete_sync = _twin(complete)
"""`complete`, for sync code."""
consensus_sync = _twin(consensus)
"""`consensus`, for sync code."""
embed_sync = _twin(embed)
"""`embed`, for sync code."""
evaluate_sync = _twin(evaluate)
"""`evaluate`, for sync code."""
map_reduce_sync = _twin(map_reduce)
"""`map_reduce`, for sync code."""
map_rows_sync = _twin(map_rows)
"""`map_rows`, for sync code."""
match_rows_sync = _twin(match_rows)
"""`match_rows`, for sync code."""
pipe_sync = _twin(pipe)
"""`pipe`, for sync code."""
quote_sync = _twin(quote)
"""`quote`, for sync code."""
react_loop_sync = _twin(react_loop)
"""`react_loop`, for sync code."""
refine_loop_sync = _twin(refine_loop)
"""`refine_loop`, for sync code."""
structured_sync = _twin(structured)
"""`structured`, for sync code."""
tune_cascade_sync = _twin(tune_cascade)
"""`tune_cascade`, for sync code."""
workflow_sync = _twin(workflow)
"""`workflow`, for sync code."""
