"""Fill a Pydantic model, and let the model repair its own mistake. Needs no key."""

from pydantic import BaseModel

from executionkit import MockProvider, structured_sync


class Invoice(BaseModel):
    lines: list[int]
    total: int


def adds_up(invoice: Invoice) -> str | None:
    if invoice.total != sum(invoice.lines):
        return "total must be the sum of lines."
    return None


# A scripted model whose first reply is wrong. Any provider can take its place.
model = MockProvider(
    ['Here it is: {"lines": [40, 15], "total": 45}', '{"lines": [40, 15], "total": 55}']
)

result = structured_sync(model, "Invoice: mooring 40, fuel 15.", Invoice, validator=adds_up)
print(repr(result.value))
print(f"Repairs: {result.metadata['repair_attempts']}. Usage: {result.cost}")
