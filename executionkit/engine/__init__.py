"""The call path that every pattern shares. Its message helpers are public."""

from .messages import assistant_message, system_message, tool_message, user_message

__all__ = ["assistant_message", "system_message", "tool_message", "user_message"]
