"""Saves a model's step as a static program."""

import warnings
from pathlib import Path

import paddle
from paddle import Tensor
from paddle.static import InputSpec

from paddle_infer.batch import Step
from paddle_infer.config import ModelCard
from paddle_infer.models.causal_lm import CausalLM


@paddle.jit.not_to_static
def _trace(model: CausalLM, inputs: list[Tensor]) -> Tensor:
    """Runs as plain Python: the model's only control flow on tensors is an explicit loop op."""
    return model.forward(Step(*inputs[:-1]), inputs[-1])


class _Program(paddle.nn.Layer):
    def __init__(self, model: CausalLM) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return _trace(self.model, inputs)


def save_program(model: CausalLM, card: ModelCard, stem: Path) -> None:
    """Writes STEM.json and STEM.pdiparams. The inputs are the step's fields and then the cache."""
    special = {"embeds": ([None, card.embedding_width], "float32"), "block_tables": ([None, None], "int32")}
    inputs = [InputSpec(*special.get(name, ([None], "int32")), name) for name in Step._fields]
    inputs.append(InputSpec([card.cache.layers, None, *card.cache.block_shape], card.cache.dtype, "cache"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"paddle\.")
        program = paddle.jit.to_static(_Program(model), input_spec=[inputs], full_graph=True)
        paddle.jit.save(program, str(stem))
