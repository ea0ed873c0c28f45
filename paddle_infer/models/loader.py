"""Builds a model from a checkpoint."""

import re
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np
import paddle

from paddle_infer.card import EncoderCard, ModelCard
from paddle_infer.checkpoint.contents import Checkpoint
from paddle_infer.checkpoint.folder import MERGE_ADAPTER
from paddle_infer.checkpoint.modules import list_modules
from paddle_infer.checkpoint.paddlenlp import in_transformers_spelling
from paddle_infer.checkpoint.paddlenlp_config import family_name
from paddle_infer.checkpoint.quantized.tensors import check_method_was_read
from paddle_infer.checkpoint.remap import Rule
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.errors import RequestError
from paddle_infer.layers.calibrated import CalibratedMatrices
from paddle_infer.layers.fused import FusedLayer, fused_layers, other_formats, size_in_bytes
from paddle_infer.layers.loading import load_layers
from paddle_infer.layers.sharding import can_share, cuts_groups
from paddle_infer.models.causal_lm import CausalLM, at_least_8_bits
from paddle_infer.models.encoder_decoder import EncoderDecoder
from paddle_infer.models.encoders.bert import ENCODERS
from paddle_infer.models.family import Blueprint, Family, forbid_experts
from paddle_infer.models.text.ernie import ernie4_5
from paddle_infer.models.text.gemma import gemma, gemma2
from paddle_infer.models.text.gemma3 import gemma3, gemma3_text
from paddle_infer.models.text.gpt2 import gpt2
from paddle_infer.models.text.llama import llama, mistral
from paddle_infer.models.text.opt import opt
from paddle_infer.models.text.phi import phi, phi_msft
from paddle_infer.models.text.phi3 import phi3
from paddle_infer.models.text.qwen import qwen2, qwen3
from paddle_infer.models.text.t5 import t5
from paddle_infer.models.vision.blip2 import blip2
from paddle_infer.models.vision.idefics import idefics
from paddle_infer.models.vision.paddleocr import paddleocr_vl
from paddle_infer.models.vision.paligemma import paligemma
from paddle_infer.models.vision.smolvlm import smolvlm
from paddle_infer.ops.backend import Backend
from paddle_infer.ops.products import auto_format, product_type
from paddle_infer.quantization import CODINGS, GROUP, QUANTIZED_FORMATS
from paddle_infer.specs import WEIGHT_FORMATS, WHOLE, Shard, WeightFormat

FAMILIES: dict[str, Family] = {
    "ernie4_5": ernie4_5,
    "gemma": gemma,
    "gemma2": gemma2,
    "gemma3": gemma3,
    "gemma3_text": gemma3_text,
    "gpt2": gpt2,
    "llama": llama,
    "mistral": mistral,
    "opt": opt,
    "phi": phi,
    "phi3": phi3,
    "phi-msft": phi_msft,
    "mixformer-sequential": phi_msft,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "t5": t5,
    "blip-2": blip2,
    "idefics": idefics,
    "idefics3": smolvlm,
    "smolvlm": smolvlm,
    "paligemma": paligemma,
    "paddleocr_vl": paddleocr_vl,
}

_Keys = tuple[str, ...]


class ModelPlan(NamedTuple):
    """A model whose layers are still empty, and the rules that fill them."""

    checkpoint: Checkpoint  # In Transformers' spelling.
    blueprint: Blueprint
    weight_format: WeightFormat
    decoder: CausalLM
    image_encoder: paddle.nn.Layer | None
    layers: dict[str, FusedLayer]
    rules: list[Rule]
    ignored: str  # A pattern for the keys that hold no weights.


class LoadedModel(NamedTuple):
    card: ModelCard
    decoder: CausalLM
    image_encoder: paddle.nn.Layer | None


def is_pooled(checkpoint: Checkpoint) -> bool:
    """Whether it is an embedder or a reranker, which `load_pooled_model` loads."""
    if family_name(checkpoint.config) in ENCODERS:
        return True
    return any(module.kind == "Pooling" for module in list_modules(checkpoint.folder))


def _refuse_adapter(config: Settings, _: Tensors) -> NoReturn:
    """It stands for an encoder's family, which only the merging of an adapter would call."""
    raise RequestError(f"An encoder such as {config.values['model_type']} cannot take an adapter. {MERGE_ADAPTER}.")


def _refuse_pooled(checkpoint: Checkpoint, option: str) -> None:
    if is_pooled(checkpoint):
        raise RequestError(f"An embedder or a reranker cannot take {option}. Leave that out.")


def find_family(config: Settings) -> Family:
    # A dense model's config may have a stray count of experts, which Transformers ignores.
    if str(config.values.get("model_type")) not in FAMILIES:
        forbid_experts(config)
    return config.choice("model_type", None, FAMILIES | dict.fromkeys(ENCODERS, _refuse_adapter))


