"""An SDK's request: as the engine bounds and journals it, and as it is sent on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import httpx2

from ..._attachments import as_list, is_attachment
from ..._request import ModelRequest
from ..._util.checks import check_int
from ...backends import rules
from ...backends.http.options import to_json
from ...backends.http.provider import HTTPProvider
from ...engine.provider_info import ProviderInfo
from ...pricing.unbounded import FETCHED_FILE, Unbounded
from ._apis import CHAT, EMBEDDINGS, MESSAGES, Api
from ._meter import Meter

# A journal finds a reply by the other fields, so changing this set changes the stored format.
_NOT_FIELDS = {
    *("model", "system", "instructions", "tools", "functions", "temperature", "stream"),
    *("metadata", "user", "safety_identifier"),  # They do not decide the reply, and often vary.
}


class SdkRequest:
    """Making one fails for a body that no vendor would take.

    Attributes:
        own_limit: The output limit that the app set, if it set one.
        wait_seconds: How long the app lets it wait to be sent.
        as_ours: It in OpenAI's form, near enough to bound its tokens and tell it from others.
    """

    def __init__(
        self, original: httpx2.Request, api: Api, body: dict[str, Any], meter: Meter
    ) -> None:
        self.original, self.api, self.body = original, api, body
        self.wait_seconds: float | None = original.extensions.get("timeout", {}).get("pool")
        url = original.url
        root = url.raw_path.partition(b"?")[0].decode().rstrip("/").removesuffix(api.path)
        base_url = f"{url.scheme}://{url.netloc.decode()}{root}"
        self.provider: HTTPProvider = meter.provider_for(base_url, body["model"], api is MESSAGES)
        self.is_streamed, self.n = bool(body.get("stream")), body.get("n") or 1
        check_int("n", self.n)
        # On some servers, -1 means no limit.
        self._limits = {name: body[name] for name in api.limits if body.get(name) not in (None, -1)}
        for name, limit in self._limits.items():
            check_int(name, limit, 0)
        self.own_limit: int | None = max(self._limits.values(), default=None)
        self._stream_options = body.get("stream_options") or {}
        self.adds_usage = api is CHAT and self.is_streamed
        self.adds_usage &= not self._stream_options.get("include_usage")
        self.as_ours = self._to_request()

    def _to_request(self) -> ModelRequest:
        api, body = self.api, self.body
        said = body.get(api.prompt) or ""
        if api is EMBEDDINGS:  # A text may come as a list of token numbers.
            said = [str(said)] if isinstance(as_list(said)[0], int) else [*map(str, as_list(said))]
        system = body.get("system") or body.get("instructions")
        items = [{"role": "system", "content": system}] if system else []
        messages = [_as_message(each) for each in (*items, *as_list(said))]
        tools = [*(body.get("tools") or ()), *(body.get("functions") or ())]
        tools += [tool for each in messages for tool in each.get("tools") or ()]
        if not all(isinstance(each, dict) for each in tools):
            raise TypeError("each tool must be an object")
        left_out = {*_NOT_FIELDS, api.prompt, *api.limits}
        fields = {k: v for k, v in body.items() if k not in left_out and v is not None}
        fields |= {"api": api.path, "stream": self.is_streamed}  # A reply replays in its own form.
        output = (body.get("text") or body.get("output_config") or {}).get("format") or {}
        schema = fields.pop("response_format", None) or output.get("type")
        limit = 1 if api is EMBEDDINGS or self.own_limit == 0 else self.own_limit
        request = ModelRequest(
            messages, limit, body.get("temperature"), tools, schema, None, fields
        )
        if limit is None:
            limit = ProviderInfo(self.provider).output_limits(request).default
        return request._replace(max_tokens=limit)

    def stored_input(self) -> Iterator[Unbounded]:
        """Input that the request names, and the vendor holds."""

        def held(what: str) -> Unbounded:
            said = f"With {what}, the vendor adds input of its own. Send that input itself"
            return Unbounded(said, FETCHED_FILE.needs)

        for each in self.as_ours.messages:
            is_named = "id" in each and each.get("type") in (None, "item_reference", "reasoning")
            if is_named and not (each.get("content") or each.get("encrypted_content")):
                yield held("an item that is given only by its id")
            if each.get("audio"):
                yield held("audio that is given by its id")

    def additions(self, max_tokens: int) -> dict[str, Any]:
        """The fields that the ceiling needs, and that the app did not send."""
        added: dict[str, Any] = {}
        if self.own_limit is None and self.api.limits:
            added[self._limit_name()] = max_tokens
        is_ignored = rules.NEWER_LIMIT_NAME in self.provider.profile._rules
        if is_ignored and self._limits.keys() == {"max_completion_tokens"}:
            added["max_tokens"] = max_tokens
        if self.adds_usage and "stream_options" not in self.provider._adjustments.rejected:
            added["stream_options"] = {**self._stream_options, "include_usage": True}
        return added

    def to_send(
        self, max_tokens: int, added: Mapping[str, Any], fields: Mapping[str, Any]
    ) -> httpx2.Request:
        """The SDK's own bytes, unless the ceiling needs a change."""
        changes = {name: max_tokens for name, own in self._limits.items() if own > max_tokens}
        changes |= added
        if fields is not self.as_ours.fields:
            changes["provider"] = fields["provider"]  # OpenRouter's limit on the price.
        if not changes:
            return self.original
        # A server that reads `"max_tokens": null` first might never look at the limit beside it.
        unset = set(self.api.limits) - self._limits.keys()
        body = {name: each for name, each in self.body.items() if name not in unset}
        old, content = self.original, to_json(body | changes, "The request")
        stream = httpx2.ByteStream(content)  # As `content`, it would take four times as long.
        new = httpx2.Request(
            old.method, old.url, headers=old.headers, stream=stream, extensions=old.extensions
        )
        new.headers["content-length"] = str(len(new.read()))
        return new

    def _limit_name(self) -> str:
        if self.api is not CHAT or self.provider.profile._vendor == "azure":
            return self.api.limits[0]  # A deployment's name does not say what model it is.
        return self.provider._adjustments.limit_name


def _as_message(item: Any) -> dict[str, Any]:
    """A message or an input item, with a role, and with every file as a part of its content."""
    if isinstance(item, str):
        return {"role": "user", "content": item}
    is_result = "output" in item
    message = {"role": "tool" if is_result else "assistant", **item}
    content = message.pop("output" if is_result else "content", None)
    if content is not None:
        message["content"] = content if isinstance(content, str) else [*_flat(as_list(content))]
    return message


def _flat(parts: Sequence[Any]) -> Iterator[Mapping[str, Any]]:
    for part in parts:
        if isinstance(part, str):
            yield {"type": "text", "text": part}
        elif part.get("type") == "computer_screenshot":
            yield {**part, "type": "input_image"}
        elif isinstance(source := part.get("source"), dict) and source.get("type") == "content":
            yield {**part, "type": "text", "source": None}  # A document made of parts.
            yield from _flat(as_list(source["content"]))
        elif isinstance(part.get("content"), list | dict) and not is_attachment(part):
            yield {**part, "content": None}
            yield from _flat(as_list(part["content"]))
        else:
            yield part
