"""Find the complaint in each review, then sum them all up. Needs no key."""

from executionkit import MockProvider, map_reduce_sync

reviews = [
    "Lovely screen, but it is flat by lunchtime.",
    "It took three weeks to arrive.",
    "I have to charge it twice a day.",
]

# A scripted model. Any provider can take its place.
model = MockProvider(["Battery", "Delivery", "Battery", "Battery life (2), then delivery (1)."])

result = map_reduce_sync(
    model,
    reviews,
    map_prompt_template="Name this review's main complaint in one word:\n{item}",
    reduce_prompt_template="Rank these complaints, with counts:\n{mapped_outputs}",
)
print(f"Mapped: {result.metadata['mapped']}")
print(f"Reduced: {result.value}")
print(f"Usage: {result.cost}")
