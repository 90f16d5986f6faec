"""Every pattern keeps the contract, and the contract catches a pattern that does not."""

import asyncio
import itertools
from functools import partial

import pytest

import executionkit as ek
from executionkit import agents, patterns
from executionkit.testing import CHECKS, Contract
from tests.support import asks


def with_prompt(pattern, **defaults):
    return lambda provider, **options: pattern(provider, "q", **{**defaults, **options})


def judged(messages):
    return "Feedback: shorter\nScore: 5" if messages[0]["role"] == "system" else "a draft"


def uses_tool(messages):
    return asks(("ping", {}), output_tokens=1) if len(messages) < 4 else "an answer"


def repaired(messages):
    return '{"a": 1}' if any(each["role"] == "assistant" for each in messages) else "no JSON here"


async def ping():
    return "pong"


def pings_and_repairs(messages):
    if messages[-1]["role"] == "tool":
        return "no JSON here"
    return '{"a": 1}' if len(messages) > 2 else asks(("ping", {}), output_tokens=1)


DIAMOND = {
    "top": ek.Node(ek.complete),
    "left": ek.Node(ek.complete, after="top"),
    "right": ek.Node(ek.complete, after="top"),
    "never": ek.Node(ek.complete, after="top", when=lambda values: False),
    "end": ek.Node(ek.complete, after=["left", "right", "never"]),
}

