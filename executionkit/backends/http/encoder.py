"""What the encoders of all HTTP APIs share."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._profile import ModelProfile
from ..._request import ModelRequest
from ...observability import logger
from ..reasoning import is_reasoning
from .adjustments import Adjustments
from .schemas import has_all_of


class Target(NamedTuple):
    """The model that a request is encoded for.

    Attributes:
        defaults: The provider's `extra_body` and `default_temperature`.
        adjustments: What its server has rejected before, or is known to reject.
    """

    model: str
    defaults: Mapping[str, Any]
    adjustments: Adjustments
    profile: ModelProfile

    def refused(self, request: ModelRequest) -> Sequence[str]:
        """What the profile says that the model refuses in this request."""
        always, at_times = self.profile.refuses or (), self.profile.refuses_when_reasoning
        if at_times and is_reasoning(request, self.defaults, self.profile):
            return (*always, *at_times)
        return always


class Encoded(NamedTuple):
    """A request's body, and its output schema if that may be left out after a rejection."""

    body: dict[str, Any]
    optional_schema: Mapping[str, Any] | None


def merge_fields(request: ModelRequest, target: Target, settings: Mapping[str, Any]) -> Encoded:
    """The provider's defaults, the translated `settings`, and then the call's own fields.

    An output schema is taken out of the body, for the encoder to fit to its API. One in which the
    caller set `strict` stays as it is, since the caller relies on it.
    """
    body = {**target.defaults, **settings}
    if request.settings and request.settings.stop == ():
        body.pop("stop", None)
    own = ("temperature", request.temperature), ("response_format", request.response_format)
    for name, value in (*own, *request.fields.items()):
        if value is not None:
            body[name] = value
    for name in target.refused(request):
        if name == "logprobs" and body.get(name):
            raise ValueError(_no_logprobs(target))
        if body.pop(name, None) is not None:
            _log_left_out(target.model, name)
    output = body.get("response_format")
    schema = output.get("json_schema") if output and isinstance(output, Mapping) else None
    if schema and isinstance(schema, Mapping) and "schema" in schema and "strict" not in schema:
        del body["response_format"]
        return Encoded(body, schema if target.adjustments.allows(schema) else None)
    return Encoded(body, None)


def without_repeated_schema(request: ModelRequest, target: Target, sent: object) -> ModelRequest:
    """Leave the schema out of the system message, if the vendor shows the model all of it.

    OpenAI and Anthropic do for their own models, which are those with a known cache, and they
    bill for it. A repair keeps the schema, in case a gateway has dropped `sent`.
    """
    text = request.shared and request.shared.schema
    is_first = request.first_turn and len(request.messages) == 2
    if not (text and sent and is_first and target.profile.min_cache_tokens):
        return request
    if not has_all_of(sent, request.response_format["json_schema"]["schema"]):
        return request
    system, user = request.messages
    system = {**system, "content": system["content"].removesuffix(text)}
    return request._replace(messages=[system, user])


def _no_logprobs(target: Target) -> str:
    if "logprobs" in (target.profile.refuses or ()):
        return f"{target.model} gives no log probabilities. Drop logprobs from settings."
    return (
        f"{target.model} gives no log probabilities while it reasons. Drop logprobs from settings, "
        'or set reasoning="none" if the model allows that.'
    )


@functools.lru_cache(256)
def _log_left_out(model: str, name: str) -> None:
    logger.info("%s refuses %s, so it is left out.", model, name)
