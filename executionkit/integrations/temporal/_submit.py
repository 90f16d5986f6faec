"""Checking a batch, cutting it into parts, and handing it to Temporal."""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import AsyncIterable, Iterable
from typing import Any

from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from ..._util.checks import check_int, check_many, check_number, check_type
from ..._util.frozen import plain
from ...patterns._branches import fan_out
from ...patterns._run import PatternRun
from ._format import GROUPS_IN_PART, MAX_ITEM_BYTES, dump, size_of
from ._job import BatchJob
from ._workflows import JOB, PART, VERSION, empty_tally, summary

MAX_GROUP_SIZE = 100
MAX_PARTS = 10_000
MAX_SLOTS = 1000
MAX_ID_BYTES = 200
MAX_SETTINGS_BYTES = 100_000
PART_BYTES = 400_000  # Under the size at which Temporal warns.


async def submit_batch(
    client: Client,
    provider: str,
    prompts: Iterable[Any] | AsyncIterable[Any],
    step: str = "complete",
    *,
    id: str | None = None,
    task_queue: str = "executionkit",
    max_concurrency: int = 256,
    group_size: int = 16,
    heartbeat_seconds: float = 30,
    temperature: float | None = None,
    system: str | None = None,
    max_tokens: int | None = None,
) -> BatchJob:
    """Start a batch on the workers of a task queue. Once this returns, the job needs no client.

    Args:
        client: A connected Temporal client.
        provider: A name that the workers know.
        prompts: A sync or async iterable of JSON data, up to 1 MB an item. All of it is read and
            checked before any item starts. A job may have 160,000 groups, or fewer if their items
            are long.
        step: A name that the workers know.
        id: Names the job, in up to 200 bytes. By default it is random.
        task_queue: The workers' task queue.
        max_concurrency: The most items under way at once, over all workers.
        group_size: The items that one activity runs together, up to 100. Their outcomes share
            1.5 MB. Lower it for large results, or to spread a few slow items over many workers.
        heartbeat_seconds: How long a worker may be silent before another takes over its items.
            After five lost workers, a group's unfinished items fail.
        temperature: Given to the step if it takes it.
        system: Given to the step if it takes it. Up to 100 kB.
        max_tokens: The output limit of the step's calls.

    Raises:
        ValueError: Temporal already has a job with this `id`, or the input is too large.
    """
    id = f"batch-{uuid.uuid4().hex}" if id is None else id
    options = {"temperature": temperature, "system": system, "max_tokens": max_tokens}
    work = _describe_work(id, provider, step, options)
    check_int("max_concurrency", max_concurrency)
    check_int("group_size", group_size, 1, MAX_GROUP_SIZE)
    check_number("heartbeat_seconds", heartbeat_seconds, 1, 86_400)
    group_size = min(group_size, max_concurrency)
    parts = _split_into_parts(await _read(prompts), group_size)
    job = {
        "version": VERSION,
        "parts_id": f"{id}/{uuid.uuid4().hex[:12]}",  # So that no earlier try is in the way.
        "total": sum(len(part["items"]) for part in parts),
        "groups": [-(-len(part["items"]) // group_size) for part in parts],
        "slots": min(max_concurrency // group_size, MAX_SLOTS),
        "next": [0, 0],  # A group is its part's number, and its own number in that part.
        "running": [],
        "tally": empty_tally(),
    }
    common = {"work": work, "group_size": group_size, "heartbeat_seconds": heartbeat_seconds}
    await _start(client, id, task_queue, job, [{**common, **part} for part in parts])
    return BatchJob(client, id)


def _describe_work(id: str, provider: str, step: str, options: dict[str, Any]) -> dict[str, Any]:
    for name, value in ("provider", provider), ("step", step):
        if not isinstance(value, str):
            raise TypeError(
                f"{name} must be the name under which batch_worker was given it, not "
                f"{type(value).__name__}. Code and keys stay on the workers."
            )
    check_type("id", id, str)
    if not 1 <= len(id.encode()) <= MAX_ID_BYTES:
        raise ValueError(f"id must have 1 to {MAX_ID_BYTES} bytes.")
    PatternRun("submit_batch", **options)  # It checks them.
    work = {"job": id, "provider": provider, "step": step, "options": options}
    if len(dump(work)) > MAX_SETTINGS_BYTES:
        raise ValueError(
            f"system goes with every group, so it may take {MAX_SETTINGS_BYTES:,} bytes. Set a "
            "longer one on the worker's step, with functools.partial."
        )
    return work


async def _read(prompts: Iterable[Any] | AsyncIterable[Any]) -> list[str]:
    check_many("prompts", prompts)
    if isinstance(prompts, AsyncIterable):
        prompts = [prompt async for prompt in prompts]
    return [_encode(index, prompt) for index, prompt in enumerate(prompts)]


def _encode(index: int, prompt: object) -> str:
    try:
        text = dump(plain(prompt))
    except (TypeError, RecursionError) as error:
        raise TypeError(f"Item {index} must be JSON data, to reach a worker: {error}.") from None
    if size_of(text) > MAX_ITEM_BYTES:
        raise ValueError(
            f"Item {index} takes {size_of(text):,} bytes, and the most is {MAX_ITEM_BYTES:,}. "
            "Send a path or a URL, and have the step fetch it."
        )
    return text


def _split_into_parts(items: list[str], group_size: int) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    room = 0
    for index, text in enumerate(items):
        if size_of(text) > room or len(parts[-1]["items"]) == GROUPS_IN_PART * group_size:
            parts.append({"number": len(parts), "first": index, "items": []})
            room = PART_BYTES
        parts[-1]["items"].append(text)
        room -= size_of(text)
    if len(parts) > MAX_PARTS:
        raise ValueError(
            f"These {len(items):,} items need {len(parts):,} parts, and a job may have "
            f"{MAX_PARTS:,}. Raise group_size, or split them into several jobs."
        )
    return parts


async def _start(
    client: Client, id: str, task_queue: str, job: dict[str, Any], parts: list[dict[str, Any]]
) -> None:
    """The job starts last, so nothing is spent on a batch that was only partly sent."""
    start = functools.partial(client.start_workflow, task_queue=task_queue)
    sent: list[str] = []

    async def send(number: int) -> None:
        sent.append(name := f"{job['parts_id']}/{number}")
        await start(PART, parts[number], id=name)

    try:
        await fan_out(functools.partial(send, number) for number in range(len(parts)))
    except BaseException:
        await _discard(client, sent)
        raise
    try:
        once = WorkflowIDReusePolicy.REJECT_DUPLICATE
        await start(JOB, job, id=id, memo=summary(job), id_reuse_policy=once)
    except WorkflowAlreadyStartedError:  # After any other error, the job may be running.
        await _discard(client, sent)
        raise ValueError(
            f"Temporal already has a workflow with the id {id!r}. Follow that job with "
            "BatchJob(client, id), or choose another id."
        ) from None


async def _discard(client: Client, parts: list[str]) -> None:
    """Tidy up if Temporal lets us. A part that is left idles and costs no call."""

    async def discard(name: str) -> None:
        with contextlib.suppress(Exception):
            await client.get_workflow_handle(name).terminate(reason="Its job was not started.")

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(30):
            await fan_out(functools.partial(discard, name) for name in parts)
