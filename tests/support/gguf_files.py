"""Writes a Transformers model as a GGUF file, with the `gguf` package's writer and its table of names."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

ARCHITECTURES = {"phi": "phi2", "gemma3_text": "gemma3", "mistral": "llama"}
# The package cannot quantise to these. Where a block's float16 factors are, and a size that gives weights near 0.1.
_K_FACTORS = {Type.Q4_K: {0: 3e-4, 2: 2.2e-3}, Type.Q5_K: {0: 1.5e-4, 2: 2.3e-3}, Type.Q6_K: {208: 6e-5}}


def encoded(weights, kind, seed=0):
    """For the K types, random blocks of that shape."""
    if kind not in _K_FACTORS:
        return gguf.quantize(weights, kind)
    random, (values, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(weights.size // values, size), dtype=np.uint8)
    for start, factor in _K_FACTORS[kind].items():
        blocks.view(np.float16)[:, start // 2] = factor * random.uniform(0.9, 1.1, len(blocks))
    return blocks.reshape(len(weights), -1)


def write_file(path, architecture, metadata, tensors, **options):
    """`tensors` maps names to (content, type). Metadata that is None is left out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            full_key = key if key.startswith(("general.", "tokenizer.", "split.")) else f"{architecture}.{key}"
            writer.add_key_value(full_key, value, gguf.GGUFValueType.get_type(value))
    for name, (content, kind) in tensors.items():
        writer.add_tensor(name, content, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def converted(model, type_of=lambda name: Type.F32):
    """The arguments of `write_file`. The model's weights become those that the package reads back."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, config.num_hidden_layers), {}
    for seed, (key, parameter) in enumerate(model.named_parameters()):
        name, weights = names.get_name(key, (".weight", ".bias")), parameter.detach().numpy()
        if architecture == "gpt2" and name.startswith("blk."):
            weights = weights.T
        order = np.arange(len(weights))
        if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            order = order.reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()
        one = int(architecture.startswith("gemma") and key.endswith("norm.weight"))
        kind = type_of(name) if weights.ndim == 2 else Type.F32
        content = encoded(weights[order] + one, kind, seed)
        weights[order] = gguf.dequantize(content, kind) - one
        tensors[name] = content, kind
    return architecture, _metadata(config, head_size), tensors


def _metadata(config, head_size):
    rope = getattr(config, "rope_parameters", None) or {}
    local, rope = rope.get("sliding_attention", {}), rope.get("full_attention", rope)
    epsilon = getattr(config, "layer_norm_eps", getattr(config, "layer_norm_epsilon", None))
    return {
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", 4 * config.hidden_size),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": getattr(config, "num_key_value_heads", None),
        "attention.key_length": head_size,
        "attention.layer_norm_epsilon": epsilon,
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None),
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None),
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
        "rope.dimension_count": int(head_size * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": rope.get("rope_theta"),
        "rope.freq_base_swa": local.get("rope_theta"),
        "rope.scaling.type": rope.get("rope_type") if rope.get("rope_type") in ("linear", "yarn") else None,
        "rope.scaling.factor": rope.get("factor") if rope.get("rope_type") in ("linear", "yarn") else None,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
    }


def floats(values):
    return np.asarray(torch.as_tensor(values), np.float32), Type.F32
