"""Composable LLM call patterns, with budgets that hold."""

from .approval import ApprovalDecision, ApprovalGate, ApprovalRequest
from .backends.fallback import FallbackProvider
from .backends.mock import MockProvider
from .compose import pipe
from .cost import BudgetLease, BudgetLike, CostTracker, SharedBudget
from .engine.call import checked_complete
from .engine.messages import assistant_message, system_message, tool_message, user_message
from .engine.retry import DEFAULT_RETRY, RetryConfig
from .engine.scopes import Scope, scope
from .engine.streaming import checked_stream, stream
from .engine.tasks import fan_out
from .errors import (
    ApprovalDeniedError,
    ApprovalTimeoutError,
    BudgetExhaustedError,
    ConsensusFailedError,
    ContextLengthError,
    ExecutionKitError,
    JournalError,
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
from .observability import TraceCallback, TraceEvent
from .patterns import complete, consensus, react_loop, refine_loop
from .provider import LLMProvider, SharedRateLimit, StreamingProvider, ToolCallingProvider
from .sync import (
    complete_sync,
    consensus_sync,
    pipe_sync,
    react_loop_sync,
    refine_loop_sync,
    run_sync,
)
from .tools import tool
from .types import (
    Budget,
    LLMResponse,
    PatternResult,
    Price,
    RateLimit,
    TerminationReason,
    TokenUsage,
    Tool,
    ToolCall,
    VotingStrategy,
)

__all__ = [
    "ApprovalDecision",
    "ApprovalDeniedError",
    "ApprovalGate",
    "ApprovalRequest",
    "ApprovalTimeoutError",
    "Budget",
    "BudgetExhaustedError",
    "BudgetLease",
    "BudgetLike",
    "ConsensusFailedError",
    "ContextLengthError",
    "CostTracker",
    "DEFAULT_RETRY",
    "ExecutionKitError",
    "FallbackProvider",
    "JournalError",
    "Kit",
    "LLMError",
    "LLMProvider",
    "LLMResponse",
    "MaxIterationsError",
    "MockProvider",
    "PatternError",
    "PatternResult",
    "PermanentError",
    "Price",
    "ProviderError",
    "RateLimit",
    "RateLimitError",
    "RefusalError",
    "RetryConfig",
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
    "checked_complete",
    "checked_stream",
    "complete",
    "complete_sync",
    "consensus",
    "consensus_sync",
    "fan_out",
    "pipe",
    "pipe_sync",
    "react_loop",
    "react_loop_sync",
    "refine_loop",
    "refine_loop_sync",
    "run_sync",
    "scope",
    "stream",
    "system_message",
    "tool",
    "tool_message",
    "user_message",
]
