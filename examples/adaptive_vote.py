"""Vote on the final number, and stop sampling once the winner is clear. Needs no key."""

from executionkit import MockProvider, consensus_sync
from executionkit.answers import final_number

# Scripted models: one is sure of its answer, and one wavers. Any provider can take their place.
models = {
    "sure": MockProvider(["3 x 400 = 1200 pens.", "That makes 1,200.", "Answer: 1200"]),
    "unsure": MockProvider(["3 x 400 = 1200 pens.", "403 pens.", "That makes 1,200.", "1200"]),
}

for name, model in models.items():
    result = consensus_sync(
        model,
        "A box holds 400 pens. How many are in three boxes?",
        key=final_number,
        num_samples=40,
        confidence=0.95,
    )
    votes = {str(answer): count for answer, count in result.metadata["votes"].items()}
    print(f"{name}: {result.metadata['answer']} after {result.cost.llm_calls} calls, votes {votes}")
