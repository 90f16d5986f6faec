"""What a server has rejected, so that the next request leaves it out or renames it.

`backends.rules` and `_OPTIONAL` list the changes. A vendor may also refuse its own reasoning once
the history before it has changed. That reasoning is then dropped, at the cost of one more call.
"""

import json
import re
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._attachments import as_list, is_attachment
from ..._util.frozen import plain
from ...errors import ContextLengthError, LLMError, RefusalError, ResendError
from ...observability import logger
from .. import rules
from .echo import THOUGHTS, Part, parts_in, seal_of
from .errors import ServerError

LIMIT_NAMES = ("max_tokens", "max_completion_tokens")
# Only these are ever dropped. Without any other field, the request would ask for something else.
_OPTIONAL = (
    "stream_options",
    "temperature",
    "top_p",
    "top_k",
    "frequency_penalty",
    "presence_penalty",
    "seed",
)
# A field may be rejected only beside one of these.
_MAY_CLASH = ("top_p", "thinking", "reasoning_effort", "reasoning")

_UNSUPPORTED = (
    r"unsupported|not support|n't support|unknown|unrecogni[sz]ed|unexpected|deprecated"
    r"|extra.(forbidden|inputs|fields)|not (permitted|allowed|available|accepted)|unavailable"
    r"|cannot both|no longer|only be set to|only (the default|1 is allowed)"
)
_SCHEMA = (
    r"schema|response.format|output_config|output.format|text\.format|grammar|json mode"
    r"|response mime"
)
_ONE_SCHEMA = (
    r"invalid (json )?schema|keyword|propert(y|ies)|\$ref|\$defs|recursi|too (complex|large|many)"
    r"|\.schema|grammar|features|pattern|(any|one|all)of|tool|function"
)
_NO_SYSTEM = (
    r"(system|developer).{0,40}(not (supported|enabled|allowed)|unsupported|must be at the begin)"
    r"|(not support|unsupported|invalid role|unexpected role).{0,40}system|roles must alternate"
    r"|only user and assistant roles"
)
_NO_FILES = r"image|vision|multi.?modal|\bfile\b|must be a string|after role .tool"
_ONE_FILE = (
    r"too (large|big|long|small|many)|exceed|(?<!in)format|\bsize|dimension"
    r"|invalid.(base64|image|file)|download|fetch|decod|corrupt"
)
FROM_TOOL = "From tool call "  # It opens the files that follow a round's results.
_UNBOUND = (
    r"bound to a different|invalid .?signature|encrypted.content|item with id.{0,100}not found"
)
_NO_REASONING = r"reasoning_content.{0,60}(passed back|missing)|missing.{0,30}reasoning_content"
_CACHE_MARKS = r"cache_control|prompt_cache_(options|breakpoint)"
_NO_CAUSE = r"request contains an invalid argument"  # All that Gemini says of a large schema.
_MAX_UNBOUND = 10_000


class Sent(NamedTuple):
    """A rejected request: its messages as they were given, its body, and its optional schema."""

    messages: Sequence[Mapping[str, Any]]
    body: Mapping[str, Any]
    schema: Mapping[str, Any] | None
    has_our_marks: bool

    @property
    def api(self) -> str:
        return "responses" if "max_output_tokens" in self.body else "messages"

    @property
    def turns(self) -> list[Mapping[str, Any]]:
        """The body's messages or items, and their tool calls."""
        turns = self.body.get("messages") or self.body.get("input") or ()
        turns = [each for each in turns if isinstance(each, Mapping)]
        return [part for each in turns for part in (each, *each.get("tool_calls", ()))]


