"""Builds an embedder or a reranker from a checkpoint."""

import re
from dataclasses import replace
from typing import NamedTuple

import paddle

from paddle_infer.card import EmbeddingCard, ModelCard, RerankerCard
from paddle_infer.checkpoint.contents import Checkpoint
from paddle_infer.checkpoint.modules import MODULES_FILE
from paddle_infer.checkpoint.paddlenlp import in_transformers_spelling
from paddle_infer.checkpoint.paddlenlp_config import family_name
from paddle_infer.checkpoint.quantized.tensors import check_method_was_read
from paddle_infer.checkpoint.remap import Rule, module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.errors import CheckpointError
from paddle_infer.layers.fused import fused_layers, other_formats, size_in_bytes
from paddle_infer.layers.loading import load_layers
from paddle_infer.models.encoders.bert import ENCODERS, UNUSED_KEYS, EncoderBlueprint
from paddle_infer.models.encoders.bodies import BidirectionalEncoder, HeadlessDecoder
from paddle_infer.models.encoders.pipeline import Pipeline
from paddle_infer.models.encoders.pooling import Dense, DenseSpec, PooledModel
from paddle_infer.models.loader import choose_format, decoder_rules, read_blueprint
from paddle_infer.ops.backend import Backend
from paddle_infer.specs import WeightFormat


class _Plan(NamedTuple):
    """A model whose body is still empty, and the rules that fill it and any classifier."""

    model: PooledModel
    rules: list[Rule]
    ignored: str
    embedding: EmbeddingCard | None = None
    reranker: RerankerCard | None = None


def load_pooled_model(
    checkpoint: Checkpoint, backend: Backend, weight_format: WeightFormat | None
) -> tuple[ModelCard, PooledModel]:
    pipeline, checkpoint = Pipeline(checkpoint.folder), in_transformers_spelling(checkpoint)
    config, tensors = checkpoint.config, checkpoint.tensors
    check_method_was_read(config, tensors)
    weight_format = choose_format(tensors, backend, weight_format)
    is_encoder = family_name(config) in ENCODERS
    plan = (_plan_encoder if is_encoder else _plan_decoder)(checkpoint, pipeline, backend, weight_format)
    model, body = plan.model, plan.model.body
    context_length = pipeline.length_limit(body.spec.context_length)
    # An embedder's later modules have files of their own, and are loaded already.
    layers = {name: it for name, it in fused_layers(model).items() if plan.reranker or name.startswith("body.")}
    quantization = load_layers(layers, tensors, plan.rules, plan.ignored)
    card = ModelCard(
        family=config.values["model_type"],
        backend=backend.name,
        weights=weight_format,
        vocab_size=body.spec.vocab_size,
        context_length=context_length,
        embedding_width=body.spec.transformer.width,
        eos_token_ids=(),
        cache=body.cache_spec(),
        weight_bytes=size_in_bytes(model),
        streamed_bytes=body.streamed_bytes() + size_in_bytes(model.head),
        other_formats=other_formats(layers.values()),
        rotary_switch=body.spec.transformer.rotary_switch,
        quantization=quantization,
        embedding=plan.embedding,
        reranker=plan.reranker,
        bidirectional=is_encoder,
    )
    return card, model


def _plan_encoder(checkpoint: Checkpoint, pipeline: Pipeline, backend: Backend, weight_format: WeightFormat) -> _Plan:
    config, tensors = checkpoint.config, checkpoint.tensors
    blueprint = config.choice("model_type", None, ENCODERS)(config, tensors)
    spec, body = blueprint.spec, BidirectionalEncoder(blueprint.spec, backend, weight_format)
    rules = [replace(rule, target=f"body.{rule.target}") for rule in blueprint.rules]
    if pipeline.pools or not _classifies(config, tensors):
        embedding, head = pipeline.embedder(spec.transformer.width, backend)
        ignored = UNUSED_KEYS + r"|classifier\..*" * pipeline.pools
        return _Plan(PooledModel(body, embedding.pooling, head), rules, ignored, embedding)
    activation = pipeline.score_activation(config)
    reranker = RerankerCard(activation == "Sigmoid", pipeline.lower_case, token_types=spec.token_types > 1)
    head, head_rules = _classifier(blueprint, tensors, activation, backend)
    return _Plan(PooledModel(body, ("cls",), head), rules + head_rules, UNUSED_KEYS, reranker=reranker)


def _plan_decoder(checkpoint: Checkpoint, pipeline: Pipeline, backend: Backend, weight_format: WeightFormat) -> _Plan:
    blueprint, family = read_blueprint(checkpoint), family_name(checkpoint.config)
    spec = blueprint.spec
    ends_in_norm = any(rule.target == "head.norm.weight" for rule in blueprint.rules)
    if blueprint.vision or blueprint.encoder or spec.embedding_width != spec.transformer.width or not ends_in_norm:
        raise CheckpointError(
            f"{MODULES_FILE} makes an embedder of this {family} model, which is not supported. "
            f"Use one of {', '.join(ENCODERS)}, or a decoder of text such as qwen3."
        )
    embedding, head = pipeline.embedder(spec.transformer.width, backend)
    if embedding.pooling != ("lasttoken",):
        raise CheckpointError(
            f"The Pooling module has the mode {' and '.join(embedding.pooling)}, which is not supported on a "
            f"decoder such as {family}. Use a decoder that was trained with lasttoken, or an encoder."
        )
    body, table = HeadlessDecoder(spec, backend, weight_format), (blueprint.embedding_key,)
    rules = []
    for rule in decoder_rules(blueprint, body.decoder, checkpoint.tensors, table, table):
        if rule.target.startswith("head.norm."):
            rules.append(replace(rule, target=rule.target.replace("head", "body", 1)))
        elif rule.target != "head.matrix.bias":
            rules.append(replace(rule, target=f"body.decoder.{rule.target}"))
    unused_head = re.escape(blueprint.head_key.removesuffix("weight")) + "(weight|bias)"
    return _Plan(PooledModel(body, embedding.pooling, head), rules, f"{blueprint.ignored}|{unused_head}", embedding)


def _classifies(config: Settings, tensors: Tensors) -> bool:
    """A config that names no class leaves it to the weights."""
    if names := config.values.get("architectures"):
        return "ForSequenceClassification" in str(names)
    return any(key.startswith("classifier.") for key in tensors.entries)


def _classifier(
    blueprint: EncoderBlueprint, tensors: Tensors, activation: str, backend: Backend
) -> tuple[list[paddle.nn.Layer], list[Rule]]:
    (hidden, last), width = blueprint.classifier, blueprint.spec.transformer.width
    if (entry := tensors.entries.get(f"{last}.weight")) and entry.shape[1:] == (width,) and entry.shape[0] != 1:
        raise CheckpointError(
            f"The model is a classifier with {entry.shape[0]} labels, which is not supported. "
            "To rerank, use a cross-encoder that has one label, its score."
        )
    head = [Dense(DenseSpec(width, width, "Tanh"), backend), Dense(DenseSpec(width, 1, activation), backend)]
    return [*head], [*module("head.0.linear.matrix", hidden), *module("head.1.linear.matrix", last)]