CONTRACTS = {
    "batch": Contract(
        lambda provider, **options: ek.batch(
            provider, list("abcab"), **{"max_concurrency": 2, **options}
        ),
        calls=5,
        max_concurrency=2,
        metadata=["succeeded", "failed"],
        bad_arguments=[{"max_concurrency": 0}, {"on_error": "skip"}],
    ),
    "best_of": Contract(
        with_prompt(ek.best_of, num_samples=3),
        calls=6,
        reply=judged,
        max_concurrency=3,
        bad_arguments=[{"num_samples": 0}, {"target_score": 2}, {"evaluator": 1}],
    ),
    "cascade": Contract(
        lambda provider, **options: ek.cascade(
            [provider] * 2, "q", **{"accept": lambda value: False, **options}
        ),
        calls=4,
        max_concurrency=3,
        metadata=["tier", "tier_costs"],
        bad_arguments=[{"num_samples": 0}, {"samplers": []}],
    ),
    "embed": Contract(
        # Each text is over half of what one request may hold.
        lambda provider, **options: ek.embed(
            provider, [each * 160_000 for each in "abc"], **{"max_concurrency": 2, **options}
        ),
        calls=3,
        max_concurrency=2,
        bad_arguments=[{"max_concurrency": 0}, {"dimensions": 0}],
    ),
    "complete": Contract(with_prompt(ek.complete), calls=1, bad_arguments=[{"temperature": -1}]),
    "consensus": Contract(
        with_prompt(ek.consensus, max_concurrency=2),
        calls=5,
        max_concurrency=2,
        metadata=[
            "answer",
            "votes",
            "samples",
            "agreement_ratio",
            "unique_responses",
            "tie_count",
            "failed_samples",
        ],
        bad_arguments=[{"num_samples": 0}, {"strategy": "most"}, {"confidence": 2}],
    ),
    "evaluate": Contract(
        lambda provider, **options: ek.evaluate(
            {
                "one": (provider, ek.complete),
                "two": (provider, partial(ek.consensus, num_samples=2)),
            },
            list("aba"),
            ["an answer", "another", "An answer."],
            **options,
        ),
        calls=9,
        max_concurrency=9,
        bad_arguments=[{"key": 1}, {"scorer": "exact"}],
    ),
    "map_reduce": Contract(
        lambda provider, **options: ek.map_reduce(
            provider,
            list("abc"),
            **{
                "map_prompt_template": "{item}",
                "reduce_prompt_template": "{mapped_outputs}",
                "max_concurrency": 2,
                **options,
            },
        ),
        calls=4,
        max_concurrency=2,
        metadata=["map_count", "reduce_calls", "total_calls", "mapped"],
        bad_arguments=[{"map_prompt_template": "no field"}],
    ),
    "map_rows": Contract(
        lambda provider, **options: ek.map_rows(
            provider,
            [{"text": each} for each in "abcde"],
            **{"template": "{text}", "labels": ["yes", "no"], "max_concurrency": 2, **options},
        ),
        calls=5,
        reply="Yes.",
        max_concurrency=2,
        metadata=["columns", "asked", "shares", "succeeded", "failed", "skipped"],
        bad_arguments=[{"template": "{txet}"}, {"votes": 0}, {"on_error": "skip"}],
    ),
    "match_rows": Contract(
        lambda provider, **options: ek.match_rows(
            provider,
            [{"name": each} for each in "abcde"],
            [{"name": each} for each in "xyz"],
            **{"on": "name", "max_concurrency": 2, **options},
        ),
        calls=5,
        reply='{"matches": [1]}',
        max_concurrency=2,
        metadata=["columns", "missed", "matched", "unmatched", "failed", "skipped", "summary"],
        bad_arguments=[{"on": "nmae"}, {"candidates": 0}, {"on_error": "skip"}, {"question": ""}],
    ),
    "pipe": Contract(
        lambda provider, **options: ek.pipe(
            provider, "q", ek.complete, partial(ek.consensus, num_samples=2), **options
        ),
        calls=3,
        max_concurrency=2,
        metadata=["step_count", "step_metadata", "step_costs"],
        bad_arguments=[{"nobody_takes_this": 1}],
    ),
    "quote": Contract(
        lambda provider, **options: ek.quote(
            provider, list("abcabcabc"), **{"pilot": 4, **options}
        ),
        calls=4,
        max_concurrency=4,
        metadata=["outcomes"],
        bad_arguments=[{"pilot": -1}, {"seed": None}, {"item_id": "id"}],
    ),
    "react_loop": Contract(
        with_prompt(ek.react_loop, tools=[ping], max_rounds=3),
        calls=3,
        reply=uses_tool,
        metadata=[
            "rounds",
            "tool_calls_made",
            "rejected_tool_calls",
            "truncated_responses",
            "truncated_observations",
            "messages_trimmed",
            "summarized",
            "messages",
        ],
        bad_arguments=[{"max_rounds": 0}, {"tool_timeout": 0}],
    ),
    "refine_loop": Contract(
        with_prompt(ek.refine_loop, max_iterations=1),
        calls=4,
        reply=judged,
        metadata=["iterations", "converged", "score_history"],
        bad_arguments=[{"target_score": 9}, {"patience": 0}],
    ),
    "structured": Contract(
        with_prompt(ek.structured, schema=dict[str, int]),
        calls=2,
        reply=repaired,
        metadata=["parse_attempts", "repair_attempts", "validated"],
        bad_arguments=[{"max_retries": -1}, {"schema": {"type": "thing"}}],
    ),
    "guarded": Contract(
        with_prompt(ek.guarded(ek.consensus, before=str.isalpha, after=bool), num_samples=2),
        calls=2,
        max_concurrency=2,
        metadata=["votes"],
        bad_arguments=[{"nobody_takes_this": 1}],
    ),
    "react_loop with a schema": Contract(
        with_prompt(ek.react_loop, tools=[ping], schema=dict[str, int]),
        calls=3,
        reply=pings_and_repairs,
        metadata=["rounds", "messages"],
        bad_arguments=[{"schema": {"type": "thing"}}, {"decisions": {}}, {"resume": "{}"}],
    ),
    "workflow": Contract(
        with_prompt(ek.workflow, nodes=DIAMOND),
        calls=4,
        max_concurrency=2,
        metadata=["results", "skipped"],
        bad_arguments=[{"nodes": {}}, {"nodes": {"a": ek.Node(ek.complete, after="a")}}],
    ),
    "tune_cascade": Contract(
        lambda provider, **options: ek.tune_cascade(
            [provider] * 2, list("abcab"), **{"pilot": 2, "agreement": 0.2, **options}
        ),
        calls=8,
        max_concurrency=8,
        metadata=["outcomes", "failed", "unread"],
        bad_arguments=[{"agreement": 0.95}, {"agreement": 1}, {"confidence": 0}, {"key": 1}],
    ),
}


def test_every_pattern_has_a_contract():
    others = {"pipe", "evaluate", "quote", "tune_cascade", "react_loop with a schema"}
    others |= {"map_rows", "match_rows"}
    assert set(CONTRACTS) == {*patterns.__all__, *others} - {"iter_batch"}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("pattern", CONTRACTS)
async def test_pattern_keeps_the_contract(pattern, check):
    await CONTRACTS[pattern].check(check)


