"""Scripted agents, and a pattern as a user would write one."""

from executionkit import MockProvider
from executionkit.agents import Agent, Message, Pattern, Result, TraceEventBus

ASK = [Message.user("q")]


def says(name, *script, description="", **options):
    return Agent(name, MockProvider(script or [name], **options), description=description)


def heard(agent, call=-1):
    """All the text that an agent's provider was sent in one call."""
    return "\n".join(message["content"] for message in agent.llm.calls[call].messages)


def listening():
    bus, events = TraceEventBus(), []
    bus.subscribe(events.append)
    return bus, events


def kinds(events):
    return [event.kind for event in events]


class Shout(Pattern):
    def __init__(self, agent):
        self.agent = agent

    @property
    def pattern_type(self):
        return "shout"

    async def _execute(self, ctx):
        reply = await self.agent.run([Message.user(ctx.task)])
        return Result(reply.content.upper())
