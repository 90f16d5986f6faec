"""Runs as OpenTelemetry spans and metrics. Needs the `otel` extra.

The names are those of the GenAI semantic conventions, version 0.1.0. What the conventions have no
name for, such as dollars, is under `executionkit.`.

Spans:

- `invoke_workflow {pattern}`, `invoke_agent {agent}` and `execute_tool {tool}`.
- `chat {model}` or `embeddings {model}`, for an attempt that was sent. Only these spans have
  `gen_ai.usage.*`, so a sum counts each token once. Patterns and agents have their totals in
  `executionkit.cost.*`.
- `not_sent {model}` for an attempt that was refused or cancelled first, and `replay {model}` for a
  reply from a journal. These add to no metric.

`budget_wait` and `budget_overrun` are events on the attempt's span, and `retry` on its parent.
`history_trimmed` is an event on the tool loop's span.

Metrics:

- `gen_ai.invoke_workflow.duration`, `gen_ai.invoke_agent.duration`, `gen_ai.execute_tool.duration`
  and `gen_ai.client.inference.duration`. The last omits the wait before sending.
- Counters `gen_ai.client.inference.usage.input_tokens`, `.output_tokens` and
  `.cache_read.input_tokens`.
- Histograms `gen_ai.client.inference.operation.input_tokens` and `.output_tokens`.
- The counter `executionkit.cost.usd`, split by `executionkit.confirmed`. Calls with no known price
  add nothing.
"""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

from .._attachments import text_of
from .._util.checks import check_type
from .._util.frozen import plain
from ..engine.messages import assistant_message
from ..observability import TraceEvent
from ..types import Budget, TokenUsage
from ._events import NOTES, Step, read_step, without_content

try:
    from opentelemetry import context, metrics, trace
except ImportError as error:
    raise ImportError(
        'OpenTelemetry needs the otel extra. In a checkout, run: pip install ".[otel]"'
    ) from error

__all__ = ["OpenTelemetry"]

_OPERATION = "gen_ai.operation.name"
_SPANS = {
    "pattern": ("invoke_workflow", "gen_ai.workflow.name"),
    "agent": ("invoke_agent", "gen_ai.agent.name"),
    "tool": ("execute_tool", "gen_ai.tool.name"),
    "call": ("chat", "gen_ai.request.model"),
}
_FROM_PAYLOAD = {
    "max_tokens": "gen_ai.request.max_tokens",
    "temperature": "gen_ai.request.temperature",
    "tool_call_id": "gen_ai.tool.call.id",
    "observation": "gen_ai.tool.call.result",
}
_OUR_OWN = ("attempt", "budget", "cost", "status", "waited")
_VENDORS = {
    "api.anthropic.com": "anthropic",
    "api.cohere.ai": "cohere",
    "api.deepseek.com": "deepseek",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral_ai",
    "api.openai.com": "openai",
    "api.perplexity.ai": "perplexity",
    "api.x.ai": "x_ai",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "openai.azure.com": "azure.ai.openai",
    "services.ai.azure.com": "azure.ai.inference",
}
# Any other server is named for the protocol that it speaks.
_PROTOCOLS = {"Provider": "openai", "AnthropicProvider": "anthropic"}


_CURRENT = context.create_key("executionkit.span_id")


@dataclass
class _Open:
    span: trace.Span
    on_done: Callable[[object], None]
    task: asyncio.Task[Any] | None = None
    token: Any = None
    inner: str = ""  # The last span that the same task began inside this one.


