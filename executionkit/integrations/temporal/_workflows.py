"""The two workflows. A *part* holds some groups of items, and a *job* gives the groups their turns.

Running jobs are replayed through this code, so a change to the commands that it issues needs new
workflow names, with these kept beside them. It imports nothing of ours, to stay deterministic.

Every group reports to the job's workflow, whose updates are serial. That limits one job's speed.
"""

import asyncio
import itertools
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import FailureError

JOB = "executionkit.job.v1"
PART = "executionkit.part.v1"
GROUP = "executionkit.group.v1"
MEMO = "executionkit"
VERSION = 1

CANCELLED = {"type": "ExecutionKitError", "message": "The job was cancelled."}
STREAK_THAT_STOPS = 10
MAX_EVENTS = 4000
SIGNALS_AT_ONCE = 100


def empty_tally() -> dict[str, Any]:
    """What some groups came to.

    `cost` is the confirmed spend, and then the unconfirmed. `add_tally` adds `reasoning`, which
    older histories lack. `streak` counts the failures since the last success that may not be the
    item's own, and `suspect` is the last of them.
    """
    counts = {"succeeded": 0, "failed": 0, "streak": 0}
    return {**counts, "cost": [0] * 12, "suspect": None, "stop": None}


def add_tally(total: dict[str, Any], more: dict[str, Any]) -> None:
    for count in "succeeded", "failed", "streak":
        total[count] += more[count]
    total["cost"] = [a + b for a, b in zip(total["cost"], more["cost"], strict=True)]
    total["reasoning"] = total.get("reasoning", 0) + more.get("reasoning", 0)
    total["stop"] = total["stop"] or more["stop"]
    total["suspect"] = more["suspect"] or total["suspect"]
    if more["succeeded"]:
        total["streak"], total["suspect"] = 0, None


def summary(job: dict[str, Any]) -> dict[str, Any]:
    """The memo, which a client can read with no worker running."""
    shown = {name: job[name] for name in ("version", "parts_id", "total", "tally")}
    return {MEMO: {**shown, "parts": len(job["groups"])}}


def _ended_from_outside(what: str) -> dict[str, str]:
    message = f"{what} was ended from outside. To stop a job, cancel the job itself."
    return {"type": "ExecutionKitError", "message": message}


@workflow.defn(name=JOB)
class Job:
    """Its whole state is its argument, so it can continue as new at any time."""

    @workflow.init
    def __init__(self, job: dict[str, Any]) -> None:
        self._job, self._tally = job, job["tally"]
        self._has_changed = False

    @workflow.run
    async def run(self, job: dict[str, Any]) -> None:
        running = asyncio.create_task(self._run_until_done())
        while not running.done():
            try:
                await workflow.wait_condition(running.done)
            except asyncio.CancelledError:  # From Temporal's own tools.
                self.cancel()
        if not running.result():
            workflow.continue_as_new(job, memo=summary(job))

    @workflow.signal
    def cancel(self) -> None:
        """The groups under way are paid for, so they finish."""
        self._tally["stop"] = self._tally["stop"] or CANCELLED
        self._has_changed = True

    @workflow.signal
    def ended(self, group: list[int], tally: dict[str, Any]) -> None:
        if group in self._job["running"]:  # Temporal may deliver a signal twice.
            self._job["running"].remove(group)
            add_tally(self._tally, tally)
            self._has_changed = True

    async def _run_until_done(self) -> bool:
        """Returns False if the history has grown long before the job's end."""
        job, tally, info = self._job, self._tally, workflow.info()
        while True:
            self._has_changed = False
            if self._may_all_fail() and not job["running"] and self._has_more():
                tally["stop"] = tally["suspect"]
            workflow.upsert_memo(summary(job))
            if not job["running"] and not self._has_more():
                break
            if (
                info.is_continue_as_new_suggested()
                or info.get_current_history_length() > MAX_EVENTS
            ):
                return False
            await self._start_groups()
            await workflow.wait_condition(lambda: self._has_changed)
        # Parts stay open until now, since Temporal's retention starts when a workflow closes.
        parts = iter(range(len(job["groups"])))
        while some := list(itertools.islice(parts, SIGNALS_AT_ONCE)):
            await asyncio.gather(*(self._signal(part, "close") for part in some))
        return True

    def _has_more(self) -> bool:
        return not self._tally["stop"] and self._job["next"][0] < len(self._job["groups"])

    def _may_all_fail(self) -> bool:
        """Whether every item may be failing. The groups still under way then decide."""
        return bool(self._tally["streak"] >= STREAK_THAT_STOPS)

    async def _start_groups(self) -> None:
        job, running = self._job, self._job["running"]
        while self._has_more() and len(running) < job["slots"] and not self._may_all_fail():
            part, first = job["next"]
            end = min(first + job["slots"] - len(running), job["groups"][part])
            running += [[part, number] for number in range(first, end)]
            job["next"] = [part + 1, 0] if end == job["groups"][part] else [part, end]
            if not await self._signal(part, "start", end):
                running[:] = [group for group in running if group[0] != part]
                self._tally["stop"] = self._tally["stop"] or _ended_from_outside(
                    f"Part {part} of the job"
                )
                self._has_changed = True

    async def _signal(self, part: int, name: str, *args: int) -> bool:
        handle = workflow.get_external_workflow_handle(f"{self._job['parts_id']}/{part}")
        try:
            await handle.signal(name, args=args)
        except FailureError:
            return False
        return True


@workflow.defn(name=PART)
class Part:
    """Its history is where its items and their outcomes are kept."""

    def __init__(self) -> None:
        self._allowed = 0
        self._is_closed = False

    @workflow.run
    async def run(self, part: dict[str, Any]) -> None:
        running: list[asyncio.Task[None]] = []
        while not self._is_closed:
            await workflow.wait_condition(lambda: self._is_closed or self._allowed > len(running))
            for number in range(len(running), self._allowed):
                running.append(asyncio.create_task(self._run_group(part, number)))

    @workflow.signal
    def start(self, groups: int) -> None:
        self._allowed = max(self._allowed, groups)

    @workflow.signal
    def close(self) -> None:
        self._is_closed = True

    async def _run_group(self, part: dict[str, Any], number: int) -> None:
        offset = number * part["group_size"]
        items = part["items"][offset : offset + part["group_size"]]
        try:
            # The activity returns errors as data, so only a lost worker is retried. It also
            # counts its own attempts, so that the last can still hand over what was finished.
            result = await workflow.execute_activity(
                GROUP,
                {**part["work"], "first": part["first"] + offset, "items": items},
                start_to_close_timeout=timedelta(days=365),
                heartbeat_timeout=timedelta(seconds=part["heartbeat_seconds"]),
                retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=10)),
            )
            tally = result["tally"]
        except FailureError:
            tally = {**empty_tally(), "stop": _ended_from_outside("An activity of the job")}
        job = workflow.get_external_workflow_handle(part["work"]["job"])
        await job.signal("ended", args=[[part["number"], number], tally])


WORKFLOWS: tuple[type, ...] = (Job, Part)
"""The workflows that `batch_worker` registers, for Temporal's `Replayer`."""
