"""Builds a model from a checkpoint folder."""

import re
from pathlib import Path

import numpy as np

from paddle_infer.checkpoint.remap import Rule
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.config import ModelCard, WeightFormat
from paddle_infer.errors import CheckpointError
from paddle_infer.files import read_json
from paddle_infer.layers.loading import load_layers
from paddle_infer.models.causal_lm import CausalLM
from paddle_infer.models.family import Blueprint, Family
from paddle_infer.models.gpt2 import gpt2
from paddle_infer.models.llama import llama, mistral
from paddle_infer.models.opt import opt
from paddle_infer.models.phi import phi, phi_msft
from paddle_infer.ops.backend import Backend

FAMILIES: dict[str, Family] = {
    "gpt2": gpt2,
    "llama": llama,
    "mistral": mistral,
    "opt": opt,
    "phi": phi,
    "phi-msft": phi_msft,
    "mixformer-sequential": phi_msft,
}


def load_model(folder: Path, backend: Backend, weight_format: WeightFormat | None) -> tuple[CausalLM, ModelCard]:
    """With no format given, the weights stay as they are stored."""
    if not (folder / "config.json").exists():
        raise CheckpointError(
            f"{folder} has neither config.json nor paddle_infer.json. Give a whole checkpoint or exported folder."
        )
    config = Settings(read_json(folder / "config.json"))
    family = config.choice("model_type", None, FAMILIES)
    config.forbid("quantization_config", "pruned_heads", "is_encoder_decoder", "per_layer_config")
    if not config.flag("is_causal", True):
        config.refuse("is_causal", "absent or true")
    tensors = Tensors(folder)
    blueprint = family(config, tensors)
    weight_format = weight_format or tensors.stored_format()

    embedding_key, head_key = _vocabulary_keys(blueprint, tensors)
    model = CausalLM(blueprint.spec, backend, weight_format, tied=embedding_key == head_key)
    rules = [*blueprint.rules, Rule("head.matrix.weight", (head_key,))]
    if "embedding" in model.parts:
        rules.append(Rule("embedding.matrix.weight", (embedding_key,)))
    load_layers(model.parts, tensors, rules, f"{blueprint.ignored}|{re.escape(blueprint.head_key)}")

    spec = blueprint.spec
    return model, ModelCard(
        family=config.values["model_type"],
        backend=backend.name,
        weights=weight_format,
        vocab_size=spec.vocab_size,
        context_length=spec.context_length,
        embedding_width=spec.embedding_width,
        eos_token_ids=tuple(token for token in _eos_ids(folder, config, blueprint) if 0 <= token < spec.vocab_size),
        cache=model.parts["stack"].cache_spec(),
        weight_bytes=model.size_in_bytes(),
        streamed_bytes=model.size_in_bytes(with_tables=False),
    )


def _vocabulary_keys(blueprint: Blueprint, tensors: Tensors) -> tuple[str, str]:
    """A tied matrix may be stored under either name, or both. Two that differ are not tied after all."""
    embedding, head = blueprint.embedding_key, blueprint.head_key
    if not blueprint.tied:
        return embedding, head
    if embedding not in tensors and head in tensors:
        return head, head
    if head in tensors and not np.array_equal(tensors.read(embedding), tensors.read(head)):
        return embedding, head
    return embedding, embedding


def _eos_ids(folder: Path, config: Settings, blueprint: Blueprint) -> tuple[int, ...]:
    eos = () if config.is_null("eos_token_id") else config.token_ids("eos_token_id", blueprint.default_eos)
    generation = folder / "generation_config.json"
    if not generation.exists():
        return eos
    return Settings(read_json(generation), f"{generation.name}: ").token_ids("eos_token_id", eos)
