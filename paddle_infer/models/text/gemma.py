"""Gemma and Gemma 2."""

from dataclasses import replace

from paddle_infer.checkpoint.remap import module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.models.family import ACTIVATIONS, Blueprint, optional_prefix, read_windows
from paddle_infer.models.text.llama import llama

_DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 3072,
    "intermediate_size": 24576,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_DEFAULTS_2 = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}


def gemma(config: Settings, tensors: Tensors) -> Blueprint:
    config.forbid("use_bidirectional_attention", "mlp_bias")
    # The published configs say "gelu" and mean its tanh form.
    activation = config.values.get("hidden_act", "gelu")
    activation = "gelu_pytorch_tanh" if activation == "gelu" else activation
    plain = llama(config.with_values(_DEFAULTS, hidden_act=activation), tensors)
    spec = replace(plain.spec, embedding_scale=plain.spec.transformer.width**0.5)
    return with_gains_less_one(replace(plain, spec=spec, default_eos=(1,)))


def gemma2(config: Settings, tensors: Tensors, period: int = 2) -> Blueprint:
    """Without `layer_types`, the last layer of each `period` attends to all tokens, and the others to a window."""
    first = gemma(config.with_values(_DEFAULTS_2, hidden_act=None, sliding_window=None, layer_types=None), tensors)
    stack = read_windows(config, first.spec.transformer, lambda layer: (layer + 1) % period != 0)

    def soft_cap(key: str, default: float) -> float:
        return 0.0 if config.is_null(key) else config.number(key, default)

    stack = stack.with_layers(
        activation=config.choice("hidden_activation", "gelu_pytorch_tanh", ACTIVATIONS),
        soft_cap=soft_cap("attn_logit_softcapping", 50),
        attention_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
    )
    layer = optional_prefix("model.", tensors) + "layers.{}."
    rules = [
        *(rule for rule in first.rules if rule.target != "stack.feed_forward.norm.weight"),
        *module("stack.attention.branch_norm", layer + "post_attention_layernorm", bias=False),
        *module("stack.feed_forward.norm", layer + "pre_feedforward_layernorm", bias=False),
        *module("stack.feed_forward.branch_norm", layer + "post_feedforward_layernorm", bias=False),
    ]
    spec = replace(first.spec, transformer=stack, logit_soft_cap=soft_cap("final_logit_softcapping", 30))
    return with_gains_less_one(replace(first, spec=spec, rules=rules))


def with_gains_less_one(blueprint: Blueprint) -> Blueprint:
    """Gemma's norms multiply by 1 + weight."""
    rules = [
        replace(rule, transform=lambda stored: stored + 1) if rule.target.endswith("norm.weight") else rule
        for rule in blueprint.rules
    ]
    return replace(blueprint, rules=rules)
