"""Qwen2 and 2.5, which are Llama with biases on Q, K and V, and Qwen3, which has norms on Q and K instead."""

from dataclasses import replace

from paddle_infer.checkpoint.remap import Rule
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.models.family import Blueprint, head_norm_rules, optional_prefix, read_windows
from paddle_infer.models.rotary import rope_section
from paddle_infer.models.text.llama import llama

_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}


def qwen2(config: Settings, tensors: Tensors) -> Blueprint:
    plain = _qwen(config.with_values({}, attention_bias=None), tensors)
    layer = optional_prefix("model.", tensors) + "layers.{}."
    biases = Rule("stack.attention.input.bias", tuple(f"{layer}self_attn.{x}_proj.bias" for x in "qkv"))
    return replace(plain, rules=[*plain.rules, biases])


def qwen3(config: Settings, tensors: Tensors) -> Blueprint:
    plain = _qwen(config.with_values({"head_dim": 128}), tensors)
    return replace(plain, rules=[*plain.rules, *head_norm_rules(tensors)])


def _qwen(config: Settings, tensors: Tensors) -> Blueprint:
    config.forbid("dual_chunk_attention_config", "use_mrope")
    plain = llama(config.with_values(_DEFAULTS, mlp_bias=None, sliding_window=None, layer_types=None), tensors)
    stack = plain.spec.transformer
    if config.flag("use_sliding_window", False) and not config.is_null("sliding_window"):
        first = 0 if config.values.get("max_window_layers") == 0 else config.size("max_window_layers", 28)
        stack = read_windows(config, stack, lambda layer: layer >= first)
    elif read_windows(config.only("layer_types"), stack, lambda _: False) != stack:
        config.refuse("layer_types", "all full_attention, unless use_sliding_window is true and sliding_window is set")
    context = max(plain.spec.context_length, _yarn_context(config))
    return replace(plain, spec=replace(plain.spec, transformer=stack, context_length=context), default_eos=())


def _yarn_context(config: Settings) -> int:
    """Qwen's users turn YaRN on by adding its section, and leave max_position_embeddings as it was."""
    rope = rope_section(config)
    original = "original_max_position_embeddings"
    if rope.values.get(rope.spelling("rope_type", "type")) != "yarn" or original not in rope.values:
        return 0
    return int(min(rope.number("factor", 1) * rope.size(original), 2**24))
