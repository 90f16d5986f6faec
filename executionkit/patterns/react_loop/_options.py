"""The options of a tool loop, which a Kit's turn and an agent pass on."""

from collections.abc import Callable, Mapping
from typing import Any

from ..._util.checks import check_callable, check_int, check_number, check_type
from ...approval import ApprovalGate
from .._run import CommonOptions
from ._summaries import Summarizer

OnCheckpoint = Callable[[int, dict[str, Any]], object]


class LoopOptions(CommonOptions, total=False):
    max_rounds: int
    max_observation_chars: int
    tool_timeout: float | None
    max_tool_calls_per_round: int
    max_history_messages: int | None
    max_history_tokens: int | None
    summarizer: Summarizer | None
    approval_gate: ApprovalGate | None
    redact_trace_args: bool
    temperature: float | None
    on_checkpoint: OnCheckpoint | None


LOOP_ONLY = LoopOptions.__annotations__.keys() - {*CommonOptions.__annotations__, "temperature"}


def check_loop_options(options: Mapping[str, Any]) -> None:
    for name in "max_rounds", "max_observation_chars", "max_tool_calls_per_round":
        check_int(name, options[name])
    check_number("tool_timeout", options["tool_timeout"], optional=True, exclusive=True)
    for name in "max_history_messages", "max_history_tokens":
        check_int(name, options[name], optional=True)
    check_callable("summarizer", options["summarizer"])
    check_type("approval_gate", options["approval_gate"], ApprovalGate)
    check_callable("on_checkpoint", options["on_checkpoint"])
