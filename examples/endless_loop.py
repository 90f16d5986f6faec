"""A program that calls a model for ever. Run it only under a cap, as docs/first-cap.md does.

    executionkit cap --usd 0.03 -- python examples/endless_loop.py

It uses OpenAI's SDK, and knows nothing of executionkit.
"""

import itertools
import os
import sys

import openai

if not os.environ.get("OPENAI_API_KEY", "").startswith("ek-"):  # `cap` gives it such a key.
    sys.exit("This loop never ends, and could spend real money. Run it under `executionkit cap`.")

client = openai.OpenAI()
try:
    for number in itertools.count(1):
        client.chat.completions.create(
            model="gpt-6-luna",
            messages=[{"role": "user", "content": "Write another draft."}],
            max_completion_tokens=1000,
        )
        print(f"Draft {number} is done.", flush=True)
except openai.APIError as error:
    sys.exit(f"Stopped: {error.code or error}")
