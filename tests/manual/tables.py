def arithmetic(messages):
    return "391" if "17 times 23" in str(messages) else "144"


REPLIES = {
    "What is ordered? {body}": ['{"item": "lamp", "count": 2}'],
    '"What is 12 squared?"': [arithmetic],
}
