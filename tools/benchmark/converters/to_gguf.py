"""Converts a Llama or Phi checkpoint for llama.cpp, or quantises the result. Arguments: SOURCE FILE_TYPE OUTPUT."""

import ctypes
import json
import sys
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import ml_dtypes
import numpy as np
from safetensors import safe_open

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "phi": gguf.MODEL_ARCH.PHI2}
HALF_TYPES = {"F16": np.float16, "BF16": ml_dtypes.bfloat16}


def write_hyperparameters(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    rope = config.get("rope_parameters") or config
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"] or config["num_attention_heads"])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(head_size * rope.get("partial_rotary_factor", 1)))
    if "rms_norm_eps" in config:
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    else:
        writer.add_layer_norm_eps(config["layer_norm_eps"])


def interleave_rotary_halves(weight: np.ndarray, head_size: int) -> np.ndarray:
    """llama.cpp's Llama rotates neighbouring channels; Transformers pairs a head's two halves."""
    halves = weight.reshape(-1, 2, head_size // 2, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_16_bit(checkpoint: Path, file_type: str, output: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    architecture = ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    matrix_type = gguf.GGMLQuantizationType[file_type]
    writer = gguf.GGUFWriter(output, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_tokenizer_model("none")  # the benchmark passes token ids
    write_hyperparameters(writer, config)
    with safe_open(checkpoint / "model.safetensors", "numpy") as tensors:
        for key in tensors.keys():  # noqa: SIM118 (not a dict)
            tensor = tensors.get_tensor(key)
            name = names.get_name(key, try_suffixes=(".weight", ".bias"))
            if architecture == gguf.MODEL_ARCH.LLAMA and key.endswith(("q_proj.weight", "k_proj.weight")):
                head_size = config["hidden_size"] // config["num_attention_heads"]
                tensor = interleave_rotary_halves(tensor, head_size)
            if tensor.ndim == 1:
                writer.add_tensor(name, tensor.astype(np.float32))
            else:
                stored = tensor.astype(HALF_TYPES[file_type], copy=False).view(np.uint8)
                writer.add_tensor(name, stored, raw_dtype=matrix_type)
    finish(writer)


def quantize(source: Path, file_type: str, output: Path) -> None:
    """Uses llama.cpp's own quantiser, which also chooses the type of the head."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(output), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise to {file_type}")


def main(source: str, file_type: str, output: str) -> None:
    convert = write_16_bit if file_type in HALF_TYPES else quantize
    convert(Path(source), file_type, Path(output))


if __name__ == "__main__":
    main(*sys.argv[1:])
