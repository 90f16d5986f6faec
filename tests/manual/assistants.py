from executionkit import ToolCall

REFUND = ToolCall("1", "refund", {"dollars": 900})

REPLIES = {
    "When is high tide at Oban?": [ToolCall("1", "high_tide", {"port": "Oban"}), "At 09:10."],
    '"And order 8?"': [ToolCall("1", "order_status", {"number": 7}), "It has shipped."],
    "ApprovalGate(is_small)": [REFUND, "I cannot refund that much."],
    "Please refund my $900.": [REFUND, "Your refund is on its way."],
    "handoffs=[billing]": [ToolCall("1", "transfer_to_billing", {}), "I have refunded it."],
    '"It happened again."': ['{"route": "technical"}', "Restart it."],
}
