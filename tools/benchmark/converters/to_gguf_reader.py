"""Converts the random PaddleOCR-VL for llama.cpp: a folder of two files. Arguments: SOURCE FILE_TYPE OUTPUT."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors import safe_open

from .to_gguf import HALF_TYPES, finish, write_hyperparameters

TOWER_KEYS = ("visual.", "mlp_AR.")


def decoder_writer(path: Path, config: dict[str, Any], tokenizer: dict[str, Any]) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.PADDLEOCR])
    write_hyperparameters(writer, config)
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_sections([*config["rope_parameters"]["mrope_section"], 0])
    vocabulary, specials = tokenizer["model"]["vocab"], {each["content"] for each in tokenizer["added_tokens"]}
    pieces, kinds = sorted(vocabulary, key=vocabulary.get), gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces)
    writer.add_token_types(
        [kinds.CONTROL if each in specials else kinds.BYTE if each[:3] == "<0x" else kinds.NORMAL for each in pieces]
    )
    writer.add_add_space_prefix(False)
    return writer


def tower_writer(path: Path, config: dict[str, Any], pixels: dict[str, Any]) -> gguf.GGUFWriter:
    writer, tower = gguf.GGUFWriter(path, "clip"), config["vision_config"]
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.PADDLEOCR)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_image_size(tower["image_size"])
    writer.add_vision_patch_size(tower["patch_size"])
    writer.add_vision_embedding_length(tower["hidden_size"])
    writer.add_vision_feed_forward_length(tower["intermediate_size"])
    writer.add_vision_block_count(tower["num_hidden_layers"])
    writer.add_vision_head_count(tower["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(tower["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean(pixels["image_mean"])
    writer.add_vision_image_std(pixels["image_std"])
    writer.add_vision_min_pixels(pixels["size"]["shortest_edge"])
    writer.add_vision_max_pixels(pixels["size"]["longest_edge"])
    return writer


def add_tensor(writer: gguf.GGUFWriter, name: str, tensor: np.ndarray, file_type: str) -> None:
    if tensor.ndim != 2 or "position" in name:
        writer.add_tensor(name, tensor.astype(np.float32))
    elif tensor.shape[1] % 32:  # Neither Q8_0 nor the fast BF16 kernel takes the tower's 4,304 inputs.
        writer.add_tensor(name, tensor.astype(np.float16))
    else:
        kind, half = gguf.GGMLQuantizationType[file_type], HALF_TYPES.get(file_type)
        stored = tensor.astype(half).view(np.uint8) if half else gguf.quantize(tensor.astype(np.float32), kind)
        writer.add_tensor(name, stored, raw_dtype=kind)


def main(source: str, file_type: str, output: str) -> None:
    config, tokenizer, processor = (
        json.loads(Path(source, f"{name}.json").read_text()) for name in ("config", "tokenizer", "processor_config")
    )
    Path(output).mkdir()
    decoder = decoder_writer(Path(output, "decoder.gguf"), config["text_config"], tokenizer)
    tower = tower_writer(Path(output, "tower.gguf"), config, processor["image_processor"])
    decoder_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.PADDLEOCR, config["text_config"]["num_hidden_layers"])
    tower_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, config["vision_config"]["num_hidden_layers"])
    with safe_open(Path(source, "model.safetensors"), "numpy") as tensors:
        for key in tensors.keys():  # noqa: SIM118 (not a dict)
            writer, names = (tower, tower_names) if key.startswith(TOWER_KEYS) else (decoder, decoder_names)
            name = names.get_name(key.replace("visual.", "model."), try_suffixes=(".weight", ".bias"))
            add_tensor(writer, name, tensors.get_tensor(key), file_type)
    finish(decoder)
    finish(tower)


if __name__ == "__main__":
    main(*sys.argv[1:])
