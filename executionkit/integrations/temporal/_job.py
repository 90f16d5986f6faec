"""Following a job and reading its outcomes. None of this needs a worker."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any

from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.converter import (
    ActivitySerializationContext,
    SerializationContext,
    WorkflowSerializationContext,
)
from temporalio.service import RPCError, RPCStatusCode

from ..._util.checks import check_number
from ...errors import ExecutionKitError
from ...types import Outcome, PatternResult, TerminationReason, TokenUsage
from ._format import decode_cost, decode_error, decode_outcome
from ._workflows import CANCELLED, MEMO, PART, VERSION

_LIVE = (
    WorkflowExecutionStatus.RUNNING,
    WorkflowExecutionStatus.CONTINUED_AS_NEW,
    WorkflowExecutionStatus.PAUSED,
)


@dataclass(frozen=True, kw_only=True)
class BatchProgress:
    """How far a job has come. An item is counted when its group ends.

    Attributes:
        total: The items submitted.
        succeeded: Those whose step returned a result.
        failed: Those whose outcome is an error.
        cost: What the counted groups spent. Calls lost with a worker are not in it.
        done: Whether the job has ended.
        error: What is stopping the job, or has stopped it. Left out of `==`.
    """

    total: int
    succeeded: int
    failed: int
    cost: TokenUsage
    done: bool
    error: ExecutionKitError | None = field(compare=False)


class BatchJob:
    """A batch on Temporal. `submit_batch` gives one, and any process can make one from the id.

    Each method raises `ExecutionKitError` if Temporal has no such job, as happens once the
    namespace's retention period has passed since the job ended.

    Args:
        client: A connected Temporal client.
        id: The job's id.
    """

    def __init__(self, client: Client, id: str) -> None:
        self.id = id
        self._client = client

    async def progress(self) -> BatchProgress:
        """How far the job has come."""
        return (await self._describe())[1]

    async def follow(self, interval: float = 1.0) -> AsyncIterator[BatchProgress]:
        """Look every `interval` seconds, and yield each change. The last one is `done`."""
        check_number("interval", interval, exclusive=True)
        last = None
        while True:
            if (progress := await self.progress()) != last:
                yield (last := progress)
            if progress.done:
                return
            await asyncio.sleep(interval)

    async def outcomes(self) -> AsyncIterator[Outcome[Any]]:
        """Yield the outcomes that there are so far, in input order and in constant memory.

        Values, metadata and an error's `partial` are JSON data: a Pydantic model is a dict here.
        An error that is not the library's comes as an `ExecutionKitError` with `metadata["type"]`.
        Its message could quote a key, so the message stays in the worker's log.
        """
        async for outcome, is_finished in self._read():
            if is_finished:
                yield outcome

    async def result(self) -> PatternResult[tuple[Outcome[Any], ...]]:
        """Wait for the job's end, and return what `batch` would.

        Returns:
            The outcomes. Its metadata holds `succeeded`, `failed` and `termination_reason`.

        Raises:
            ExecutionKitError: The job was cancelled, or stopped by this error, such as a
                `BudgetExhaustedError` or a bad key's `PermanentError`. `partial` holds the
                finished outcomes, and `metadata["interrupted"]` the index and the work so far
                of each item that the error cut short.
        """
        async for progress in self.follow(0.25):  # noqa: B007
            pass
        read = [each async for each in self._read()]
        outcomes = tuple(outcome for outcome, is_finished in read if is_finished)
        if error := progress.error:
            cut = [outcome for outcome, is_finished in read if not is_finished]
            error.partial = outcomes
            error.metadata["interrupted"] = tuple((o.index, vars(o.error)["partial"]) for o in cut)
            raise error
        counts = {"succeeded": progress.succeeded, "failed": progress.failed}
        metadata = {"termination_reason": TerminationReason.NATURAL, **counts}
        return PatternResult(outcomes, None, progress.cost, metadata)

    async def cancel(self) -> None:
        """Hand out no more groups. Those handed out finish, and every outcome is kept."""
        try:
            await self._client.get_workflow_handle(self.id).signal("cancel")
        except RPCError:
            if not (await self.progress()).done:
                raise

    async def _describe(self) -> tuple[dict[str, Any], BatchProgress]:
        with self._must_exist():
            described = await self._client.get_workflow_handle(self.id).describe()
        memo = await described.memo_value(MEMO, None)
        if memo is None or memo["version"] > VERSION:
            raise ExecutionKitError(
                f"Workflow {self.id!r} is not a batch job that this release can read. Check the "
                "id, or upgrade executionkit."
            )
        tally, done = memo["tally"], described.status not in _LIVE
        stop, cost = tally["stop"], decode_cost(tally)
        if tally["succeeded"] + tally["failed"] == memo["total"]:
            stop = None if stop == CANCELLED else stop  # It came too late to matter.
        elif done and not stop:
            stop = {**CANCELLED, "message": "The job was terminated before its end."}
        error = decode_error(stop, cost) if stop else None
        counts = {"succeeded": tally["succeeded"], "failed": tally["failed"]}
        return memo, BatchProgress(total=memo["total"], cost=cost, done=done, error=error, **counts)

    async def _read(self) -> AsyncIterator[tuple[Outcome[Any], bool]]:
        memo, _ = await self._describe()
        for number in range(memo["parts"]):
            part, *results = await self._payloads(f"{memo['parts_id']}/{number}")
            for result in sorted(results, key=lambda each: each["first"]):
                for index, text in enumerate(result["ended"], result["first"]):
                    if text is not None:
                        prompt = json.loads(part["items"][index - part["first"]])
                        record = json.loads(text)
                        yield decode_outcome(index, prompt, record), "stop" not in record

    async def _payloads(self, part_id: str) -> list[Any]:
        """A part's argument, and then the result of each group that has ended."""
        decoded: list[Any] = []
        scheduled: dict[int, Any] = {}
        namespace = self._client.namespace

        async def decode(stored: Any, context: SerializationContext) -> None:
            # A codec may choose its key by the workflow or the activity that a payload is of.
            converter = self._client.data_converter.with_context(context)
            decoded.extend(await converter.decode(stored.payloads))

        with self._must_exist():
            async for event in self._client.get_workflow_handle(part_id).fetch_history_events():
                if event.HasField("workflow_execution_started_event_attributes"):
                    started = event.workflow_execution_started_event_attributes
                    await decode(started.input, WorkflowSerializationContext(namespace, part_id))
                elif event.HasField("activity_task_scheduled_event_attributes"):
                    scheduled[event.event_id] = event.activity_task_scheduled_event_attributes
                elif event.HasField("activity_task_completed_event_attributes"):
                    completed = event.activity_task_completed_event_attributes
                    group = scheduled.pop(completed.scheduled_event_id)
                    context = ActivitySerializationContext(
                        namespace=namespace,
                        workflow_id=part_id,
                        workflow_type=PART,
                        activity_id=group.activity_id,
                        activity_type=group.activity_type.name,
                        activity_task_queue=group.task_queue.name,
                        is_local=False,
                    )
                    await decode(completed.result, context)
        return decoded

    @contextlib.contextmanager
    def _must_exist(self) -> Iterator[None]:
        try:
            yield
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            raise ExecutionKitError(
                f"Temporal has no job {self.id!r}, or no longer all of it. Check the id and the "
                "namespace. A job is deleted once the namespace's retention period has passed."
            ) from error

    def __repr__(self) -> str:
        return f"<BatchJob {self.id!r}>"