def team_reply(messages):
    """One decision that suits a supervisor, a critic and an orchestrator alike."""
    asked = messages[-1]["content"]
    if '"subtasks"' in asked:
        return '{"subtasks": [{"worker": "a", "task": "x"}, {"worker": "b", "task": "y"}]}'
    if '"route"' in asked:
        return '{"route": "a"}'
    return '{"approved": false, "feedback": "more"}' if '"approved"' in asked else "an answer"


# How to make each from three agents, its calls, and the most at once.
TEAMS = {
    "Pipeline": (lambda a, b, c: agents.Pipeline([a, b, c]), 3, 1),
    "Supervisor": (lambda a, b, c: agents.Supervisor(c, {"a": a, "b": b}), 2, 1),
    "FanOutFanIn": (lambda a, b, c: agents.FanOutFanIn([a, b], c), 3, 2),
    "Debate": (lambda a, b, c: agents.Debate([a, b], c, rounds=2), 5, 2),
    "Voting": (lambda a, b, c: agents.Voting([a, b, c]), 3, 3),
    "Reflection": (lambda a, b, c: agents.Reflection(a, b, max_rounds=1), 3, 1),
    "OrchestratorWorkers": (lambda a, b, c: agents.OrchestratorWorkers(c, [a, b]), 4, 2),
}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("team", TEAMS)
async def test_team_of_agents_keeps_the_contract(team, check):
    make, calls, at_once = TEAMS[team]

    def run(provider, **options):
        step = make(*(agents.Agent(name, provider) for name in "abc")).as_step()
        return ek.pipe(provider, "q", step, **options)

    await Contract(run, calls=calls, reply=team_reply, max_concurrency=at_once).check(check)


@pytest.mark.parametrize("check", CHECKS)
async def test_a_handoff_keeps_the_contract(check):
    def answer(messages):
        if messages[0]["content"].startswith("desk"):
            return asks(("transfer_to_billing", {}), output_tokens=1)
        return '{"a": 1}' if messages[-1]["role"] == "tool" else asks(("ping", {}), output_tokens=1)

    def run(provider, **options):
        billing = agents.Agent("billing", provider, "billing", tools=[ping])
        desk = agents.Agent("desk", provider, "desk", handoffs=[billing], schema=dict[str, int])
        return ek.pipe(provider, "q", agents.Pipeline([desk]).as_step(), **options)

    await Contract(run, calls=3, reply=answer).check(check)


def users_pattern(fault=None):
    """Three samples on public names alone, with one thing done wrong."""
    runs = itertools.count()

    async def pattern(provider, *, max_tokens=None, max_cost=None, retry=None, trace=None):
        tracker = ek.CostTracker()
        messages = [ek.user_message(f"run {next(runs)}" if fault == "resume" else "q")]
        if fault == "bad_arguments":
            await ek.complete(provider, "too soon")
        if fault == "retry":
            retry = ek.RetryConfig(max_retries=0)
        if fault in ("call_budget", "token_budget"):
            max_cost = None

        async def sample():
            try:
                reply = await ek.checked_complete(
                    provider, messages, tracker, max_cost, retry, trace, max_tokens=max_tokens
                )
            except asyncio.CancelledError:
                if fault != "cancellation":
                    raise
                return "swallowed"
            if reply.was_truncated and fault != "truncation":
                raise ek.PatternError("Cut.")
            return reply.content

        try:
            bound = 3 if fault == "concurrency" else 2
            texts = [await sample()] + await ek.fan_out([sample] * 3, max_concurrency=bound)
        except ek.PatternError as error:
            error.cost = tracker.to_usage()
            raise
        except ek.LLMError as error:
            if fault == "partial_cost":
                raise ek.PatternError("It failed.") from error
            raise
        cost = ek.TokenUsage(llm_calls=4) if fault == "usage" else tracker.to_usage()
        metadata = {} if fault == "metadata" else {"termination_reason": "natural"}
        return ek.PatternResult(texts[0], cost=cost, metadata=metadata)

    return Contract(pattern, calls=4, max_concurrency=2)


async def test_a_pattern_on_public_names_keeps_the_contract():
    await users_pattern().check()
    with pytest.raises(ValueError, match="no check named"):
        await users_pattern().check("speed")


@pytest.mark.parametrize("check", CHECKS)
async def test_each_check_catches_its_fault(check):
    with pytest.raises(AssertionError):
        await users_pattern(fault=check).check(check)
