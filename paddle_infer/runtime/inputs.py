"""The inputs that a model's programs declare. Loaded and exported models are both fed by these names."""

from collections.abc import Mapping
from typing import NamedTuple

from paddle import Tensor

from paddle_infer.batch import Step
from paddle_infer.card import ONE_ROW_POOLINGS, ModelCard, VisionCard
from paddle_infer.models.causal_lm import CausalLM
from paddle_infer.models.encoder_decoder import EncoderDecoder
from paddle_infer.models.encoders.pooling import PooledModel

# The inputs of a step that go to its stacks by name, as `Backend.transformer` describes.
_STACK_EXTRAS = ("cross_block_tables", "cross_lengths", "rotary_positions")
# Those that only an embedder or a reranker takes, as `PooledModel.forward` does.
_POOLED_EXTRAS = ("wanted_texts", "token_types")
# All that a runner can feed to a step.
KNOWN_STEP_INPUTS = frozenset({*Step._fields, "cache", "memory", "memory_spans", *_STACK_EXTRAS, *_POOLED_EXTRAS})


class Input(NamedTuple):
    shape: tuple[int | None, ...] = (None,)  # None for a size that varies.
    dtype: str = "int32"


def packed_inputs(card: ModelCard) -> dict[str, Input]:
    """What every step starts with, and all that the encoder of an encoder-decoder takes."""
    return {
        "token_ids": Input(),
        "embeds": Input((None, card.embedding_width), "float32"),
        "positions": Input(),
        "offsets": Input(),
        "past_lengths": Input(),
        "prefix_lengths": Input(),
        "block_tables": Input((None, None)),
        "wanted_rows": Input(),
        "cache": Input((card.cache.layers, None, *card.cache.block_shape), card.cache.dtype),
    }


def step_inputs(card: ModelCard) -> dict[str, Input]:
    """Users' scripts feed these by position, so a new input goes last, and only to the models that need it."""
    inputs = packed_inputs(card)
    if card.encoder:
        inputs |= {"cross_block_tables": Input((None, None)), "cross_lengths": Input()}
    if card.vision and card.vision.cross_attention:
        inputs |= {"memory": Input((None, card.vision.feature_width), "float32"), "memory_spans": Input((None, 2))}
    if card.embedding and card.embedding.pooling not in ONE_ROW_POOLINGS:
        inputs["wanted_texts"] = Input()
    if card.reranker and card.reranker.token_types:
        inputs["token_types"] = Input()
    if card.rotary_axes:
        inputs["rotary_positions"] = Input((None, card.rotary_axes))
    return inputs


def vision_inputs(card: VisionCard) -> dict[str, Input]:
    """A tower of patches runs one stage a call, and each stage reads only some of its inputs."""
    if not (tower := card.patches):
        return {"pixels": Input((3, card.image_size, card.image_size), "float32")}
    table = {"position_weights": Input((None, tower.position_side**2), "float32")} if tower.position_side else {}
    return {
        "stage": Input((1,)),
        "patches": Input((None, 3 * tower.patch_size**2), "float32"),
        **table,
        "hidden": Input((None, tower.width), "float32"),
        "rotary_positions": Input((None, 2)),
        "rows": Input(),
        "offsets": Input(),
        "lengths": Input(),
        "block_tables": Input((None, None)),
    }


def forward_step(model: CausalLM | PooledModel, inputs: Mapping[str, Tensor]) -> Tensor:
    """Returns the logits, or the texts' vectors or scores. The model gets None for each input it does not declare."""
    step: Step[Tensor] = Step._make(map(inputs.get, Step._fields))
    extras = {name: inputs[name] for name in (*_STACK_EXTRAS, *_POOLED_EXTRAS) if name in inputs}
    if isinstance(model, PooledModel):
        return model.forward(step, inputs["cache"], **extras)
    return model.forward(step, inputs["cache"], inputs.get("memory"), inputs.get("memory_spans"), **extras)


def encode_step(model: CausalLM, inputs: Mapping[str, Tensor]) -> Tensor:
    """Runs the encoder of an encoder-decoder. Returns the cache, which it has written in place."""
    assert isinstance(model, EncoderDecoder)
    return model.encode(Step._make(inputs[name] for name in Step._fields), inputs["cache"])