class OpenTelemetry:
    """A listener that makes a span of each pattern, agent run, attempt and tool call.

    The spans nest inside the application's current span, and are current while they last, so the
    spans of tools and HTTP clients nest inside them. One listener may serve any number of runs.

    Args:
        tracer_provider: `None` means the global one.
        meter_provider: `None` means the global one.
        include_content: Also record prompts, replies, tool arguments and results, and error
            messages. Images and files are never exported.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        include_content: bool = False,
    ) -> None:
        check_type("tracer_provider", tracer_provider, trace.TracerProvider)
        check_type("meter_provider", meter_provider, metrics.MeterProvider)
        check_type("include_content", include_content, bool, optional=False)
        self.include_content = include_content
        self._tracer = trace.get_tracer("executionkit", tracer_provider=tracer_provider)
        self._meters = _Meters(metrics.get_meter("executionkit", meter_provider=meter_provider))
        self._open: dict[str, _Open] = {}

    def __call__(self, event: TraceEvent) -> None:
        event = event if self.include_content else without_content(event)
        if event.kind in NOTES:
            # A retry comes after its attempt's end, when the span around that one is current.
            details = dict(_flatten("executionkit", event.payload))
            trace.get_current_span().add_event(event.kind, details, _nanoseconds(event))
        elif step := read_step(event):
            (self._start if step.starts else self._end)(step, event)

    def _start(self, step: Step, event: TraceEvent) -> None:
        if event.span_id in self._open:
            return  # Received twice, as through both a bus and a scope.
        identity = _identify(step, event.payload)
        span = self._tracer.start_span(
            f"{identity[_OPERATION]} {step.name}",
            kind=trace.SpanKind.CLIENT if "server.address" in identity else trace.SpanKind.INTERNAL,
            attributes={**identity, **_details(event.payload)},
            start_time=_nanoseconds(event),
        )
        opened = self._open[event.span_id] = _Open(span, lambda _: self._abandon(event.span_id))
        # Of two such listeners only one may attach, since they do not detach in reverse order.
        if context.get_value(_CURRENT) != event.span_id:
            inside = context.set_value(_CURRENT, event.span_id, trace.set_span_in_context(span))
            opened.token = context.attach(inside)
        # A run that is cancelled while another listener is busy may never tell us of the end.
        with contextlib.suppress(RuntimeError):
            opened.task = asyncio.current_task()
        if opened.task:
            opened.task.add_done_callback(opened.on_done)
        if (parent := self._open.get(event.parent_id or "")) and parent.task is opened.task:
            parent.inner = event.span_id

    def _end(self, step: Step, event: TraceEvent) -> None:
        opened = self._close(event.span_id)
        if opened is None:
            return
        span, payload = opened.span, event.payload
        try:
            if step.error:
                _fail(span, step.error, payload.get("message"))
            identity = _identify(step, payload)
            if step.not_sent:
                span.update_name(f"not_sent {step.name}")
                span.set_attribute(_OPERATION, "not_sent")
            elif not payload.get("replayed"):
                self._meters.record(step, identity, payload)
                if step.kind == "call":
                    span.set_attributes(_usage(payload["cost"]))
            span.set_attributes(_details(payload))
        finally:
            span.end(_nanoseconds(event))
            if opened.token:
                context.detach(opened.token)

    def _close(self, span_id: str) -> _Open | None:
        if opened := self._open.pop(span_id, None):
            self._abandon(opened.inner)
            if opened.task:
                opened.task.remove_done_callback(opened.on_done)
        return opened

    def _abandon(self, span_id: str) -> None:
        if opened := self._close(span_id):
            _fail(opened.span, "CancelledError")
            opened.span.end()


class _Meters:
    def __init__(self, meter: metrics.Meter) -> None:
        def timer(name: str) -> metrics.Histogram:
            # The default buckets suit milliseconds.
            buckets = [0.01 * 2**power for power in range(17)]
            return meter.create_histogram(name, "s", explicit_bucket_boundaries_advisory=buckets)

        self._timers = {
            "pattern": timer("gen_ai.invoke_workflow.duration"),
            "agent": timer("gen_ai.invoke_agent.duration"),
            "tool": timer("gen_ai.execute_tool.duration"),
            "call": timer("gen_ai.client.inference.duration"),
        }
        self._totals = {
            f"gen_ai.usage.{name}": meter.create_counter(
                f"gen_ai.client.inference.usage.{name}", "{token}"
            )
            for name in ("input_tokens", "output_tokens", "cache_read.input_tokens")
        }
        self._sizes = {
            f"gen_ai.usage.{name}": meter.create_histogram(
                f"gen_ai.client.inference.operation.{name}",
                "{token}",
                explicit_bucket_boundaries_advisory=[4**power for power in range(14)],
            )
            for name in ("input_tokens", "output_tokens")
        }
        self._dollars = meter.create_counter("executionkit.cost.usd", "{USD}")

    def record(self, step: Step, identity: dict[str, Any], payload: Mapping[str, Any]) -> None:
        if payload.get("status") == "rejected":
            # A model can invent any number of tool names, and each would be a new time series.
            identity = {**identity, "gen_ai.tool.name": "_OTHER"}
        outcome = {**identity, "error.type": step.error} if step.error else identity
        self._timers[step.kind].record(payload["duration"] - payload.get("waited", 0), outcome)
        if step.kind != "call":
            return  # The cost of any other span is that of its calls.
        cost: TokenUsage = payload["cost"]
        usage = _usage(cost)
        for name, histogram in self._sizes.items():
            histogram.record(usage.get(name, 0), outcome)
        for name, tokens in usage.items():
            if tokens:
                self._totals[name].add(tokens, {**identity, "gen_ai.token.modality": "unknown"})
        for confirmed, part in (True, cost), (False, cost.unconfirmed):
            if part and part.usd:
                self._dollars.add(
                    float(part.usd), {**identity, "executionkit.confirmed": confirmed}
                )


def _identify(step: Step, payload: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that a span shares with its metrics."""
    operation, name = _SPANS[step.kind]
    if payload.get("replayed"):
        return {_OPERATION: "replay", name: step.name}
    identity: dict[str, Any] = {_OPERATION: payload.get("operation", operation), name: step.name}
    if step.kind == "call":
        provider, url = payload["provider"], urlsplit(payload.get("origin") or "")
        host = url.hostname or ""
        known = (vendor for at, vendor in _VENDORS.items() if f".{host}".endswith(f".{at}"))
        identity["gen_ai.provider.name"] = next(known, _PROTOCOLS.get(provider, provider))
        if host:
            identity["server.address"] = host
            identity["server.port"] = url.port or (443 if url.scheme == "https" else 80)
    return identity


