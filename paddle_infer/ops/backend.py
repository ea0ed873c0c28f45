"""The op set. A backend binds each op to its weights once, so that a step pays only for the call."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import paddle
from paddle import Tensor

from paddle_infer.batch import Array, Step
from paddle_infer.card import CacheSpec
from paddle_infer.errors import CheckpointError
from paddle_infer.ops import gpu
from paddle_infer.ops.paddle_internals import Place
from paddle_infer.quantization import MatrixFormat, QuantizedMatrix
from paddle_infer.query import Draw
from paddle_infer.specs import AllReduce, CrossAttentionSpec, LinearSpec, TransformerSpec, WeightFormat

EmbedOp = Callable[[Tensor, Tensor | None], Tensor]
LinearOp = Callable[[Tensor], Tensor]
CrossAttentionOp = Callable[[Tensor, Tensor, Tensor], Tensor]


class TransformerOp(Protocol):
    def __call__(self, hidden: Tensor, step: Step[Tensor], cache: Tensor, **extras: Tensor) -> Tensor: ...


class UnfitWeightsError(CheckpointError):
    """A matrix has values that its format cannot hold."""


def sums_branches_together(spec: TransformerSpec, has_vector: Callable[[str], bool]) -> bool:
    """Whether a layer needs one all-reduce, not two: no norm may come between its branches' outputs and their sum."""
    between = ("attention.branch_norm", "attention.post_norm", "feed_forward.branch_norm")
    return spec.kind.parallel_residual and not any(has_vector(f"{norm}.weight") for norm in between)


def order_name(matrix_name: str) -> str:
    """Of the vector that tells which input each of the matrix's columns multiplies."""
    return matrix_name.removesuffix(".weight") + ".input_order"


class Weights(paddle.nn.Layer, ABC):
    """The named matrices and vectors of `layers` like layers, in a backend's own layout."""

    def __init__(self, weight_format: WeightFormat, layers: int) -> None:
        super().__init__()
        self.weight_format = weight_format
        self.layers = layers
        self.formats: dict[str, dict[int, MatrixFormat]] = {}  # Of each stored matrix, by name and layer.

    def store_matrix(
        self,
        name: str,
        layer: int,
        values: Array | QuantizedMatrix,
        gated: bool = False,
        input_scales: Array | None = None,
        *,
        weight_format: WeightFormat | None = None,
    ) -> None:
        """Stores a matrix [outputs, inputs]. Raises UnfitWeightsError if a value is not finite or does not fit.

        Floats are multiplied by the scales, and rounded to `weight_format`, by default that of the whole.
        A quantised matrix keeps its own format and levels.
        """
        if not isinstance(values, QuantizedMatrix):
            self._store_floats(name, layer, values, gated, input_scales, weight_format or self.weight_format)
            return
        if input_scales is not None or weight_format is not None:
            raise ValueError("A quantised matrix is stored as it is, so it takes no input_scales or weight_format.")
        if not values.is_finite():
            raise UnfitWeightsError
        self._store_levels(name, layer, values, gated)
        if values.input_order is not None:
            self._store_order(order_name(name), layer, values.input_order)

    def _store_order(self, name: str, layer: int, order: Array) -> None:
        self.store_vector(name, layer, order)

    @abstractmethod
    def _store_floats(
        self, name: str, layer: int, values: Array, gated: bool, input_scales: Array | None, weight_format: WeightFormat
    ) -> None: ...

    @abstractmethod
    def _store_levels(self, name: str, layer: int, matrix: QuantizedMatrix, gated: bool) -> None: ...

    @abstractmethod
    def store_vector(self, name: str, layer: int, values: Array) -> None:
        """Takes float32 or int32 values, and keeps their type."""


class Backend(Protocol):
    """Activations are float32 `[tokens, width]` on every backend."""

    name: str
    instruction_set: str | None
    place: Place
    reads_on_device: bool  # A step's inputs go up in one copy, and only the answers to its query come back.

    def use_threads(self, threads: int) -> None:
        """Applies to the ops that the calling thread runs next."""

    def new_weights(self, weight_format: WeightFormat, layers: int = 1) -> Weights: ...

    def cache_spec(self, spec: TransformerSpec, dtype: str) -> CacheSpec: ...

    def embed(self, spec: LinearSpec, weights: Weights) -> EmbedOp:
        """(ids, overrides) -> rows of `matrix.weight`, times any `row_factors`. Id -1 - n takes override n."""

    def linear(self, spec: LinearSpec, weights: Weights) -> LinearOp:
        """Reads `matrix.weight` and, if they are there, `matrix.bias`, `norm.weight` and `norm.bias`."""

    def transformer(
        self, spec: TransformerSpec, weights: Weights, all_reduce: AllReduce | None = None
    ) -> TransformerOp:
        """(hidden, step, cache) -> the step's wanted rows after all layers. Updates the cache in place.

        The layers are all of one kind.
        With `all_reduce`, the spec and the weights are one rank's, and each branch's output is summed over the ranks.

        A stack with cross-attention takes two int32 extras: `cross_block_tables` [sequences, blocks], the blocks that
        `write_cache` filled for each sequence, and `cross_lengths` [sequences], the rows in them. That attention has
        the layer's scale, and no rotary, head norms, position bias, window or soft cap.

        A stack whose rotary has `axes` takes the int32 extra `rotary_positions` [tokens, axes], in place of the step's.
        """

    def write_cache(
        self,
        spec: TransformerSpec,
        weight_format: WeightFormat,
        layer: int,
        keys_and_values: Tensor,
        step: Step[Tensor],
        cache: Tensor,
    ) -> Tensor:
        """Stores [tokens, 2 * kv heads * head size] where that layer would cache the step's tokens. Returns the cache.

        It writes in place. A traced program must go on with the returned cache, so that the write is kept.
        """

    def cross_attention(self, spec: CrossAttentionSpec, weights: Weights) -> CrossAttentionOp:
        """(queries, memory of keys and values, each token's first row and row count) -> the attended values."""

    def sample(self, logits: Array, draws: Sequence[Draw]) -> list[int]:
        """A token for each draw, or -1 if its row is not finite. Filters keep all tokens that tie at their edge."""

    def draw(self, logits: Tensor, draws: Tensor) -> Tensor:
        """`sample` for a traced program: float64 [draws, the fields of a Draw] -> int32 [draws]."""


def float32_products(backend: Backend) -> contextlib.AbstractContextManager[None]:
    """Keeps TF32 out of the backend's products. Only the portable backend uses Paddle's matmul."""
    if backend.name == "portable" and gpu.is_gpu(backend.place):
        return gpu.exact_products()
    return contextlib.nullcontext()


@contextlib.contextmanager
def computing_on(backend: Backend) -> Iterator[None]:
    """Surrounds every eager call of a backend's ops."""
    with gpu.on_device(backend.place), float32_products(backend):
        yield
