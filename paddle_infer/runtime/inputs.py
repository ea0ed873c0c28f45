"""The inputs that a model's programs declare. Loaded and exported models are both fed by these names."""

from collections.abc import Mapping
from typing import NamedTuple

from paddle import Tensor

from paddle_infer.batch import Step
from paddle_infer.card import ModelCard, VisionCard
from paddle_infer.models.causal_lm import CausalLM

# All that a runner can feed to a step.
KNOWN_STEP_INPUTS = frozenset({*Step._fields, "cache", "memory", "memory_spans"})


class Input(NamedTuple):
    shape: tuple[int | None, ...] = (None,)  # None for a size that varies.
    dtype: str = "int32"


def step_inputs(card: ModelCard) -> dict[str, Input]:
    """Users' scripts feed these by position, so a new input goes last, and only to the models that need it."""
    inputs = {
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
    if card.vision and card.vision.cross_attention:
        inputs |= {"memory": Input((None, card.vision.feature_width), "float32"), "memory_spans": Input((None, 2))}
    return inputs


def vision_inputs(card: VisionCard) -> dict[str, Input]:
    return {"pixels": Input((3, card.image_size, card.image_size), "float32")}


def forward_step(model: CausalLM, inputs: Mapping[str, Tensor]) -> Tensor:
    """Returns the logits. The model gets None for each input that it does not declare."""
    step: Step[Tensor] = Step._make(map(inputs.get, Step._fields))
    return model.forward(step, inputs["cache"], inputs.get("memory"), inputs.get("memory_spans"))
