"""GPT-2."""

from dataclasses import replace

from paddle_infer.checkpoint.remap import module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.models.family import ACTIVATIONS, Blueprint, optional_prefix, read_layers
from paddle_infer.specs import DecoderSpec, LayerSpec, NormSpec, TransformerSpec


def gpt2(config: Settings, tensors: Tensors) -> Blueprint:
    config.forbid("add_cross_attention")
    width = config.size(config.spelling("hidden_size", "n_embd"), 768)
    heads_key = config.spelling("num_attention_heads", "n_head")
    heads = config.size(heads_key, 12)
    head_size = config.quotient(heads_key, width, heads)
    root = optional_prefix("transformer.", tensors)
    layer = root + "h.{}."
    layers = read_layers(config, config.spelling("num_hidden_layers", "n_layer"), 12, tensors, layer)
    scale = head_size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    layer_spec = LayerSpec(
        intermediate=config.size("n_inner") if "n_inner" in config.values else 4 * width,
        activation=config.choice("activation_function", "gelu_new", ACTIVATIONS),
    )
    scales = (scale / (index + 1) if by_depth else scale for index in range(layers))
    layer_specs = tuple(replace(layer_spec, attention_scale=each) for each in scales)
    norm = NormSpec("layer", config.number("layer_norm_epsilon", 1e-5))
    transformer = TransformerSpec(layer_specs, width, heads, heads, head_size, norm)
    rules = [
        *module("positions.matrix", root + "wpe", bias=False),
        *module("stack.attention.norm", layer + "ln_1"),
        *module("stack.attention.input", layer + "attn.c_attn", transposed=True),
        *module("stack.attention.output", layer + "attn.c_proj", transposed=True),
        *module("stack.feed_forward.norm", layer + "ln_2"),
        *module("stack.feed_forward.input", layer + "mlp.c_fc", transposed=True),
        *module("stack.feed_forward.output", layer + "mlp.c_proj", transposed=True),
        *module("head.norm", root + "ln_f"),
    ]
    context = config.size(config.spelling("max_position_embeddings", "n_positions"), 1024)
    return Blueprint(
        DecoderSpec(transformer, config.size("vocab_size", 50257), context, width, learned_positions=True),
        rules,
        embedding_key=root + "wte.weight",
        head_key="lm_head.weight",
        tied=config.flag("tie_word_embeddings", True),
        default_eos=(50256,),
        ignored=r".*\.attn\.(masked_)?bias",
    )
