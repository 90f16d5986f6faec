"""The gateway's own errors, in each vendor's form, with a status at which its clients stop."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import httpx2

from ..errors import BudgetExhaustedError, LedgerError, LLMError
from ..types import LLMResponse

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "billing_error",
}
# Each phrase that names something in Python, and what a user of the gateway can do.
_PHRASES = {
    r" Unconfirmed spend is a worst case\..*": "",
    r"its write_off\(\)": "`executionkit spend LEDGER --name NAME --write-off`",
    r", or tell the provider the most that this may add .*": ".",
    r"(Ask for the standard tier) .*": r"\1.",
}
_TOO_LOW, _NO_PRICE = r"Raise (usd in max_cost|max_cost|its \w+ limit)", r"Give the provider .*"
FOR_CAP = _PHRASES | {
    r"Raise its (day|month) limit": r"Raise --usd-per-\1",
    _TOO_LOW: "Raise --usd",
    _NO_PRICE: "Give cap --price IN,OUT, before the program's name.",
}
FOR_SERVE = _PHRASES | {
    _TOO_LOW: "Its owner can raise the cap, with `executionkit keys change`",
    _NO_PRICE: "Start the gateway with --price IN,OUT.",
}


class Refused(Exception):
    """A request that the gateway itself does not take."""

    def __init__(self, status: int, code: str, message: str) -> None:
        Exception.__init__(self, message)
        self.status, self.code = status, code


class Refusals:
    """Words the errors of one request.

    Attributes:
        given: The last one that it has worded.
    """

    given: Refused | None = None

    def __init__(self, path: str, phrases: Mapping[str, str]) -> None:
        self._phrases = phrases
        self._is_anthropic = path.startswith("/anthropic/")
        self._is_responses = path.rstrip("/").endswith("/responses")

    def response(self, error: Exception, mask: Callable[[str], str] = str) -> httpx2.Response:
        refused, body = self._word(error, mask)
        headers = {"content-type": "application/json"}
        if refused.code not in ("upstream_failed", "stopping"):
            headers["x-should-retry"] = "false"
        return httpx2.Response(refused.status, headers=headers, content=json.dumps(body))

    def event(self, error: Exception, mask: Callable[[str], str] = str) -> bytes:
        """What ends a stream that has begun."""
        _, body = self._word(error, mask)
        if self._is_responses:  # Its event has the fields at the top, and the SDKs look inside.
            body |= {**body["error"], "type": "error", "sequence_number": 0}
        name = "event: error\n" * (self._is_anthropic or self._is_responses)
        return f"{name}data: {json.dumps(body)}\n\n".encode()

    def _word(self, error: Exception, mask: Callable[[str], str]) -> tuple[Refused, dict[str, Any]]:
        self.given = refused = error if isinstance(error, Refused) else self._explain(error, mask)
        details: dict[str, Any] = {"code": refused.code, "message": f"executionkit: {refused}"}
        if isinstance(partial := getattr(error, "partial", None), LLMResponse):
            details["partial"] = mask(partial.content)
        usual = "api_error" if refused.status >= 500 else "invalid_request_error"
        if self._is_anthropic:
            kind = _ANTHROPIC_TYPES.get(refused.status, usual)
            return refused, {"type": "error", "error": {"type": kind, **details}}
        kind = "insufficient_quota" if refused.code == "budget_exhausted" else usual
        return refused, {"error": {"type": kind, "param": None, **details}}

    def _explain(self, error: Exception, mask: Callable[[str], str]) -> Refused:
        message = mask(str(error))
        for phrase, replacement in self._phrases.items():
            message = re.sub(phrase, replacement, message)
        if isinstance(error, BudgetExhaustedError):
            # Codex retries a 402, and hides the message of a 429. Anthropic's gateway sends 429.
            return Refused(429 if self._is_anthropic else 400, "budget_exhausted", message)
        if isinstance(error, LedgerError):
            return Refused(503, "ledger_failed", message)
        if isinstance(error, LLMError):
            return Refused(502, "upstream_failed", message)
        if isinstance(error, httpx2.TransportError):  # Its message may hold an address or a header.
            return Refused(502, "upstream_failed", f"The vendor failed ({type(error).__name__}).")
        return Refused(400, "refused", message)
