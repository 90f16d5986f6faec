"""Composable LLM call patterns, with budgets that hold."""

import importlib
from typing import TYPE_CHECKING

from ._attachments import Document, Image
from ._parsing.json_text import extract_json
from ._profile import ModelProfile
from ._request import ModelSettings
from ._resume import Journal
from .approval import DEFER, ApprovalDecision, ApprovalGate, ApprovalRequest
from .backends.fallback import FallbackProvider
from .backends.mock import MockProvider
from .compose import pipe
from .cost import BudgetLease, BudgetLike, CostTracker, SharedBudget
from .engine.call import checked_complete
from .engine.messages import assistant_message, system_message, tool_message, user_message
from .engine.retry import DEFAULT_RETRY, RetryConfig
from .engine.scope import Scope, scope
from .engine.streaming import CallStream, RunStream, checked_stream, stream
from .errors import (
    ApprovalDeniedError,
    ApprovalPendingError,
    ApprovalTimeoutError,
    BudgetExhaustedError,
    ConsensusFailedError,
    ContextLengthError,
    ExecutionKitError,
    GuardrailError,
    JournalError,
    LedgerError,
    LLMError,
    MaxIterationsError,
    PatternError,
    PermanentError,
    ProviderError,
    RateLimitError,
    RefusalError,
    ToolError,
)
from .kit import Kit
from .ledger._totals import Alert
from .ledger.ledger import Ledger, LedgerBudget
from .observability import EventKind, TraceCallback, TraceEvent
from .patterns._branches import fan_out
from .patterns._cascade_plan import CascadePlan
from .patterns._run import PatternRun
from .patterns.batch import BatchStream, batch, iter_batch
from .patterns.best_of import best_of
from .patterns.cascade import cascade
from .patterns.complete import complete
from .patterns.consensus import consensus
from .patterns.embed import embed
from .patterns.guarded import guarded
from .patterns.map_reduce import map_reduce
from .patterns.react_loop import react_loop
from .patterns.refine_loop import refine_loop
from .patterns.structured import structured
from .patterns.workflow import Node, workflow
from .planning.evaluate import evaluate
from .planning.quote import Quote, quote
from .planning.tune_cascade import tune_cascade
from .provider import LLMProvider, SharedRateLimit, StreamingProvider, ToolCallingProvider
from .sync import (
    batch_sync,
    best_of_sync,
    cascade_sync,
    complete_sync,
    consensus_sync,
    embed_sync,
    evaluate_sync,
    map_reduce_sync,
    map_rows_sync,
    match_rows_sync,
    pipe_sync,
    quote_sync,
    react_loop_sync,
    refine_loop_sync,
    run_sync,
    structured_sync,
    tune_cascade_sync,
    workflow_sync,
)
from .tables.map_rows import map_rows
from .tables.match.match_rows import match_rows
from .tools import tool
from .types import (
    Budget,
    LLMResponse,
    Outcome,
    PatternResult,
    Price,
    RateLimit,
    TerminationReason,
    TokenUsage,
    Tool,
    ToolCall,
    VotingStrategy,
)

if TYPE_CHECKING:  # At run time, these load on first use.
    from .backends.anthropic import AnthropicProvider
    from .backends.local import LocalProvider
    from .backends.openai import Provider
    from .backends.registry import get_provider
    from .vendor_batches.provider import BatchedProvider
else:

    def __getattr__(name: str) -> object:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module 'executionkit' has no attribute {name!r}")
        return getattr(importlib.import_module(_LOADED_ON_USE[name], __name__), name)


_LOADED_ON_USE = {
    "AnthropicProvider": ".backends.anthropic",
    "BatchedProvider": ".vendor_batches.provider",
    "LocalProvider": ".backends.local",
    "Provider": ".backends.openai",
    "get_provider": ".backends.registry",
}

__all__ = [
    "Alert",
    "AnthropicProvider",
    "ApprovalDecision",
    "ApprovalDeniedError",
    "ApprovalGate",
    "ApprovalPendingError",
    "ApprovalRequest",
    "ApprovalTimeoutError",
    "BatchStream",
    "BatchedProvider",
    "Budget",
    "BudgetExhaustedError",
    "BudgetLease",
    "BudgetLike",
    "CallStream",
    "CascadePlan",
    "ConsensusFailedError",
    "ContextLengthError",
    "CostTracker",
    "DEFAULT_RETRY",
    "DEFER",
    "Document",
    "EventKind",
    "ExecutionKitError",
    "FallbackProvider",
    "GuardrailError",
    "Image",
    "Journal",
    "JournalError",
    "Kit",
    "LLMError",
    "LLMProvider",
    "LLMResponse",
    "Ledger",
    "LedgerBudget",
    "LedgerError",
    "LocalProvider",
    "MaxIterationsError",
    "MockProvider",
    "ModelProfile",
    "ModelSettings",
    "Node",
    "Outcome",
    "PatternError",
    "PatternResult",
    "PatternRun",
    "PermanentError",
    "Price",
    "Provider",
    "ProviderError",
    "Quote",
    "RateLimit",
    "RateLimitError",
    "RefusalError",
    "RetryConfig",
    "RunStream",
    "Scope",
    "SharedBudget",
    "SharedRateLimit",
    "StreamingProvider",
    "TerminationReason",
    "TokenUsage",
    "Tool",
    "ToolCall",
    "ToolCallingProvider",
    "ToolError",
    "TraceCallback",
    "TraceEvent",
    "VotingStrategy",
    "assistant_message",
    "batch",
    "batch_sync",
    "best_of",
    "best_of_sync",
    "cascade",
    "cascade_sync",
    "checked_complete",
    "checked_stream",
    "complete",
    "complete_sync",
    "consensus",
    "consensus_sync",
    "embed",
    "embed_sync",
    "evaluate",
    "evaluate_sync",
    "extract_json",
    "fan_out",
    "get_provider",
    "guarded",
    "iter_batch",
    "map_reduce",
    "map_reduce_sync",
    "map_rows",
    "map_rows_sync",
    "match_rows",
    "match_rows_sync",
    "pipe",
    "pipe_sync",
    "quote",
    "quote_sync",
    "react_loop",
    "react_loop_sync",
    "refine_loop",
    "refine_loop_sync",
    "run_sync",
    "scope",
    "stream",
    "structured",
    "structured_sync",
    "system_message",
    "tool",
    "tool_message",
    "tune_cascade",
    "tune_cascade_sync",
    "user_message",
    "workflow",
    "workflow_sync",
]


def __dir__() -> list[str]:
    return __all__
