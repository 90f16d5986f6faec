"""Agents, and patterns in which several work together. Every call goes through the engine."""

from ._agent import Agent
from ._bus import TraceEventBus
from ._compressor import MessageCompressor
from ._debate import Debate
from ._fan_out_fan_in import FanOutFanIn
from ._ledger import ContextLedger
from ._orchestrator import OrchestratorWorkers
from ._pattern import Pattern
from ._pipeline import Pipeline
from ._reflection import Reflection
from ._supervisor import Supervisor
from ._values import Context, LLMCallable, Message, Result, Role
from ._voting import Voting

__all__ = [
    "Agent",
    "Context",
    "ContextLedger",
    "Debate",
    "FanOutFanIn",
    "LLMCallable",
    "Message",
    "MessageCompressor",
    "OrchestratorWorkers",
    "Pattern",
    "Pipeline",
    "Reflection",
    "Result",
    "Role",
    "Supervisor",
    "TraceEventBus",
    "Voting",
]