def _usage(cost: TokenUsage) -> dict[str, int]:
    """Nothing if the vendor gave no counts, since zero would be a claim."""
    counts = {
        "gen_ai.usage.input_tokens": cost.input_tokens,
        "gen_ai.usage.output_tokens": cost.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": cost.cached_tokens,
    }
    return counts if cost.total_tokens else {}


def _details(payload: Mapping[str, Any]) -> dict[str, Any]:
    details = dict(_flatten("executionkit", {key: payload.get(key) for key in _OUR_OWN}))
    for key, name in _FROM_PAYLOAD.items():
        if payload.get(key) is not None:
            details[name] = float(payload[key]) if key == "temperature" else payload[key]
    if "finish_reason" in payload:
        details["gen_ai.response.finish_reasons"] = [payload["finish_reason"]]
    if "arguments" in payload:
        details["gen_ai.tool.call.arguments"] = _json(payload["arguments"])
    if "messages" in payload:
        details["gen_ai.input.messages"] = _json(list(map(_message, payload["messages"])))
    if response := payload.get("response"):
        reply = {**_message(assistant_message(response)), "finish_reason": response.finish_reason}
        if response.reasoning:
            reply["parts"].insert(0, {"type": "reasoning", "content": response.reasoning})
        details["gen_ai.output.messages"] = _json([reply])
    return details


def _flatten(name: str, value: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, TokenUsage | Budget):
        value = vars(value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(f"{name}.{key}", item)
    elif value is not None:
        yield name, float(value) if isinstance(value, Decimal) else value


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    """A message as the conventions lay it out. Of an image or a file, only the type is kept."""
    content = message.get("content")
    parts: list[dict[str, Any]] = []
    if message["role"] == "tool":
        result = {"id": message.get("tool_call_id"), "response": text_of(message)}
        parts.append({"type": "tool_call_response", **result})
    elif isinstance(content, list | tuple):
        for part in content:
            text = {"content": part["text"]} if "text" in part else {}
            parts.append({"type": part.get("type", "text"), **text})
    elif content:
        parts.append({"type": "text", "content": content})
    for call in message.get("tool_calls") or ():
        asked = {key: call["function"].get(key) for key in ("name", "arguments")}
        parts.append({"type": "tool_call", "id": call.get("id"), **asked})
    return {"role": message["role"], "parts": parts}


def _json(value: object) -> str:
    return json.dumps(plain(value), default=str)


def _fail(span: trace.Span, error: str, message: str | None = None) -> None:
    span.set_attribute("error.type", error)
    span.set_status(trace.StatusCode.ERROR, message)


def _nanoseconds(event: TraceEvent) -> int:
    return int(event.time * 1e9)
