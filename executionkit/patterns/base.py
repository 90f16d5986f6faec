"""The engine's calls, for people who write patterns."""

from ..engine.call import checked_complete
from ..engine.streaming import checked_stream

__all__ = ["checked_complete", "checked_stream"]
