"""Builds an embedder or a reranker from a checkpoint."""

from dataclasses import replace

import paddle

from paddle_infer.card import ModelCard, RerankerCard
from paddle_infer.checkpoint.contents import Checkpoint
from paddle_infer.checkpoint.paddlenlp import in_transformers_spelling
from paddle_infer.checkpoint.quantized.tensors import check_method_was_read
from paddle_infer.checkpoint.remap import Rule, module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.errors import CheckpointError
from paddle_infer.layers.fused import fused_layers, other_formats, size_in_bytes
from paddle_infer.layers.loading import load_layers
from paddle_infer.models.encoders.bert import ENCODERS, UNUSED_KEYS, EncoderBlueprint
from paddle_infer.models.encoders.bodies import TextEncoder
from paddle_infer.models.encoders.pipeline import Pipeline
from paddle_infer.models.encoders.pooling import Dense, DenseSpec, PooledModel
from paddle_infer.models.loader import choose_format
from paddle_infer.ops.backend import Backend
from paddle_infer.specs import WeightFormat


def load_pooled_model(
    checkpoint: Checkpoint, backend: Backend, weight_format: WeightFormat | None
) -> tuple[ModelCard, PooledModel]:
    pipeline, checkpoint = Pipeline(checkpoint.folder), in_transformers_spelling(checkpoint)
    config, tensors = checkpoint.config, checkpoint.tensors
    check_method_was_read(config, tensors)
    weight_format = choose_format(tensors, backend, weight_format)
    blueprint = config.choice("model_type", None, ENCODERS)(config, tensors)
    body, rules, ignored = TextEncoder(blueprint.spec, backend, weight_format), blueprint.rules, UNUSED_KEYS

    spec, width = body.spec, body.spec.transformer.width
    rules, embedding, reranker = [replace(rule, target=f"body.{rule.target}") for rule in rules], None, None
    if _classifies(config, tensors) and not pipeline.pools:
        activation = pipeline.score_activation(config)
        reranker = RerankerCard(activation == "Sigmoid", pipeline.lower_case, token_types=spec.token_types > 1)
        head, head_rules = _classifier(blueprint, tensors, activation, backend)
        model = PooledModel(body, ("cls",), head)
        layers, rules = fused_layers(model), rules + head_rules
    else:
        embedding, head = pipeline.embedder(width, backend)
        model = PooledModel(body, embedding.pooling, head)
        layers = {name: layer for name, layer in fused_layers(model).items() if name.startswith("body.")}
        ignored += r"|classifier\..*" * pipeline.pools
    context_length = pipeline.length_limit(spec.context_length)
    quantization = load_layers(layers, tensors, rules, ignored)
    card = ModelCard(
        family=config.values["model_type"],
        backend=backend.name,
        weights=weight_format,
        vocab_size=spec.vocab_size,
        context_length=context_length,
        embedding_width=width,
        eos_token_ids=(),
        cache=body.cache_spec(),
        weight_bytes=size_in_bytes(model),
        streamed_bytes=body.streamed_bytes() + size_in_bytes(model.head),
        other_formats=other_formats(layers.values()),
        quantization=quantization,
        embedding=embedding,
        reranker=reranker,
        bidirectional=True,
    )
    return card, model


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
