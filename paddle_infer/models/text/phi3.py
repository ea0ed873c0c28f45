"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: Llama's block with fused matrices, and two rotary tables under longrope."""

from paddle_infer.checkpoint.remap import module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.models.family import ACTIVATIONS, Blueprint, optional_prefix, read_heads, read_layers
from paddle_infer.models.rotary import SWITCHING_SCALINGS, read_rotary
from paddle_infer.specs import DecoderSpec, LayerSpec, NormSpec, TransformerSpec

# Transformers' default wins over a value in the rope section.
_DEFAULTS = {"original_max_position_embeddings": 4096}


def phi3(config: Settings, tensors: Tensors) -> Blueprint:
    config.forbid("attention_bias", "mlp_bias", "lm_head_bias", "layer_types")
    root = optional_prefix("model.", tensors)
    layer = root + "layers.{}."
    layers = read_layers(config, "num_hidden_layers", 32, tensors, layer)
    width, heads, kv_heads, head_size = read_heads(config, 3072, tensors)
    longest = config.size("max_position_embeddings", 4096)
    rotary, context = read_rotary(
        config.with_values(_DEFAULTS), head_size, longest, fraction=1.0, scalings=SWITCHING_SCALINGS
    )
    layer_spec = LayerSpec(
        intermediate=config.size("intermediate_size", 8192),
        activation=config.choice("hidden_act", "silu", ACTIVATIONS),
        gated=True,
        rotary=rotary,
        window=config.size("sliding_window") if "sliding_window" in config.values else 0,
    )
    norm = NormSpec("rms", config.number("rms_norm_eps", 1e-5))
    transformer = TransformerSpec((layer_spec,) * layers, width, heads, kv_heads, head_size, norm)
    rules = [
        *module("stack.attention.norm", layer + "input_layernorm", bias=False),
        *module("stack.attention.input", layer + "self_attn.qkv_proj", bias=False),
        *module("stack.attention.output", layer + "self_attn.o_proj", bias=False),
        *module("stack.feed_forward.norm", layer + "post_attention_layernorm", bias=False),
        *module("stack.feed_forward.input", layer + "mlp.gate_up_proj", bias=False),
        *module("stack.feed_forward.output", layer + "mlp.down_proj", bias=False),
        *module("head.norm", root + "norm", bias=False),
    ]
    return Blueprint(
        DecoderSpec(transformer, config.size("vocab_size", 32064), context, width),
        rules,
        embedding_key=root + "embed_tokens.weight",
        head_key="lm_head.weight",
        tied=config.flag("tie_word_embeddings", False),
        default_eos=(32000,),
    )
