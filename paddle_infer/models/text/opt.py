"""OPT, including the 350M model, which is post-norm and has a narrower embedding."""

from paddle_infer.checkpoint.remap import Rule, module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.models.family import ACTIVATIONS, Blueprint, optional_prefix, read_layers
from paddle_infer.specs import DecoderSpec, LayerSpec, TransformerSpec

_POSITION_OFFSET = 2


def opt(config: Settings, tensors: Tensors) -> Blueprint:
    width, heads = config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    embedding_width = config.size("word_embed_proj_dim", width)
    root = optional_prefix("model.", tensors) + "decoder."
    layer = root + "layers.{}."
    layers = read_layers(config, "num_hidden_layers", 12, tensors, layer)
    layer_spec = LayerSpec(
        intermediate=config.size("ffn_dim", 3072),
        activation=config.choice("activation_function", "relu", ACTIVATIONS),
    )
    head_size = config.quotient("num_attention_heads", width, heads)
    transformer = TransformerSpec((layer_spec,) * layers, width, heads, heads, head_size)
    bias, pre_norm = config.flag("enable_bias", True), config.flag("do_layer_norm_before", True)
    layer_norm = "norm" if pre_norm else "post_norm"

    def norm(target: str, source: str) -> list[Rule]:
        affine = config.flag("layer_norm_elementwise_affine", True)
        return module(target, source) if affine else module(target, bias=False)

    rules = [
        *module("positions.matrix", root + "embed_positions", bias=False, skipped_rows=_POSITION_OFFSET),
        *norm(f"stack.attention.{layer_norm}", layer + "self_attn_layer_norm"),
        *module("stack.attention.input", *(f"{layer}self_attn.{x}_proj" for x in "qkv"), bias=bias),
        *module("stack.attention.output", layer + "self_attn.out_proj", bias=bias),
        *norm(f"stack.feed_forward.{layer_norm}", layer + "final_layer_norm"),
        *module("stack.feed_forward.input", layer + "fc1", bias=bias),
        *module("stack.feed_forward.output", layer + "fc2", bias=bias),
    ]
    projected = embedding_width != width
    if projected:
        rules += module("project_in.matrix", root + "project_in", bias=False)
        rules += module("project_out.matrix", root + "project_out", bias=False)
    if pre_norm and not config.flag("_remove_final_layer_norm", False):
        rules += norm("project_out.norm" if projected else "head.norm", root + "final_layer_norm")
    vocab_size, context = config.size("vocab_size", 50272), config.size("max_position_embeddings", 2048)
    return Blueprint(
        DecoderSpec(transformer, vocab_size, context, embedding_width, learned_positions=True),
        rules,
        embedding_key=root + "embed_tokens.weight",
        head_key="lm_head.weight",
        tied=config.flag("tie_word_embeddings", True),
        default_eos=(2,),
        ignored=r"(model\.)?decoder\.version",
    )