class Adjustments:
    """It looks at the body that was sent, so that concurrent rejections all resend.

    Args:
        known: What the server is known to reject.
        may_switch: Whether a rejection may move calls to another API.

    Attributes:
        has_responses: Whether the server is known to have the Responses API.
    """

    has_responses = False

    def __init__(self, limit_names: Sequence[str], known: frozenset[str], may_switch: bool) -> None:
        self._limit_names, self.rejected, self._may_switch = limit_names, known, may_switch
        self._unbound: OrderedDict[int, None] = OrderedDict()
        self._clashes: frozenset[tuple[str, str]] = frozenset()
        self._bad_schemas: deque[str] = deque(maxlen=256)

    @property
    def limit_name(self) -> str:
        """What to call the output limit. It is always sent, even if every name was rejected."""
        first, last = self._limit_names[0], self._limit_names[-1]
        return last if first in self.rejected and last not in self.rejected else first

    def drop_rejected(self, body: dict[str, Any]) -> None:
        for name in self.rejected.intersection(_OPTIONAL):
            body.pop(name, None)
        for name, other in self._clashes:
            if other in body:
                body.pop(name, None)

    def allows(self, schema: Mapping[str, Any]) -> bool:
        if rules.SCHEMAS in self.rejected:
            return False
        return not self._bad_schemas or _fingerprint(schema) not in self._bad_schemas

    def echoed(self, message: Mapping[str, Any], api: str) -> Sequence[Part]:
        """The parts that `api` left on a message, unless it has since refused them."""
        parts = parts_in(message, api)
        return () if parts and self._unbound and seal_of(parts) in self._unbound else parts

    def resend_error(self, failure: ServerError, error: LLMError, sent: Sent) -> ResendError | None:
        """Ask for another attempt if the next request can do without what the server rejected."""
        is_final = error.partial or isinstance(error, ContextLengthError | RefusalError)
        if is_final or not (name := self._learn(failure, sent)):
            return None
        model = sent.body["model"]
        log = logger.warning if name == rules.TOOL_FILES else logger.info  # It changes answers.
        log("%s rejected %s, so requests are adjusted from now on.", model, name)
        return ResendError(str(error), status=error.status)

    def _learn(self, failure: ServerError, sent: Sent) -> str | None:
        """Name what will be different next time, or return `None` if nothing can be."""
        if failure.status not in (400, 404, 405, 422, 500, 501):
            return None
        if failure.says(_UNBOUND) and _has_thoughts(sent):
            return self._learn_unbound(sent)
        if rule := self._other_api(failure, sent) or _broken_rule(failure, sent):
            self.rejected |= {rule}
            return rule
        unwanted, schema = failure.says(_UNSUPPORTED), sent.schema
        # A fault in a schema may name one of its properties, such as "temperature".
        in_schema = failure.says(r"schema|properties|tools[.\[]\d")
        may_be_field = failure.status in (400, 422) and unwanted and not in_schema
        if may_be_field and (name := self._learn_field(failure, sent)):
            return name
        if schema is None or failure.status in (404, 405):
            return None
        may_be_schema = failure.says(f"{_SCHEMA}|{_NO_CAUSE}")
        if not may_be_schema or failure.says(r"schema for function|tools[.\[]\d"):
            return None
        if unwanted and not failure.says(_ONE_SCHEMA):
            self.rejected |= {rules.SCHEMAS}
        elif self.allows(schema):
            self._bad_schemas.append(_fingerprint(schema))
        return "the output schema"

    def _learn_unbound(self, sent: Sent) -> str:
        """Reasoning is tied to all that came before it, so none of this history's can be kept."""
        for message in sent.messages:
            if parts := parts_in(message, sent.api):
                self._unbound[seal_of(parts)] = None
        while len(self._unbound) > max(_MAX_UNBOUND, len(sent.messages)):
            self._unbound.popitem(last=False)
        return "reasoning from before its history changed"

    def _other_api(self, failure: ServerError, sent: Sent) -> str | None:
        if not self._may_switch:
            return None
        if sent.api == "responses":  # A gateway may lack it, and take the call on Chat Completions.
            is_missing = failure.status in (404, 405, 501) and not self.has_responses
            is_other = failure.says(r"\b(model|deployment|item|previous|file[_-]|vector)")
            return rules.RESPONSES_API if is_missing and not is_other else None
        if "messages" not in sent.body or rules.RESPONSES_API in self.rejected:
            return None
        if not failure.says(r"v1/responses|responses (api|endpoint)"):
            return None
        return rules.CHAT_TOOLS if "tools" in sent.body and failure.says("tool") else rules.CHAT_API

    def _learn_field(self, failure: ServerError, sent: Sent) -> str | None:
        def named(name: str) -> bool:
            return failure.says(rf"\b{re.escape(name)}\b")

        body = sent.body
        names = [name for name in (*LIMIT_NAMES, *_OPTIONAL) if name in body]
        if failure.param in names:
            names = [failure.param]
        elif isinstance(failure.param, str) and failure.param in body.keys() - {"messages"}:
            return None
        for name in filter(named, names):
            if name in LIMIT_NAMES:
                if failure.says(r"too (large|big|small)|unsupported.value|at most|must be"):
                    continue  # Its value is at fault, and would be under any name.
                self.rejected |= {name}
                return None if self.rejected.issuperset(self._limit_names) else name
            beside = [c for c in _MAY_CLASH if c != name and c in body and named(c)]
            if beside:
                self._clashes |= {(name, beside[0])}
            else:
                self.rejected |= {name}
            return name
        for name in filter(named, rules.ECHO_FIELDS):
            if any(name in part for part in sent.turns):
                self.rejected |= {name}
                return name
        return None


