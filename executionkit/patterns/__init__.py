"""The patterns: one algorithm a module, with no retry or accounting code."""

from .complete import complete
from .consensus import consensus
from .react_loop import react_loop
from .refine_loop import refine_loop
from .structured import structured

__all__ = ["complete", "consensus", "react_loop", "refine_loop", "structured"]
