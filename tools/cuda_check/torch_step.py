"""The step of --steps in plain Torch, with a static cache. Its timing has not run on a GPU.

It has no rotary, no biases and no gains in its norms, all in Torch's favour.
"""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tools.cuda_check.step_results import Load, Shape

EPSILON = 1e-5


class Layer(NamedTuple):
    qkv: Tensor
    attention_output: Tensor
    up: Tensor  # The gate's rows first, if there is one.
    down: Tensor


class TorchModel:
    def __init__(self, shape: Shape, device: str, dtype: torch.dtype) -> None:
        self.shape, self._device, self._dtype = shape, device, dtype
        self._head_size = shape.width // shape.heads
        sizes = [
            ((shape.heads + 2 * shape.kv_heads) * self._head_size, shape.width),
            (shape.width, shape.width),
            (shape.inner * (1 if shape.like_phi else 2), shape.width),
            (shape.width, shape.inner),
        ]
        self.layers = [Layer(*(self._matrix(*size) for size in sizes)) for _ in range(shape.layers)]
        self.head = self._matrix(shape.vocabulary, shape.width)

    def random(self, *size: int) -> Tensor:
        return torch.randn(size, device=self._device, dtype=self._dtype)

    def random_caches(self, sequences: int, length: int) -> list[Tensor]:
        return [self.random(2, sequences, self.shape.kv_heads, length, self._head_size) for _ in self.layers]

    def step(self, hidden: Tensor, caches: list[Tensor]) -> Tensor:
        """The last tokens' logits, from [sequences, tokens, width]. Several tokens must be the caches' only ones."""
        shape, tokens = self.shape, hidden.shape[1]
        for layer, cache in zip(self.layers, caches, strict=True):
            normed = self._norm(hidden)
            heads = functional.linear(normed, layer.qkv).unflatten(2, (-1, self._head_size)).transpose(1, 2)
            cache[:, :, :, -tokens:] = heads[:, shape.heads :].unflatten(1, (2, shape.kv_heads)).transpose(0, 1)
            attended = functional.scaled_dot_product_attention(
                heads[:, : shape.heads], *cache, is_causal=tokens > 1, enable_gqa=shape.kv_heads != shape.heads
            )
            hidden = hidden + functional.linear(attended.transpose(1, 2).flatten(2), layer.attention_output)
            if shape.like_phi:
                inner = functional.gelu(functional.linear(normed, layer.up), approximate="tanh")
            else:
                gate, values = functional.linear(self._norm(hidden), layer.up).chunk(2, dim=-1)
                inner = functional.silu(gate) * values
            hidden = hidden + functional.linear(inner, layer.down)
        return functional.linear(self._norm(hidden[:, -1]), self.head)

    def _matrix(self, outputs: int, inputs: int) -> Tensor:
        return self.random(outputs, inputs).mul_(inputs**-0.5)

    def _norm(self, hidden: Tensor) -> Tensor:
        norm = functional.layer_norm if self.shape.like_phi else functional.rms_norm
        return norm(hidden, [self.shape.width], eps=EPSILON)


def time_steps(shape: Shape, loads: Iterable[Load]) -> Iterator[tuple[Load, float]]:
    torch.cuda.empty_cache()
    model = TorchModel(shape, "cuda", torch.bfloat16)
    for load in loads:
        yield load, _time_as_graph(model, load)


def _time_as_graph(model: TorchModel, load: Load) -> float:
    torch.cuda.empty_cache()
    hidden = model.random(load.sequences, load.tokens, model.shape.width)
    caches = model.random_caches(load.sequences, load.past + load.tokens)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # Torch's libraries must make their plans and workspaces for this stream before the capture.
    with torch.cuda.stream(stream):
        for _ in range(2):
            model.step(hidden, caches)
    with torch.cuda.graph(graph, stream=stream):
        model.step(hidden, caches)
    return _wall_seconds(graph.replay)


def _wall_seconds(run: Callable[[], None]) -> float:
    """As WallSeconds in steps/timing.cc."""

    def once() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    busy = 0.0
    while busy < 0.05:
        busy += once()
    return statistics.median(once() for _ in range(9))