def check_divides(checkpoint: Checkpoint, ranks: int) -> None:
    """Refuses a number of ranks that cannot share the model's heads evenly. It reads no weights."""
    _refuse_pooled(checkpoint, "tensor_parallel")
    _check_heads(read_blueprint(in_transformers_spelling(checkpoint)), ranks)


def plan_model(
    checkpoint: Checkpoint, backend: Backend, weight_format: WeightFormat | None, shard: Shard = WHOLE
) -> ModelPlan:
    """With no format given, `auto_format` chooses one."""
    _refuse_pooled(checkpoint, "calibration")
    checkpoint = in_transformers_spelling(checkpoint)
    tensors, blueprint = checkpoint.tensors, read_blueprint(checkpoint)
    _check_heads(blueprint, shard.size)
    is_auto, weight_format = weight_format is None, choose_format(tensors, backend, weight_format)
    if is_auto and blueprint.encoder and product_type(weight_format, backend) == "float16":
        weight_format = "bfloat16"  # The activations of the larger T5s overflow float16.
    if weight_format in CODINGS:
        _check_groups(blueprint, tensors, shard.size)

    embedding_keys, head_keys = _vocabulary_keys(blueprint, tensors)
    tied = embedding_keys == head_keys
    model: CausalLM
    if blueprint.encoder:
        model = EncoderDecoder(blueprint.spec, blueprint.encoder, backend, weight_format, tied)
    else:
        model = CausalLM(blueprint.spec, backend, weight_format, tied, shard)
    layers, rules = fused_layers(model), decoder_rules(blueprint, model, tensors, embedding_keys, head_keys)
    vision, image_encoder = blueprint.vision, None
    if vision:
        image_encoder = vision.build(backend, at_least_8_bits(weight_format), shard)
        layers, rules = layers | fused_layers(image_encoder), rules + vision.rules
    spare_heads = [blueprint.head_key, *([blueprint.added_vocabulary.head_key] if blueprint.added_vocabulary else [])]
    ignored = "|".join([blueprint.ignored, *map(re.escape, spare_heads)])
    return ModelPlan(checkpoint, blueprint, weight_format, model, image_encoder, layers, rules, ignored)


def load_model(
    checkpoint: Checkpoint,
    backend: Backend,
    weight_format: WeightFormat | None,
    shard: Shard = WHOLE,
    calibrated: CalibratedMatrices | None = None,
) -> LoadedModel:
    """The card's cache and bytes are the shard's own."""
    plan = plan_model(checkpoint, backend, weight_format, shard)
    checkpoint, blueprint, weight_format, model, image_encoder, layers, rules, ignored = plan
    quantization = load_layers(layers, checkpoint.tensors, rules, ignored, calibrated)

    spec, vision = blueprint.spec, blueprint.vision
    card = ModelCard(
        family=checkpoint.config.values["model_type"],
        backend=backend.name,
        weights=weight_format,
        vocab_size=spec.vocab_size,
        context_length=spec.context_length,
        embedding_width=spec.embedding_width,
        eos_token_ids=tuple(token for token in _eos_ids(checkpoint, blueprint) if 0 <= token < spec.vocab_size),
        cache=model.cache_spec(),
        weight_bytes=size_in_bytes(model) + (0 if image_encoder is None else size_in_bytes(image_encoder)),
        streamed_bytes=model.streamed_bytes(),
        vision=vision.card if vision else None,
        other_formats=other_formats(layers.values()),
        calibration=calibrated.name if calibrated else None,
        rotary_switch=spec.transformer.rotary_switch,
        rotary_axes=spec.rotary_axes,
        quantization=quantization,
        encoder=EncoderCard(spec.context_length, _start_id(checkpoint, blueprint)) if blueprint.encoder else None,
    )
    return LoadedModel(card, model, image_encoder)


def choose_format(tensors: Tensors, backend: Backend, asked: WeightFormat | None) -> WeightFormat:
    """A quantised file runs as it is, or as floats. It is not rounded again."""
    stored = tensors.quantized_format()
    if stored is None:
        return asked or auto_format(tensors.stored_format(), backend)
    own: WeightFormat = next((name for name in WEIGHT_FORMATS if name == stored), "int8")
    if asked in QUANTIZED_FORMATS and asked != own:
        raise RequestError(
            f"The checkpoint is quantised already, and loads as {stored}, so weights cannot be {asked!r}. "
            "Leave weights out, ask for a float format, or load the model that it was made from."
        )
    return asked or own


def read_blueprint(checkpoint: Checkpoint) -> Blueprint:
    config = checkpoint.config
    family = find_family(config)
    check_method_was_read(config, checkpoint.tensors)
    blueprint = family(config, checkpoint.tensors)
    # After the family, which can name what it refuses more exactly.
    for section in (config, blueprint.text_config or config):
        section.forbid("pruned_heads", "per_layer_config")
        if not blueprint.encoder:
            section.forbid("is_encoder_decoder")
        if not section.flag("is_causal", True):
            section.refuse("is_causal", "absent or true")
    return blueprint


