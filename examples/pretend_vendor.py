"""A pretend vendor with OpenAI's Chat Completions API, for trying a cap with no key.

    python examples/pretend_vendor.py [PORT]

It listens on this machine only. Like a real vendor, it obeys the output limit, reports its usage
and keeps a bill. It charges $2 for a million tokens in, and $10 for a million out.
"""

import contextlib
import json
import sys
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer

INPUT_PRICE, OUTPUT_PRICE = Decimal(2), Decimal(10)
REPLY_TOKENS = 800


class Vendor(BaseHTTPRequestHandler):
    bill = Decimal(0)

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        limit = request.get("max_completion_tokens") or request.get("max_tokens") or REPLY_TOKENS
        tokens_in = sum(len(str(each["content"]).split()) for each in request["messages"])
        tokens_out = min(limit, REPLY_TOKENS)
        Vendor.bill += (tokens_in * INPUT_PRICE + tokens_out * OUTPUT_PRICE) / 1_000_000
        print(f"The bill is ${Vendor.bill:.6f}.", flush=True)

        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": "word " * tokens_out},
            "finish_reason": "stop" if tokens_out == REPLY_TOKENS else "length",
        }
        usage = {"prompt_tokens": tokens_in, "completion_tokens": tokens_out}
        body = json.dumps({"model": request["model"], "choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Print only the bill, and no line for each request."""


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8900
    with HTTPServer(("127.0.0.1", port), Vendor) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"Listening at http://127.0.0.1:{server.server_port}/v1", flush=True)
        server.serve_forever()
