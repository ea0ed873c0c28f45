"""The loop's inputs, and the checks of them that run in the graph."""

from typing import Generic, NamedTuple, TypeVar

import paddle
from paddle import Tensor

from paddle_infer.card import ModelCard
from paddle_infer.ops import paddle_internals
from paddle_infer.runtime.inputs import Input

T = TypeVar("T")

_BELOW_ONE = 1 - 2**-24


class LoopInputs(NamedTuple, Generic[T]):
    """In the program's order. Each is [batch] unless noted, and means what it does in SamplingParams."""

    input_ids: T  # [batch, width], padded on the right.
    lengths: T
    max_new_tokens: T
    min_new_tokens: T
    stop_token_ids: T  # [stops], for all rows. -1 stands for none.
    temperature: T
    top_k: T
    top_p: T
    min_p: T
    repetition_penalty: T
    frequency_penalty: T
    presence_penalty: T
    uniforms: T  # [batch, steps]: the random number of each new token.
    # Only if the model takes images:
    image_features: T | None = None  # [rows, embedding width], the batch's end to end.
    image_lengths: T | None = None


_INTEGERS = ("input_ids", "lengths", "max_new_tokens", "min_new_tokens", "stop_token_ids", "top_k", "image_lengths")
_NOT_BY_ROW = ("stop_token_ids", "image_features")
_MATRICES = ("input_ids", "uniforms", "image_features")


def loop_inputs(card: ModelCard) -> dict[str, Input]:
    names = [name for name in LoopInputs._fields if card.vision or not name.startswith("image_")]
    shapes = {"input_ids": (None, None), "uniforms": (None, None), "image_features": (None, card.embedding_width)}
    return {name: Input(shapes.get(name, (None,)), "int32" if name in _INTEGERS else "float32") for name in names}


def size(tensor: Tensor, axis: int = 0) -> Tensor:
    """As the program finds it when it runs."""
    return paddle.shape(tensor)[axis].astype("int32")


class Checks:
    """Raises while the program runs, with a message and, on the CPU, the index of the first row at fault.

    Paddle's own Assert has no message, and a saved program that holds one returns the wrong tensor.
    """

    def __init__(self) -> None:
        self._passed = paddle.ones([], "bool")

    def require(self, holds: Tensor, message: str) -> None:
        self._check(holds, message)
        if holds.ndim:
            # On a GPU the op tests only its first result, which all rows race to write. One element has no race.
            self._check(holds.all(), message)

    def _check(self, holds: Tensor, message: str) -> None:
        found = paddle.logical_and(holds, self._passed).astype("float32").reshape([-1])
        self._passed = paddle_internals.require_equal(found, paddle.ones_like(found), message).all()

    def after(self, tensor: Tensor) -> Tensor:
        """The same values, once the checks so far have run. A check that no result depends on is not saved."""
        return tensor * self._passed.astype(tensor.dtype)


def checked(inputs: LoopInputs[Tensor], card: ModelCard, checks: Checks) -> LoopInputs[Tensor]:
    """Checks all that needs no knowledge of the prompts' layout."""
    given = {name: tensor for name, tensor in inputs._asdict().items() if tensor is not None}
    # Paddle Inference does not hold inputs to their declared shapes.
    for name, tensor in given.items():
        shape, rank = paddle.shape(tensor), 2 if name in _MATRICES else 1
        fits = paddle.logical_and(paddle.ones_like(shape).cumsum(0).max() == rank, shape.min() > 0)
        checks.require(fits, f"{name} must be a {'matrix' if rank == 2 else 'vector'} that is not empty")
        if name not in _NOT_BY_ROW and name != "input_ids":
            checks.require(size(tensor) == size(inputs.input_ids), f"{name} must have as many rows as input_ids")
    inputs = LoopInputs(**{name: checks.after(tensor) for name, tensor in given.items()})

    def within(name: str, lowest: float, highest: float | Tensor, expected: str) -> None:
        values = getattr(inputs, name)
        holds = paddle.logical_and(values >= lowest, values <= highest)
        checks.require(holds.all(1) if name in _MATRICES else holds, f"{name} must be {expected}")

    within("lengths", 1, size(inputs.input_ids, 1), "from 1 to the width of input_ids")
    checks.require(inputs.max_new_tokens >= 1, "max_new_tokens must be at least 1")
    within("min_new_tokens", 0, inputs.max_new_tokens, "from 0 to max_new_tokens")
    within("stop_token_ids", -1, card.vocab_size - 1, f"from 0 to {card.vocab_size - 1}, or -1 for none")
    stops = checks.after(inputs.stop_token_ids) + 1
    stops = paddle.scatter(paddle.zeros([card.vocab_size + 1]), stops, paddle.ones_like(stops, "float32"))
    checks.require(
        paddle.logical_or(inputs.min_new_tokens == 0, stops[1:].min() == 0),
        "stop_token_ids must leave a token with which to reach min_new_tokens",
    )
    within("temperature", 0, 3e38, "a number of at least 0")
    checks.require(inputs.top_k >= 0, "top_k must be at least 0")
    within("top_p", 1e-37, 1, "above 0 and at most 1")
    within("min_p", 0, 1, "from 0 to 1")
    within("repetition_penalty", 1e-6, 1e6, "from 1e-6 to 1e6")
    within("frequency_penalty", -1e12, 1e12, "from -1e12 to 1e12")
    within("presence_penalty", -1e12, 1e12, "from -1e12 to 1e12")
    within("uniforms", 0, 1, "from 0 to 1")
    if card.vision:
        width = card.embedding_width
        checks.require(size(inputs.image_features, 1) == width, f"image_features must have {width} columns")
        within("image_features", -3e38, 3e38, "finite")
        within("image_lengths", 0, size(inputs.image_features), "from 0 to the rows of image_features")
    # Rounding to float32 makes 1 of some random numbers.
    return inputs._replace(uniforms=paddle.clip(inputs.uniforms, max=_BELOW_ONE))
