"""Turns a body's rows into one vector or score for each text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import paddle
from paddle import Tensor, geometric

from paddle_infer.batch import Step
from paddle_infer.layers.linear import FusedLinear
from paddle_infer.ops.backend import Backend
from paddle_infer.ops.elementwise import in_float64
from paddle_infer.specs import LinearSpec

ACTIVATIONS = {
    "Identity": lambda rows: rows,
    "Tanh": paddle.tanh,
    "Sigmoid": partial(in_float64, paddle.nn.functional.sigmoid),
    "ReLU": paddle.nn.functional.relu,
    "GELU": paddle.nn.functional.gelu,
    "SiLU": partial(in_float64, paddle.nn.functional.silu),
}


@dataclass(frozen=True)
class DenseSpec:
    inputs: int
    outputs: int
    activation: str  # One of ACTIVATIONS.
    residual: bool = False


class Dense(paddle.nn.Layer):
    """It is float32 in every weight format, as it sees only one row of a text."""

    def __init__(self, spec: DenseSpec, backend: Backend) -> None:
        super().__init__()
        self.spec, shape = spec, LinearSpec(spec.inputs, spec.outputs)
        self.linear = FusedLinear(shape, backend, "float32")
        self.residual = (
            FusedLinear(shape, backend, "float32") if spec.residual and spec.inputs != spec.outputs else None
        )

    def forward(self, rows: Tensor) -> Tensor:
        result = ACTIVATIONS[self.spec.activation](self.linear(rows))
        if not self.spec.residual:
            return result
        return result + (rows if self.residual is None else self.residual(rows))


class Normalize(paddle.nn.Layer):
    def forward(self, rows: Tensor) -> Tensor:
        return rows / in_float64(paddle.sqrt, (rows * rows).sum(1, keepdim=True)).clip(min=1e-12)


class Truncate(paddle.nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width

    def forward(self, rows: Tensor) -> Tensor:
        return rows[:, : self._width]


class PooledModel(paddle.nn.Layer):
    """One step of an embedder or a reranker."""

    def __init__(self, body: paddle.nn.Layer, pooling: tuple[str, ...], head: Sequence[paddle.nn.Layer]) -> None:
        super().__init__()
        self.body, self.head, self._pooling = body, paddle.nn.LayerList(head), pooling

    def forward(
        self, step: Step[Tensor], cache: Tensor, wanted_texts: Tensor | None = None, **extras: Tensor
    ) -> Tensor:
        """`wanted_texts` is the text of each wanted row. Without it, each text has one, which is its pooled vector."""
        rows = self.body(step, cache, **extras)
        if wanted_texts is not None:
            rows = paddle.concat([_pool(mode, rows, wanted_texts, step) for mode in self._pooling], axis=1)
        for layer in self.head:
            rows = layer(rows)
        return rows


def _pool(mode: str, rows: Tensor, texts: Tensor, step: Step[Tensor]) -> Tensor:
    if mode == "max":
        return geometric.segment_max(rows, texts)
    if mode == "weightedmean":
        weights = (paddle.gather(step.positions, step.wanted_rows) + 1).astype("float32").unsqueeze(1)
        return geometric.segment_sum(rows * weights, texts) / geometric.segment_sum(weights, texts)
    counts = geometric.segment_sum(paddle.ones_like(texts, "float32").unsqueeze(1), texts)
    if mode in ("mean", "mean_sqrt_len_tokens"):
        return geometric.segment_sum(rows, texts) / (counts if mode == "mean" else in_float64(paddle.sqrt, counts))
    lengths = counts.flatten().astype("int32")
    ends = lengths.cumsum(0, "int32")
    return paddle.gather(rows, ends - (lengths if mode == "cls" else 1))
