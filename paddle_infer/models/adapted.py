"""Merges a LoRA adapter into a checkpoint of any family."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

from paddle_infer.checkpoint.contents import Checkpoint
from paddle_infer.checkpoint.lora import read_adapter
from paddle_infer.checkpoint.lora_merge import BaseLayout, MergedTensors
from paddle_infer.checkpoint.paddlenlp import in_transformers_spelling
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.errors import TensorError
from paddle_infer.files import GENERATION_FILE, read_json
from paddle_infer.models.family import Blueprint
from paddle_infer.models.loader import find_family
from paddle_infer.specs import WeightFormat

_LEAST_KEPT = 0.9  # Of an update, after rounding to 16 bits.


def with_adapter(checkpoint: Checkpoint, folder: Path, weight_format: WeightFormat | None) -> Checkpoint:
    """`weight_format` is what the user asked for, and None stands for auto."""
    base = in_transformers_spelling(checkpoint)
    config, tensors = base.config, base.tensors
    names = {entry.stored_key: key for key, entry in tensors.entries.items()}
    blueprint = find_family(config)(config, tensors)  # It may rename the tensors.
    transposed = [re.escape(key) for rule in blueprint.rules if rule.transposed for key in rule.sources]
    pattern = re.compile("|".join(transposed).replace(r"\{\}", r"\d+"))
    layout = BaseLayout(
        stored_names={key: names[entry.stored_key] for key, entry in tensors.entries.items()},
        vocabulary=[(it.embedding_key, it.head_key) for it in (blueprint, blueprint.added_vocabulary) if it],
        tied=blueprint.tied,
        is_transposed=lambda key: pattern.fullmatch(key) is not None,
    )
    merged = MergedTensors(tensors, read_adapter(folder, config), layout)
    _guard_against_rounding(merged, weight_format)
    generation = base.generation
    if (own := folder / GENERATION_FILE).exists():
        generation = generation.with_values({}, **read_json(own))
    return replace(base, config=_with_vocabulary(base, blueprint, merged), tensors=merged, generation=generation)


def _with_vocabulary(base: Checkpoint, blueprint: Blueprint, merged: MergedTensors) -> Settings:
    """The base's config, with the size that the adapter's embedding and head have."""
    config, keys = base.config, (blueprint.embedding_key, blueprint.head_key)
    before, after = ({it.entries[key].shape[:1] for key in keys if key in it} - {()} for it in (base.tensors, merged))
    if before == after:
        return config
    if len(after) > 1:
        raise TensorError(
            f"With the adapter, the embedding and the head have {' and '.join(str(*it) for it in sorted(after))} rows. "
            "Save the adapter again with `save_embedding_layers=True`, or give the model that it was trained on."
        )
    [(size,)] = after
    if blueprint.text_config:
        section = config.section("text_config") if "text_config" in config.values else blueprint.text_config
        config = config.with_values({}, text_config=section.as_dict() | {"vocab_size": size})
    return config.with_values({}, vocab_size=size)


def _guard_against_rounding(merged: MergedTensors, asked: WeightFormat | None) -> None:
    chosen = asked or (None if merged.quantized_format() else merged.stored_format())
    if chosen not in ("float16", "bfloat16") or not (kept := merged.share_kept(chosen)) < _LEAST_KEPT:
        return
    loss = f"The adapter changes the weights so little that rounding to {chosen} keeps only {kept:.0%} of the change."
    finer = "float16" if chosen == "bfloat16" and merged.share_kept("float16") >= _LEAST_KEPT else "float32"
    if asked:
        warnings.warn(f"{loss} Set weights to {finer} to keep it.", stacklevel=2)
    else:  # Not float16, which auto turns into bfloat16 on some processors, and which overflows in some models.
        merged.float_format = "float32"
        hint = " Set weights to float16 to halve their size." if finer == "float16" else ""
        warnings.warn(f"{loss} The weights are loaded as float32 instead.{hint}", stacklevel=2)
