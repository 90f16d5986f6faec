"""Sample until one answer passes every check. Needs no key."""

from executionkit import LLMProvider, MockProvider, best_of_sync


async def score_subject(text: str, provider: LLMProvider) -> float:
    checks = [len(text) <= 50, text[0].isupper(), not text.endswith("."), "timeout" in text]
    return sum(checks) / len(checks)


# A scripted model. Any provider can take its place.
model = MockProvider(["fixed stuff.", "Fix the timeout.", "Raise the upload timeout to 60 s"])

result = best_of_sync(
    model,
    "Write a commit subject for raising the upload timeout to 60 seconds.",
    evaluator=score_subject,
    num_samples=10,
    target_score=1.0,
)
print(result.value)
print(f"Scores: {result.metadata['scores']}. Usage: {result.cost}")
