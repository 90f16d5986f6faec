"""Run a graph of steps."""

import asyncio
import functools
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, Unpack

from .._attachments import Document, Image
from .._util.callbacks import call_inline
from .._util.checks import check_callable, check_int, check_type
from .._util.frozen import Frozen
from ..engine.deltas import private_calls
from ..engine.messages import to_messages
from ..engine.scope import CONTEXT, changed_context
from ..errors import ApprovalPendingError, ExecutionKitError, PatternError
from ..provider import LLMProvider
from ..types import PatternResult, Prompt
from ._binding import Step
from ._branches import run_branches
from ._run import CommonOptions, PatternRun, lists_options
from ._steps import is_blank, refuse_empty_reply, text_and_files

Values: TypeAlias = Mapping[str, Any]

MAX_NODES = 1000
_FIELD, _NAME = re.compile(r"\{([^{}]+)\}"), re.compile(r"[^\W\d][\w.-]*")


@dataclass(frozen=True)
class Node(Frozen):
    """One step of a `workflow`.

    Its functions may be sync or async. They are given the values of `after` by name, with `None`
    for a node that was skipped. `values["prompt"]` is the workflow's own prompt.

    Attributes:
        step: Any `async (provider, prompt) -> PatternResult`.
        after: The names of the nodes that must end first. If all were skipped, so is this node.
        prompt: A function that returns the prompt, or a template. In a template, `{name}` is the
            value of a node in `after`, or empty if that node was skipped, and `{prompt}` is the
            workflow's prompt. With `None`, the prompt is the values of `after`, or the workflow's
            prompt if `after` is empty.
        when: The node is skipped if this function returns false.
    """

    step: Step[Any]
    after: str | Sequence[str] = ()
    prompt: str | Callable[[Values], Prompt | Awaitable[Prompt]] | None = None
    when: Callable[[Values], object] | None = None

    def __post_init__(self) -> None:
        check_callable("step", self.step, optional=False)
        check_callable("when", self.when)
        if not isinstance(self.prompt, str):
            check_callable("A prompt that is no template", self.prompt)
        after = (self.after,) if isinstance(self.after, str) else self.after
        if not isinstance(after, list | tuple) or not all(isinstance(n, str) for n in after):
            raise TypeError("after must be a node's name, or a list of names.")
        self._set("after", tuple(dict.fromkeys(after)))


def check_graph(nodes: Mapping[str, Node]) -> None:
    import graphlib

    check_type("nodes", nodes, Mapping, optional=False)
    check_int("The number of nodes", len(nodes), 1, MAX_NODES)
    for name, node in nodes.items():
        check_type("A node's name", name, str, optional=False)
        check_type(f"nodes[{name!r}]", node, Node, optional=False)
        for each in node.after:
            if each not in nodes:
                raise ValueError(f"{name!r} comes after {each!r}, which is none of {list(nodes)}.")
        for each in _FIELD.findall(node.prompt) if isinstance(node.prompt, str) else ():
            if each not in (*node.after, "prompt") and (each in nodes or _NAME.fullmatch(each)):
                raise ValueError(
                    f"The prompt of {name!r} has {{{each}}}, which is not in its after. Add it "
                    f"there, or write {{ {each} }} for plain text. For a part of a value, give "
                    "a function as the prompt."
                )
    try:
        graphlib.TopologicalSorter({name: node.after for name, node in nodes.items()}).prepare()
    except graphlib.CycleError as error:
        raise ValueError(
            f"The nodes have a cycle, so none of these could start: {' -> '.join(error.args[1])}. "
            "To repeat a step, put the loop inside one node."
        ) from None


class _Values(dict[str, Any]):
    """What a node's functions are given."""

    def __init__(self, name: str, node: Node, prompt: Prompt, values: Values) -> None:
        super().__init__(dict.fromkeys(node.after) | dict(values))
        self._name, self._prompt = name, prompt

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key == "prompt" else super().get(key, default)

    def __missing__(self, key: str) -> Any:
        if key != "prompt":
            raise KeyError(f"{key} is not in the after of the node {self._name}. Add it there.")
        return self._prompt


async def should_run(name: str, node: Node, prompt: Prompt, values: Values) -> bool:
    """`values` are those of its nodes that ran."""
    if node.after and not values:
        return False
    return not node.when or bool(await call_inline(node.when, _Values(name, node, prompt, values)))


