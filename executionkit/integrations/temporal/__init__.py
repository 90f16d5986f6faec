"""Batches that spread over many workers and outlive them, on Temporal. Extra: `temporal`."""

import importlib.util

if importlib.util.find_spec("temporalio") is None:
    raise ImportError(
        "Distributed batches need Temporal's SDK, from the `temporal` extra. In a checkout of "
        'executionkit, run: pip install ".[temporal]"',
        name="temporalio",
    )

from ._job import BatchJob, BatchProgress
from ._submit import submit_batch
from ._worker import batch_worker
from ._workflows import WORKFLOWS

__all__ = ["BatchJob", "BatchProgress", "WORKFLOWS", "batch_worker", "submit_batch"]
