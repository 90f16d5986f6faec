# /// script
# requires-python = ">=3.11"
# dependencies = ["gguf>=0.17", "huggingface-hub>=1.0", "numpy>=2"]
# ///
"""Write the test model as an f16 GGUF file, for llama.cpp: `uv run scripts/to_gguf.py OUT`.

conda-forge's llama.cpp ships no converter, and the usual one needs torch. This one knows only
SmolLM2: the Llama architecture, with bf16 weights in one file.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)


def read_weights(path: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Read a safetensors file by hand, since numpy has no bf16."""
    raw = np.memmap(path, mode="r")
    data = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    header = json.loads(raw[8:data].tobytes())
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise SystemExit(f"{name} is {entry['dtype']}, and only BF16 can be converted.")
        start, end = (data + offset for offset in entry["data_offsets"])
        bits = raw[start:end].view("<u2").astype(np.uint32) << 16  # bf16 is the top half of f32.
        yield name, bits.view(np.float32).reshape(entry["shape"])


def add_weights(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weights in read_weights(folder / "model.safetensors"):
        if heads := rotated.get(name.split(".")[-2]):
            # llama.cpp's RoPE pairs neighbouring rows, where these weights pair a head's halves.
            halves = weights.reshape(heads, 2, -1, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        gguf_name = names.get_name(name, try_suffixes=(".weight",))
        if gguf_name is None:
            raise SystemExit(f"{name} is not part of the Llama architecture.")
        writer.add_tensor(gguf_name, weights.astype(np.float16) if weights.ndim == 2 else weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Write {MODEL} as an f16 GGUF file.")
    parser.add_argument("out", type=Path, help="the file to write")
    out = parser.parse_args().out
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    folder = Path(snapshot_download(MODEL, allow_patterns=files))
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(out, "llama")
    add_shape(writer, config)
    add_tokenizer(writer, folder)
    add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