async def prompt_for(name: str, node: Node, prompt: Prompt, values: Values) -> Any:
    if callable(node.prompt):
        return await call_inline(node.prompt, _Values(name, node, prompt, values))
    if node.prompt is None and not node.after:
        return prompt
    files: list[Image | Document] = []

    def show(key: str) -> str:
        if key in node.after and key not in values:
            return ""
        text, found = text_and_files(values.get(key, prompt))
        if key in values and is_blank(text) and not found:
            raise PatternError(
                f"The node {key!r} gave empty text, which the prompt of {name!r} needs. If that "
                f"is an answer, give {name!r} a function as its prompt."
            )
        files.extend(found)
        return text

    if node.prompt is not None:
        names = "|".join(map(re.escape, (*node.after, "prompt")))
        text = re.sub(rf"\{{({names})\}}", lambda field: show(field[1]), node.prompt)
    elif len(node.after) == 1:
        text = show(node.after[0])
    else:
        text = "\n\n".join(f"{key}:\n{show(key)}" for key in values)
    if not text.strip():
        raise PatternError(f"The nodes before {name!r} gave empty text, so it has no prompt.")
    return [text, *files] if files else text


@lists_options
async def workflow(
    provider: LLMProvider,
    prompt: Prompt,
    nodes: Mapping[str, Node],
    *,
    temperature: float | None = None,
    **options: Unpack[CommonOptions],
) -> PatternResult[dict[str, Any]]:
    """Run named steps, each as soon as those that it comes after have ended.

    It makes no calls of its own. When a node fails, no more are started, and those under way
    finish. A journal knows a node by its name, so adding one does not disturb the others.

    Args:
        provider: Given to every step.
        prompt: The prompt of the nodes that come after none.
        nodes: Up to 1,000 `Node`s, by name.
        temperature: Given to the steps that take it.
        **options: `system`, `max_tokens`, `settings`, `max_cost`, `retry` and `trace`.

    Returns:
        The value of each node that ran, by name. Its metadata holds their whole `results`, the
            names of the `skipped` nodes, and `termination_reason`.

    Raises:
        ApprovalPendingError: A gate deferred a call. It has the `requests` of every node.
        ExecutionKitError: As from a step. `partial` holds the finished nodes' results by name, and
            `metadata["node"]` names the one that failed.
        PatternError: A node's reply was empty, or a template would be filled with empty text.
        ValueError: The nodes have a cycle, or name one that is not there. Nothing was sent.
    """
    to_messages(prompt)
    check_graph(nodes)
    run = PatternRun("workflow", provider, temperature=temperature, **options)
    steps = {name: run.step(node.step, f"Node {name!r}") for name, node in nodes.items()}
    ended = {name: asyncio.Event() for name in nodes}
    results: dict[str, PatternResult[Any]] = {}
    failed: list[str] = []
    held: set[str] = set()  # Those that wait for an approval, or come after one that does.
    waiting: dict[str, tuple[Any, ...]] = {}

    async def run_node(name: str, node: Node) -> None:
        try:
            for each in node.after:
                await ended[each].wait()
            if held.intersection(node.after):
                held.add(name)
                return
            values = {each: results[each].value for each in node.after if each in results}
            with changed_context(place=place.branch(f"node {name}")):
                with private_calls():
                    if failed or not await should_run(name, node, prompt, values):
                        return
                    asked = await prompt_for(name, node, prompt, values)
                results[name] = refuse_empty_reply(await steps[name](provider, asked))
        except ApprovalPendingError as error:  # The nodes that do not need this one go on.
            waiting[name] = error.requests
            held.add(name)
        except BaseException as error:
            failed.append(name)
            if isinstance(error, ExecutionKitError):
                error.metadata["node"] = name
            raise
        finally:
            ended[name].set()

    def finished() -> dict[str, PatternResult[Any]]:
        return {name: results[name] for name in nodes if name in results}

    async with run:
        run.partial, place = finished, CONTEXT.get().place
        branches = [functools.partial(run_node, *each) for each in nodes.items()]
        await run_branches(branches, len(branches), [])
        if names := [name for name in nodes if name in waiting]:
            raise ApprovalPendingError(
                f"Waiting for approval in {', '.join(names)}. Run the workflow again under its "
                "journal, with a gate that has the decisions.",
                requests=[request for name in names for request in waiting[name]],
                metadata={"node": names[0]},
            )
        values = {name: result.value for name, result in finished().items()}
        skipped = tuple(name for name in nodes if name not in results)
        return run.result(values, results=finished(), skipped=skipped)
