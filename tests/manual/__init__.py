"""What the stand-in model says to the manual's examples.

Each module is for one group of pages. Its `REPLIES` maps a piece of an example's code to the
replies for that example, in any form that `MockProvider` takes.
"""

import importlib

import executionkit

GROUPS = "start", "tables", "patterns", "budgets", "assistants", "reference"


def usual_reply(messages):
    known = {"positive": "positive", "[row]": '{"matches": [1]}'}
    return next((known[each] for each in known if each in str(messages)), "Billing")


def scripts():
    modules = (importlib.import_module(f"{__name__}.{group}") for group in GROUPS)
    return [pair for each in modules for pair in each.REPLIES.items()]


def stand_in_for(code):
    """Providers are made and priced for real, but nothing leaves the process."""
    found = [replies for piece, replies in scripts() if piece in code]
    assert len(found) < 2, "Several scripts match this example."
    mock = executionkit.MockProvider(found[0] if found else [usual_reply])
    for kind in executionkit.Provider, executionkit.AnthropicProvider:
        kind.complete, kind.stream = mock.complete, mock.stream
    executionkit.Provider._embed = mock._embed
