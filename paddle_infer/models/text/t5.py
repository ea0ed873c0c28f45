"""T5, and its version 1.1 and Flan-T5, which have a gated feed-forward and a head of their own."""

import re
from dataclasses import replace

import numpy as np

from paddle_infer.checkpoint.remap import Rule, module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.errors import TensorError
from paddle_infer.models.family import ACTIVATIONS, Blueprint, read_layers
from paddle_infer.models.position_bias import position_bias_rule
from paddle_infer.specs import DecoderSpec, LayerSpec, NormSpec, TransformerSpec

# Relative positions have no limit of their own. `n_positions` can raise this one.
_CONTEXT = 2048
_EMBEDDING_KEYS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
# The first checkpoints have a bias for cross-attention, which was never used.
_UNUSED_BIAS = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
_FEED_FORWARDS = {prefix + name: (name, bool(prefix)) for prefix in ("", "gated-") for name in ACTIVATIONS}
_FEED_FORWARDS["gated-gelu"] = ("gelu_new", True)


def t5(config: Settings, tensors: Tensors) -> Blueprint:
    width = config.size(config.spelling("hidden_size", "d_model"), 512)
    heads = config.size(config.spelling("num_attention_heads", "num_heads"), 8)
    head_size = config.size(config.spelling("head_dim", "d_kv"), 64)
    layers_key = config.spelling("num_hidden_layers", "num_layers")
    encoder_layers = read_layers(config, layers_key, 6, tensors, "encoder.block.{}.")
    decoder_layers = read_layers(config, "num_decoder_layers", encoder_layers, tensors, "decoder.block.{}.")
    layer, (buckets, reach) = _read_layer(config), _read_buckets(config)
    _refuse_paddlenlp(tensors, width, layer.intermediate)
    norm = NormSpec("rms", config.number("layer_norm_epsilon", 1e-6))
    plain = TransformerSpec((), width, heads, heads, head_size, norm, position_bias_reach=reach)
    encoder = replace(plain, layer_specs=(layer,) * encoder_layers, keeps_cache=False)
    decoder = replace(plain, layer_specs=(layer,) * decoder_layers, cross_attention=True)

    tied = config.flag("tie_word_embeddings", True)
    # Transformers 5 saves every T5 as tied, and records apart what that flag used to tell.
    output_scale = width**-0.5 if config.flag("scale_decoder_outputs", tied) else 1.0
    rules = [
        *_stack_rules("encoder", "encoder", encoder, buckets),
        *_stack_rules("stack", "decoder", decoder, buckets),
        *_memory_rules(decoder),
        Rule("head.norm.weight", ("decoder.final_layer_norm.weight",), transform=lambda gain: gain * output_scale),
    ]
    context = max(config.size("n_positions", _CONTEXT), _CONTEXT)
    return Blueprint(
        DecoderSpec(decoder, config.size("vocab_size", 32128), context, width),
        rules,
        embedding_key=_embedding_key(tensors),
        head_key="lm_head.weight",
        tied=tied,
        default_eos=(1,),
        ignored="|".join(map(re.escape, [*_EMBEDDING_KEYS, _UNUSED_BIAS])),
        encoder=encoder,
    )


def _read_layer(config: Settings) -> LayerSpec:
    activation, gated = config.choice("feed_forward_proj", "relu", _FEED_FORWARDS)
    return LayerSpec(
        intermediate=config.size("d_ff", 2048),
        activation=config.choice("dense_act_fn", activation, ACTIVATIONS),
        gated=config.flag("is_gated_act", gated),
        attention_scale=1.0,
    )


def _read_buckets(config: Settings) -> tuple[int, int]:
    """How many there are, and the distance from which all keys share one."""
    buckets = config.size("relative_attention_num_buckets", 32)
    reach = config.size("relative_attention_max_distance", 128, highest=2**16)
    if buckets < 4:
        config.refuse("relative_attention_num_buckets", "at least 4")
    if reach <= buckets // 2:
        config.refuse("relative_attention_max_distance", f"more than half of the {buckets} buckets")
    return buckets, reach


def _refuse_paddlenlp(tensors: Tensors, width: int, intermediate: int) -> None:
    """Its T5 has the same keys, but its matrices are [inputs, outputs]."""
    second = tensors.entries.get("encoder.block.0.layer.1.DenseReluDense.wo.weight")
    if second and second.shape == (intermediate, width) and (intermediate != width or tensors.from_paddle):
        raise TensorError(
            "This T5's matrices are transposed, as PaddleNLP stores them, which is not supported. "
            "Use the model's Transformers checkpoint."
        )


def _stack_rules(target: str, source: str, spec: TransformerSpec, buckets: int) -> list[Rule]:
    inputs = {
        "attention": ("SelfAttention", ("q", "k", "v"), "o"),
        "cross_attention": ("EncDecAttention", ("q",), "o"),
        "feed_forward": ("DenseReluDense", ("wi_0", "wi_1") if spec.kind.gated else ("wi",), "wo"),
    }
    bias = f"{source}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    rules = [position_bias_rule(target, bias, spec.heads, buckets, spec.position_bias_reach, source == "encoder")]
    for index, branch in enumerate(spec.branches):
        sublayer, (name, firsts, second) = f"{source}.block.{{}}.layer.{index}.", inputs[branch]
        rules += module(f"{target}.{branch}.norm", sublayer + "layer_norm", bias=False)
        rules += module(f"{target}.{branch}.input", *(f"{sublayer}{name}.{first}" for first in firsts), bias=False)
        rules += module(f"{target}.{branch}.output", f"{sublayer}{name}.{second}", bias=False)
    return rules


def _memory_rules(decoder: TransformerSpec) -> list[Rule]:
    rules, parts = [], (decoder.heads * decoder.head_size,) * 2
    for layer in range(decoder.layers):
        sources = (f"decoder.block.{layer}.layer.1.EncDecAttention.{name}" for name in "kv")
        rules += module(f"memories.{layer}.norm", "encoder.final_layer_norm", bias=False)
        rules += module(f"memories.{layer}.matrix", *sources, bias=False, parts=parts)
    return rules


def _embedding_key(tensors: Tensors) -> str:
    """The one embedding has three names, and a file may have any of them, or all."""
    key, *copies = [key for key in _EMBEDDING_KEYS if key in tensors] or _EMBEDDING_KEYS[:1]
    for copy in copies:
        if not np.array_equal(tensors.read(key), tensors.read(copy), equal_nan=True):
            raise TensorError(
                f"The tensors {tensors.entries[key].stored_key} and {tensors.entries[copy].stored_key} differ, but "
                "T5's encoder and decoder share one embedding. Save the model again with its embeddings tied."
            )
    return key
