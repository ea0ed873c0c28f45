"""Gemma 3: Gemma 2 with norms on Q and K, and a rotary table for each kind of layer. Its image tower is not run."""

from dataclasses import replace

from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.models.family import LANGUAGE_MODEL_SPELLINGS, Blueprint, head_norm_rules
from paddle_infer.models.rotary import read_rotary
from paddle_infer.models.text.gemma import gemma2, with_gains_less_one

_DEFAULTS = {"vocab_size": 262208, "max_position_embeddings": 131072, "final_logit_softcapping": None}
_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "original_max_position_embeddings")


def gemma3_text(config: Settings, tensors: Tensors) -> Blueprint:
    config.forbid("attn_logit_softcapping")  # Transformers reads it and does not apply it, so it has no right answer.
    bare = config.with_values(_DEFAULTS, attn_logit_softcapping=None, **dict.fromkeys(_ROPE_KEYS))
    second = gemma2(bare, tensors, period=config.size("sliding_window_pattern", 6))
    stack, context = second.spec.transformer, second.spec.context_length
    tables = config.section("rope_parameters")
    for key in sorted(tables.values.keys() - {"full_attention", "sliding_attention"}):
        tables.refuse(key, "within full_attention or sliding_attention")

    def rope_config(layer_type: str, theta_key: str, theta: float, scaling: Settings) -> Settings:
        """In Transformers 4's spelling, a layer type's settings are at the top level."""
        section = "rope_scaling" if scaling.values else "rope_parameters"
        values = tables.section(layer_type).as_dict() | scaling.as_dict()
        return bare.with_values({}, rope_theta=config.number(theta_key, theta), **{section: values})

    local_config = rope_config("sliding_attention", "rope_local_base_freq", 1e4, Settings({}))
    local, context = read_rotary(local_config, stack.head_size, context)
    full_config = rope_config("full_attention", "rope_theta", 1e6, config.section("rope_scaling"))
    full, context = read_rotary(full_config, stack.head_size, context)
    layer_specs = tuple(replace(layer, rotary=local if layer.window else full) for layer in stack.layer_specs)
    spec = replace(second.spec, transformer=replace(stack, layer_specs=layer_specs), context_length=context)
    return with_gains_less_one(replace(second, spec=spec, rules=[*second.rules, *head_norm_rules(tensors)]))


def gemma3(config: Settings, tensors: Tensors) -> Blueprint:
    """The text model of a checkpoint that also has an image tower."""
    tensors.rename(LANGUAGE_MODEL_SPELLINGS)
    text = config.section("text_config")
    text.forbid("final_logit_softcapping")  # Transformers applies it only without the tower.
    decoder = text.choice("model_type", "gemma3_text", {"gemma3_text": gemma3_text})(text, tensors)
    return replace(
        decoder,
        text_config=text,
        tied=config.flag("tie_word_embeddings", True),
        ignored=rf"{decoder.ignored}|(model\.)?(vision_tower|multi_modal_projector)\..*",
    )
