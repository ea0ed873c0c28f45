"""What the engine sees of a model, be it in this process or split over several."""

from collections.abc import Sequence
from typing import Any, Protocol

from paddle_infer.batch import Array, Run
from paddle_infer.card import ModelCard
from paddle_infer.ops.backend import Backend
from paddle_infer.query import Answers, Query


class Cache(Protocol):
    def copy_block(self, source: int, target: int) -> None: ...


class RunnerLike(Protocol):
    """Counts of threads and of bytes are totals over the ranks. `Runner` describes the methods."""

    card: ModelCard
    backend: Backend
    threads: int
    block_bytes: int
    ranks: int
    exported: bool

    def new_cache(self, blocks: int) -> Cache: ...

    def answer(self, runs: Sequence[Run], cache: Any, query: Query) -> Answers: ...

    def run(self, runs: Sequence[Run], cache: Any) -> Array: ...

    def encode(self, runs: Sequence[Run], cache: Any) -> None: ...

    def encode_tile(self, pixels: Array) -> tuple[Array, Array]: ...

    def embed_patches(self, images: Sequence[Array]) -> Any: ...

    def run_tower(self, state: Any, first: int, stop: int) -> None: ...

    def project(self, state: Any) -> list[tuple[Array, Array]]: ...

    def free_gpu_bytes(self) -> int: ...

    def check_alive(self) -> None: ...

    def close(self) -> None: ...
