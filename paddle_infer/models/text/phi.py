"""Phi-1, 1.5 and 2, in the four layouts that they were published in."""

import math

from paddle_infer.checkpoint.remap import Rule, module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.models.family import ACTIVATIONS, Blueprint, optional_prefix, read_heads, read_layers
from paddle_infer.models.rotary import read_rotary
from paddle_infer.specs import DecoderSpec, LayerSpec, NormSpec, TransformerSpec


def phi(config: Settings, tensors: Tensors) -> Blueprint:
    """The current layout, and the early one whose QKV is fused head by head."""
    root = optional_prefix("model.", tensors)
    layer = root + "layers.{}."
    spec = _read_spec(config, tensors, read_layers(config, "num_hidden_layers", 24, tensors, layer))
    if layer.format(0) + "self_attn.query_key_value.weight" in tensors:
        heads = spec.transformer.heads
        config.quotient("num_key_value_heads", spec.transformer.kv_heads, heads)
        rules = module("stack.attention.input", layer + "self_attn.query_key_value", interleaved_heads=heads)
    else:
        rules = module("stack.attention.input", *(f"{layer}self_attn.{x}_proj" for x in "qkv"))
    if config.flag("qk_layernorm", False):
        rules += module("stack.query_norm", layer + "self_attn.q_layernorm")
        rules += module("stack.key_norm", layer + "self_attn.k_layernorm")
    rules += [
        *module("stack.attention.norm", layer + "input_layernorm"),
        *module("stack.attention.output", layer + "self_attn.dense"),
        *module("stack.feed_forward.input", layer + "mlp.fc1"),
        *module("stack.feed_forward.output", layer + "mlp.fc2"),
        *module("head.norm", root + "final_layernorm"),
        Rule("head.matrix.bias", ("lm_head.bias",)),
    ]
    tied = config.flag("tie_word_embeddings", False)
    return Blueprint(spec, rules, root + "embed_tokens.weight", "lm_head.weight", tied, default_eos=(2,))


def phi_msft(config: Settings, tensors: Tensors) -> Blueprint:
    """Microsoft's own two layouts: `phi-msft`, and `mixformer-sequential`, which numbers every module."""
    numbered = "layers.0.wte.weight" in tensors
    layer, first = ("layers.{}.", 1) if numbered else ("transformer.h.{}.", 0)
    layers = read_layers(config, "n_layer", 20, tensors, layer, first)
    embedding, head = ("layers.0.wte", layer.format(layers + 1)) if numbered else ("transformer.embd.wte", "lm_head.")
    spec = _read_spec(_in_current_spelling(config), tensors, layers)
    rules = [
        *module("stack.attention.norm", layer + "ln", first_layer=first),
        *module("stack.attention.input", layer + "mixer.Wqkv", first_layer=first),
        *module("stack.attention.output", layer + "mixer.out_proj", first_layer=first),
        *module("stack.feed_forward.input", layer + "mlp.fc1", first_layer=first),
        *module("stack.feed_forward.output", layer + "mlp.fc2", first_layer=first),
        *module("head.norm", head + "ln"),
        Rule("head.matrix.bias", (head + "linear.bias",)),
    ]
    tied = config.flag("tie_word_embeddings", False)
    # These configs name no EOS; it is the tokenizer's <|endoftext|>.
    return Blueprint(spec, rules, embedding + ".weight", head + "linear.weight", tied, default_eos=(50256,))


def _read_spec(config: Settings, tensors: Tensors, layers: int) -> DecoderSpec:
    width, heads, kv_heads, head_size = read_heads(config, 2048, tensors)
    rotary, context = read_rotary(config, head_size, config.size("max_position_embeddings", 2048), fraction=0.5)
    layer_spec = LayerSpec(
        intermediate=config.size("intermediate_size", 8192),
        activation=config.choice("hidden_act", "gelu_new", ACTIVATIONS),
        parallel_residual=True,
        rotary=rotary,
    )
    norm = NormSpec("layer", config.number("layer_norm_eps", 1e-5))
    transformer = TransformerSpec((layer_spec,) * layers, width, heads, kv_heads, head_size, norm)
    return DecoderSpec(transformer, config.size("vocab_size", 51200), context, width)


def _in_current_spelling(old: Settings) -> Settings:
    old.forbid("rope_scaling", "rotary_scale_base", "img_processor")
    old.section("architecture").choice("block_cls", "parallel", {"parallel": None})
    width, heads = old.size("n_embd", 1024), old.size("n_head", 16)
    head_size = old.quotient("n_head", width, heads)
    old.choice("activation_function", "gelu_new", ACTIVATIONS)
    multiple = old.size("pad_vocab_size_multiple", 1)
    return Settings(
        {
            "hidden_size": width,
            "num_attention_heads": heads,
            "num_key_value_heads": old.size("n_head_kv", heads),
            "intermediate_size": old.size("n_inner", 4 * width),
            "max_position_embeddings": old.size("n_positions", 2048),
            "partial_rotary_factor": min(old.size("rotary_dim", 32), head_size) / head_size,
            "layer_norm_eps": old.number("layer_norm_epsilon", 1e-5),
            "hidden_act": old.values.get("activation_function"),
            "vocab_size": math.ceil(old.size("vocab_size", 50304) / multiple) * multiple,
        }
    )
