"""A model on this machine, run by mistralrs in a child process."""

import asyncio
import json
import os
import re
import threading
from collections.abc import Mapping
from typing import Any, cast

from ..._request import ModelRequest, openai_fields
from ..._util.data import without_surrogates
from ..._util.frozen import plain
from ..._util.process import require_extra
from ...errors import ContextLengthError, PermanentError, ProviderError
from ...provider import DefaultLimit
from ...types import LLMResponse, Price
from ..base import Backend, Pieces, SendObserver, warn_unsupported
from ..turns import merge_user_turns
from . import worker
from .process import LocalCall, ModelProcess

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_ERRORS = {"context": ContextLengthError, "permanent": PermanentError, "transient": ProviderError}


class LocalProvider(Backend):
    """Runs a chat model on this machine, with no key and no server. Needs the `local` extra.

    The first call downloads and loads the model, in a child process so that the event loop stays
    free. Calls then take turns, from any loop or thread, and cancelling one stops its generation.
    It takes text only, and no tools. Of other fields it takes `response_format`, `stop`, `top_p`,
    `top_k`, `min_p`, `frequency_penalty` and `presence_penalty`, and raises `TypeError` for the
    rest.

    The download goes to the Hub's cache, which `HF_HOME` moves. A cached model is not checked for
    updates, and a gated model needs `HF_TOKEN`. Each process starts from the same seed, so a
    program tends to repeat its answers. `RUST_LOG=info` shows the log of mistral.rs.

    Args:
        model: A name on the Hugging Face Hub, or a folder that holds `config.json`,
            `tokenizer.json` and safetensors weights.

    Attributes:
        price: Zero, so that dollar budgets apply. Set another to rehearse one.
        default_max_tokens: 512, the output limit of a call that gives none.

    Raises:
        ImportError: The `local` extra is not installed.
        ValueError: `model` is neither a Hub name nor a folder with those files.
    """

    price = Price(0, 0)
    default_max_tokens: int = DefaultLimit(512)
    supports_schema = True

    def __init__(
        self, model: str | os.PathLike[str] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ) -> None:
        self._source = _locate(model)
        require_extra("mistralrs", "local")
        if not os.path.isabs(self._source):
            require_extra("huggingface_hub", "local")
        self.model = os.fspath(model)
        self._child: ModelProcess | None = None
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"LocalProvider({self.model!r})"

    async def _complete(self, request: ModelRequest, observer: SendObserver) -> LLMResponse:
        pieces = [piece async for piece in self._stream(request, observer)]
        return cast(LLMResponse, pieces[-1])

    async def _stream(self, request: ModelRequest, observer: SendObserver) -> Pieces:
        call = LocalCall(encode(request, self.model, self.default_max_tokens), observer.on_send)
        child = self._submit(call)
        text, reasoning = [], []
        try:
            while "text" in (message := await call.replies.get()):
                reasoning.append(message["reasoning"])
                if message["text"]:
                    text.append(message["text"])
                    yield message["text"]
        finally:
            child.withdraw(call)
        if "error" in message:
            raise _ERRORS[message["error"]](message["message"])
        yield LLMResponse("".join(text), reasoning="".join(reasoning), **message)

    async def aclose(self) -> None:
        """Free the model: now, or once the calls under way have ended. A later call reloads it."""
        child = self._child
        if child and child.close():
            await asyncio.to_thread(child.thread.join)

    def _submit(self, call: LocalCall) -> ModelProcess:
        with self._lock:
            if not (self._child and self._child.submit(call)):
                self._child = ModelProcess(self._source, call, owner=self)
            return self._child


def _locate(model: object) -> str:
    """A folder as an absolute path, or else a Hub name."""
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a Hub name or a folder, not {type(model).__name__}.")
    folder = os.path.expanduser(model)
    if os.path.isdir(folder):
        if missing := worker.missing_files(folder):
            raise ValueError(
                f'The folder "{model}" has no {" and no ".join(missing)}. '
                "Give the folder of a chat model with safetensors weights."
            )
        return os.path.abspath(folder)
    if isinstance(model, str) and _HUB_NAME.fullmatch(model) and not os.path.isfile(model):
        return model
    raise ValueError(
        f'"{model}" is neither a folder nor a Hub name such as "owner/name". '
        "For a GGUF file, serve it with llama.cpp and use Provider."
    )


_SAMPLING = ("frequency_penalty", "min_p", "presence_penalty", "top_k", "top_p")
# Free whitespace lets a small model fill max_tokens with it. Without `lenient`, one keyword that
# the grammar cannot express, such as uniqueItems, has the whole schema refused.
_GRAMMAR = {
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
    "whitespace_flexible": False,
}


def encode(call: ModelRequest, model: str, default_max_tokens: int) -> bytes:
    if call.tools:
        raise TypeError("LocalProvider cannot call tools. Use Provider with a model server.")
    request = {
        name: plain(value) for name, value in call.to_keywords().items() if value is not None
    }
    temperature, max_tokens = request.pop("temperature", None), request.pop("max_tokens", None)
    for hint in openai_fields(call.settings).keys() & {"seed", "reasoning_effort"}:
        warn_unsupported(model, hint)
        request.pop(hint, None)
    if unknown := sorted(request.keys() - {*_SAMPLING, "response_format", "stop"}):
        raise TypeError(
            f"LocalProvider does not take {', '.join(unknown)}. "
            f"It takes response_format, stop, {', '.join(_SAMPLING)}."
        )
    if stop := request.pop("stop", None):
        request["stop_seqs"] = [stop] if isinstance(stop, str) else stop
    request |= _grammar(request.pop("response_format", {"type": "text"}))
    request |= {"temperature": temperature, "max_tokens": max_tokens or default_max_tokens}
    request["messages"] = [_as_text(message) for message in merge_user_turns(call.messages)]
    return json.dumps(without_surrogates(request), ensure_ascii=False).encode()


def _as_text(message: Mapping[str, Any]) -> dict[str, str]:
    role, content = message["role"], message.get("content") or ""
    if role == "tool" or message.get("tool_calls"):
        raise TypeError("LocalProvider cannot read tool calls. Use Provider with a model server.")
    if not isinstance(content, str):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise TypeError(
                "LocalProvider reads only text. For images or files, use Provider with a model "
                "that reads them."
            )
        content = "\n".join(part["text"] for part in content)
    return {"role": "system" if role == "developer" else role, "content": content}


def _grammar(response_format: object) -> dict[str, str]:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            schema = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            pass
        case _:
            raise ValueError(
                'response_format must be {"type": "json_object"} or '
                '{"type": "json_schema", "json_schema": {"schema": {...}}}.'
            )
    grammar = json.dumps({**schema, "x-guidance": _GRAMMAR}, ensure_ascii=False)
    return {"grammar_type": "json_schema", "grammar": grammar}
