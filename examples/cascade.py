"""Pay for the strong model only where the cheap one disagrees with itself. Needs no key."""

from executionkit import MockProvider, Price, cascade_sync
from executionkit.answers import final_number

# Scripted models: the cheap one is steady on the first question, and not on the second.
cheap = MockProvider(["42", "It is 42.", "42", "7006652", "7006552", "7016652"], price=Price(1, 4))
strong = MockProvider("7,006,652", price=Price(15, 60))

for question in ("What is 6 x 7?", "What is 1234 x 5678?"):
    result = cascade_sync([cheap, strong], question, key=final_number)
    print(f"{question} {result.value}, from tier {result.metadata['tier']}")
    for tier, cost in enumerate(result.metadata["tier_costs"]):
        print(f"  tier {tier}: {cost}")