def _broken_rule(failure: ServerError, sent: Sent) -> str | None:
    """The rule that the error speaks of, if the request did break it."""
    turns, says = sent.turns, failure.says
    replies = [each for each in turns if each.get("role") == "assistant"]
    first_calls = [each["tool_calls"][0] for each in replies if each.get("tool_calls")]
    ids = [part["id"] for part in turns if "id" in part]
    if says(r"tool.call.id.{0,200}length of 9") and not all(map(is_short_id, ids)):
        return rules.LONG_IDS
    if says(_NO_SYSTEM) and any(each.get("role") in ("system", "developer") for each in turns):
        return rules.SYSTEM_ROLE
    if says(_NO_REASONING) and any("reasoning_content" not in each for each in replies):
        return rules.MISSING_REASONING
    is_signed = all("extra_content" in call for call in first_calls)
    if says(r"missing.{0,30}thought.signature") and not is_signed:
        return rules.MISSING_SIGNATURE
    if says(r"pattern|regex|grammar") and '"pattern": "' in json.dumps(sent.body.get("tools")):
        return rules.TOOL_PATTERNS
    if says(_CACHE_MARKS) and says(_UNSUPPORTED) and sent.has_our_marks:
        return rules.CACHE_MARKS
    if says(r"invalid content part type: file") and '"file_data": ' in json.dumps(turns):
        return rules.FILE_PARTS
    if says(_NO_FILES) and not says(_ONE_FILE) and _has_tool_files(sent):
        return rules.TOOL_FILES
    return None


def _has_thoughts(sent: Sent) -> bool:
    parts = (part for each in sent.turns for part in (each, *as_list(each.get("content"))))
    was_sent = any(isinstance(part, Mapping) and part.get("type") in THOUGHTS for part in parts)
    return was_sent and any(parts_in(message, sent.api) for message in sent.messages)


def _has_tool_files(sent: Sent) -> bool:
    """On Chat Completions, a message was added to the body for them."""
    results = (each.get("content") for each in sent.messages if each["role"] == "tool")
    has_files = any(is_attachment(part) for each in results for part in as_list(each))
    return has_files and FROM_TOOL in json.dumps(sent.body.get("messages"))


def is_short_id(call_id: str) -> bool:
    return len(call_id) == 9 and call_id.isascii() and call_id.isalnum()


def short_id(seed: str) -> str:
    """An id that every vendor takes. Mistral takes only nine letters or digits."""
    return _digest(seed)[:9]


def _fingerprint(schema: Mapping[str, Any]) -> str:
    return _digest(json.dumps(plain(schema), default=str))


def _digest(text: str) -> str:
    import hashlib

    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