def _check_heads(blueprint: Blueprint, ranks: int) -> None:
    if blueprint.encoder and ranks > 1:
        raise RequestError(
            "An encoder-decoder such as T5 runs in one process, so it cannot take tensor_parallel. Leave that out."
        )
    stack = blueprint.spec.transformer
    # The KV heads divide the query heads, so they decide for both.
    sizes = (stack.kv_heads, min(layer.intermediate for layer in stack.layer_specs), blueprint.spec.vocab_size)
    if not can_share(ranks, *sizes):
        fitting = [count for count in range(1, stack.kv_heads + 1) if can_share(count, *sizes)]
        raise RequestError(
            f"The model's attention heads ({stack.heads}) and key-value heads ({stack.kv_heads}) do not divide "
            f"among {ranks} ranks. Values of tensor_parallel that work: {', '.join(map(str, fitting))}."
        )


def _check_groups(blueprint: Blueprint, tensors: Tensors, ranks: int) -> None:
    if tensors.quantized_format() not in (None, "int8") and cuts_groups(blueprint.spec.transformer, ranks):
        raise RequestError(
            f"The checkpoint is quantised, and {ranks} ranks would cut its matrices inside a group of {GROUP} inputs. "
            "Lower tensor_parallel, or ask for weights in a float format."
        )


def decoder_rules(
    blueprint: Blueprint, model: CausalLM, tensors: Tensors, embedding_keys: _Keys, head_keys: _Keys
) -> list[Rule]:
    """The family's rules, with those of `stack` shared among the model's stacks, and the vocabulary's."""
    rules = [rule for rule in blueprint.rules if not rule.target.startswith("stack.")]
    for index, stack in enumerate(model.stacks):
        rules += [
            replace(
                rule,
                target=rule.target.replace("stack", f"stacks.{index}", 1),
                first_layer=rule.first_layer + stack.spec.first_cache_layer,
            )
            for rule in blueprint.rules
            if rule.target.startswith("stack.")
        ]
    added = blueprint.added_vocabulary
    parts = (blueprint.spec.vocab_size - added.size, added.size) if added else None
    for name, keys in [("head", head_keys)] + [("embedding", embedding_keys)] * (model.embedding is not None):
        # Rows are looked up in their columns' order, so a table with an order of its own is taken as floats.
        is_ordered = any(tensors.entries[key].input_order is not None for key in keys if key in tensors)
        transform = np.asarray if is_ordered and keys == embedding_keys else None
        rules.append(Rule(f"{name}.matrix.weight", keys, parts=parts, transform=transform))
    return rules


def _vocabulary_keys(blueprint: Blueprint, tensors: Tensors) -> tuple[_Keys, _Keys]:
    """Of the parts of the embedding, and of those of the head."""
    pairs = [(it.embedding_key, it.head_key) for it in (blueprint, blueprint.added_vocabulary) if it]
    if blueprint.tied:
        pairs = [_tied_keys(tensors, *pair) for pair in pairs]
    return tuple(embedding for embedding, _ in pairs), tuple(head for _, head in pairs)


def _tied_keys(tensors: Tensors, embedding: str, head: str) -> tuple[str, str]:
    """A tied matrix may be stored under either name, or both. Two that differ are not tied after all."""
    if embedding not in tensors and head in tensors:
        return head, head
    if head in tensors and (tensors.is_quantized(embedding) or tensors.is_quantized(head)):
        return embedding, head
    if head in tensors and not np.array_equal(tensors.read(embedding), tensors.read(head)):
        return embedding, head
    return embedding, embedding


def _start_id(checkpoint: Checkpoint, blueprint: Blueprint) -> int:
    """The decoder's first token. generation_config.json comes first, and T5 starts from its padding by default."""
    config = checkpoint.generation
    if "decoder_start_token_id" not in config.values:
        config = blueprint.text_config or checkpoint.config
    key = config.spelling("decoder_start_token_id", "pad_token_id")
    token = config.values.get(key, 0)
    if type(token) is not int or not 0 <= token < blueprint.spec.vocab_size:
        config.refuse(key, f"a token id below {blueprint.spec.vocab_size}")
    return token


def _eos_ids(checkpoint: Checkpoint, blueprint: Blueprint) -> tuple[int, ...]:
    """generation_config.json comes first, then the top level of config.json, then the decoder's section."""
    config = checkpoint.config
    if not (blueprint.top_level_eos and "eos_token_id" in config.values):
        config = blueprint.text_config or config
    eos = () if config.is_null("eos_token_id") else config.token_ids("eos_token_id", blueprint.default_eos)
    return checkpoint.generation.token_ids("eos_token_id", eos)
