"""A small sentence model on ONNX Runtime, which turns texts into vectors on this machine."""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

FOLDER_VARIABLE = "EXECUTIONKIT_SENTENCE_MODEL"

_NAME, _REVISION = "Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9"
_TOKENIZER = "tokenizer.json"
_MODELS = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
_MOST_TOKENS = 128
_MOST_CHARACTERS = 1500  # It spares the tokenizer the rest of a long text.
_TOKENS_AT_ONCE = 1024


class SentenceModel:
    """Making one may download 23 MB. Raises `ValueError` if the model cannot be had."""

    def __init__(self) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It reports its use by default.
        runtime, tokenizers = import_module("onnxruntime"), import_module("tokenizers")
        model, tokenizer = _find_files()
        options = runtime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = runtime.InferenceSession(model, options, ["CPUExecutionProvider"])
            self._tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer)).compile()
            self._cut = tokenizers.Truncation(max_length=_MOST_TOKENS)
            self._width = self._run([[0, 0]]).shape[1]
        except Exception as error:  # Each library has errors of its own, with no common base.
            raise ValueError(
                f"The sentence model {model} cannot be run ({error}). Delete it, or name another "
                f"folder in {FOLDER_VARIABLE}."
            ) from None

    def vectors(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """One for each text, of length 1."""
        cut = [each[:_MOST_CHARACTERS].encode(errors="replace").decode() for each in texts]
        encoded = self._tokenizer.encode_batch(cut, padding=None, truncation=self._cut)
        tokens = [each.ids for each in encoded]
        lengths = np.array([len(each) for each in tokens])
        vectors = np.empty((len(texts), self._width), np.float32)
        for length in np.unique(lengths):  # Texts of one length need no padding.
            rows = np.flatnonzero(lengths == length)
            for some in np.array_split(rows, 1 + (len(rows) - 1) * length // _TOKENS_AT_ONCE):
                vectors[some] = self._run([tokens[at] for at in some])
        return vectors

    def _run(self, tokens: list[list[int]]) -> NDArray[np.float32]:
        ids = np.array(tokens, np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
        inputs = {each.name: given[each.name] for each in self._session.get_inputs()}
        means = self._session.run(None, inputs)[0].mean(axis=1)
        return np.asarray(means / np.linalg.norm(means, axis=1, keepdims=True), np.float32)


def _find_files() -> tuple[Path, Path]:
    if not (given := os.environ.get(FOLDER_VARIABLE)):
        return _download(_MODELS[0]), _download(_TOKENIZER)
    folder = Path(given).expanduser()
    models = [folder / each for each in _MODELS if (folder / each).is_file()]
    if not (models and (folder / _TOKENIZER).is_file()):
        raise ValueError(
            f"{FOLDER_VARIABLE} names {folder}, which must have {_TOKENIZER}, and model.onnx or "
            f"{_MODELS[0]}. Copy those there, or unset it to use {_NAME}."
        )
    return models[0], folder / _TOKENIZER


def _download(file: str) -> Path:
    """A file that is in the cache needs no network, since the revision is fixed."""
    try:
        hub = import_module("huggingface_hub")
        return Path(hub.hf_hub_download(_NAME, file, revision=_REVISION))
    except Exception as error:
        raise ValueError(
            f"The sentence model {_NAME} could not be downloaded ({type(error).__name__}). Check "
            f"the connection, or put its {_MODELS[0]} and {_TOKENIZER} in a folder, and name that "
            f"in {FOLDER_VARIABLE}."
        ) from error
