"""ERNIE 4.5 (dense): Llama, but rotary pairs neighbours. `checkpoint/paddlenlp.py` translates Paddle's layout."""

from dataclasses import replace

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.checkpoint.remap import Rule
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.models.family import Blueprint, forbid_experts
from paddle_infer.models.text.llama import llama

_DEFAULTS = {
    "vocab_size": 103424,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 18,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
}


def ernie_as_llama(config: Settings, tensors: Tensors) -> Blueprint:
    """With rotary on the halves of a head, as PaddleOCR-VL has it."""
    # Baidu's own code has these options, and Transformers does not.
    forbid_experts(config)
    config.forbid("add_tail_layers", "rope_3d", "cachekv_quant")
    if not config.flag("use_rmsnorm", True):
        config.refuse("use_rmsnorm", "absent or true")
    if config.number("compression_ratio", 1) != 1:
        config.refuse("compression_ratio", "absent or 1")

    tensors.rename({r"ernie\.": "model."})
    bias = config.flag("use_bias", False)
    plain = llama(config.with_values(_DEFAULTS, attention_bias=bias, mlp_bias=bias), tensors)
    if bias and "lm_head.bias" in tensors:  # Only Baidu's code gives the head one.
        return replace(plain, rules=[*plain.rules, Rule("head.matrix.bias", ("lm_head.bias",))])
    return plain


def ernie4_5(config: Settings, tensors: Tensors) -> Blueprint:
    plain = ernie_as_llama(config, tensors)
    stack = plain.spec.transformer

    def pairs_as_halves(rows: int) -> Array:
        """In each head of Q and K, the even rows and then the odd ones. Their products stay the same."""
        rotated = (stack.heads + stack.kv_heads) * stack.head_size
        halves = np.arange(rotated).reshape(-1, stack.head_size // 2, 2).swapaxes(1, 2)
        return np.concatenate([halves.ravel(), np.arange(rotated, rows)])

    rules = [
        replace(rule, row_order=pairs_as_halves) if rule.target.startswith("stack.attention.input.") else rule
        for rule in plain.rules
    ]
    return replace(plain, rules=rules)
