"""A released name stays for good, so adding one must change this file."""

import importlib
import subprocess
import sys

import pytest

import executionkit

EXPORTS = {
    "executionkit": """
        Alert AnthropicProvider ApprovalDecision ApprovalDeniedError ApprovalGate
        ApprovalPendingError ApprovalRequest ApprovalTimeoutError BatchStream BatchedProvider Budget
        BudgetExhaustedError BudgetLease BudgetLike CallStream CascadePlan ConsensusFailedError
        ContextLengthError CostTracker DEFAULT_RETRY DEFER Document EventKind ExecutionKitError
        FallbackProvider GuardrailError Image Journal JournalError Kit LLMError LLMProvider
        LLMResponse Ledger LedgerBudget LedgerError LocalProvider MaxIterationsError MockProvider
        ModelProfile ModelSettings Node Outcome PatternError PatternResult PatternRun PermanentError
        Price Provider ProviderError Quote RateLimit RateLimitError RefusalError RetryConfig
        RunStream Scope SharedBudget SharedRateLimit StreamingProvider TerminationReason TokenUsage
        Tool ToolCall ToolCallingProvider ToolError TraceCallback TraceEvent VotingStrategy
        assistant_message batch batch_sync best_of best_of_sync cascade cascade_sync
        checked_complete checked_stream complete complete_sync consensus consensus_sync embed
        embed_sync evaluate evaluate_sync extract_json fan_out get_provider guarded iter_batch
        map_reduce map_reduce_sync map_rows map_rows_sync match_rows match_rows_sync pipe pipe_sync
        quote quote_sync react_loop react_loop_sync refine_loop refine_loop_sync run_sync scope
        stream structured structured_sync system_message tool tool_message tune_cascade
        tune_cascade_sync user_message workflow workflow_sync
    """,
    "executionkit.agents": """
        Agent Context ContextLedger Debate FanOutFanIn LLMCallable Message MessageCompressor
        OrchestratorWorkers Pattern Pipeline Reflection Result Role Supervisor TraceEventBus Voting
    """,
    "executionkit.answers": "after boxed choice final_number json_field label normalized",
    "executionkit.integrations.mcp": "mcp_tools",
    "executionkit.integrations.otel": "OpenTelemetry",
    "executionkit.integrations.redis": "RedisBudget RedisRateLimit RedisUnavailableError",
    "executionkit.integrations.report": "Recorder",
    "executionkit.integrations.sdk": "metered_async_client metered_client",
    "executionkit.integrations.temporal": """
        BatchJob BatchProgress WORKFLOWS batch_worker submit_batch
    """,
    "executionkit.patterns.base": "checked_complete checked_stream",
    "executionkit.testing": "CHECKS Contract",
}
OTHER_PATHS = {
    "cost": "CostTracker",
    "engine": "assistant_message system_message tool_message user_message",
    "engine.messages": "assistant_message system_message tool_message user_message",
    "engine.retry": "RetryConfig",
    "observability": "TraceCallback",
    "patterns": """
        batch best_of cascade complete consensus iter_batch map_reduce react_loop refine_loop
        structured
    """,
    "provider": "LLMProvider",
    "types": "PatternResult TokenUsage",
}


@pytest.mark.parametrize("name", EXPORTS)
def test_a_module_exports_exactly_its_public_names(name):
    module = importlib.import_module(name)
    assert module.__all__ == EXPORTS[name].split()
    assert all(hasattr(module, each) for each in module.__all__)


@pytest.mark.parametrize("path", OTHER_PATHS)
def test_the_other_public_paths_give_the_same_objects(path):
    module = importlib.import_module(f"executionkit.{path}")
    for name in OTHER_PATHS[path].split():
        assert getattr(module, name) is getattr(executionkit, name)


def test_importing_the_package_loads_no_other_library():
    script = """
import sys
before = set(sys.modules)
import executionkit
new = {name.partition(".")[0] for name in set(sys.modules) - before}
print(*sorted(new - sys.stdlib_module_names | new & {"sqlite3"}))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["executionkit"]


def test_completion_offers_only_the_public_names():
    assert dir(executionkit) == executionkit.__all__
