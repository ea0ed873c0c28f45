"""Llama and its like, such as SmolLM2, and Mistral, which adds a sliding window."""

from dataclasses import replace

from paddle_infer.checkpoint.remap import module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.models.family import ACTIVATIONS, Blueprint, optional_prefix, read_heads, read_layers
from paddle_infer.models.rotary import read_rotary
from paddle_infer.specs import DecoderSpec, LayerSpec, NormSpec, TransformerSpec

_MISTRAL_DEFAULTS = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}


def llama(config: Settings, tensors: Tensors) -> Blueprint:
    config.forbid("sliding_window", "rope_interleaved", "layer_types")
    root = optional_prefix("model.", tensors)
    layer = root + "layers.{}."
    layers = read_layers(config, "num_hidden_layers", 32, tensors, layer)
    width, heads, kv_heads, head_size = read_heads(config, 4096, tensors)
    rotary, context = read_rotary(config, head_size, config.size("max_position_embeddings", 2048))
    layer_spec = LayerSpec(
        intermediate=config.size("intermediate_size", 11008),
        activation=config.choice("hidden_act", "silu", ACTIVATIONS),
        gated=True,
        rotary=rotary,
    )
    norm = NormSpec("rms", config.number("rms_norm_eps", 1e-6))
    transformer = TransformerSpec((layer_spec,) * layers, width, heads, kv_heads, head_size, norm)
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    rules = [
        *module("stack.attention.norm", layer + "input_layernorm", bias=False),
        *module("stack.attention.input", *(f"{layer}self_attn.{x}_proj" for x in "qkv"), bias=attention_bias),
        *module("stack.attention.output", layer + "self_attn.o_proj", bias=attention_bias),
        *module("stack.feed_forward.norm", layer + "post_attention_layernorm", bias=False),
        *module("stack.feed_forward.input", layer + "mlp.gate_proj", layer + "mlp.up_proj", bias=mlp_bias),
        *module("stack.feed_forward.output", layer + "mlp.down_proj", bias=mlp_bias),
        *module("head.norm", root + "norm", bias=False),
    ]
    return Blueprint(
        DecoderSpec(transformer, config.size("vocab_size", 32000), context, width),
        rules,
        embedding_key=root + "embed_tokens.weight",
        head_key="lm_head.weight",
        tied=config.flag("tie_word_embeddings", False),
        default_eos=(2,),
    )


def mistral(config: Settings, tensors: Tensors) -> Blueprint:
    plain = llama(config.with_values(_MISTRAL_DEFAULTS, sliding_window=None), tensors)
    if config.is_null("sliding_window"):
        return plain
    windowed = plain.spec.transformer.with_layers(window=config.size("sliding_window", 4096))
    return replace(plain, spec=replace(plain.spec, transformer=windowed))
