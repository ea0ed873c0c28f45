"""Runs a model that is split over rank processes."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from paddle_infer.batch import Array, Run
from paddle_infer.errors import BackendError, RankError
from paddle_infer.layers.cache import block_bytes
from paddle_infer.layers.calibrated import CalibratedMatrices
from paddle_infer.machine import threads_of_a_rank
from paddle_infer.models.source import ModelSource
from paddle_infer.ops import gpu
from paddle_infer.ops.backend import Backend
from paddle_infer.ops.host import CPU
from paddle_infer.progress import progress_bar
from paddle_infer.query import Answers, Query
from paddle_infer.runtime.parallel import commands
from paddle_infer.runtime.parallel.commands import ArrayKey, RankSource, SentStep
from paddle_infer.runtime.parallel.group import RankGroup
from paddle_infer.specs import WeightFormat


class ShardedCache:
    """Stands for a cache on each rank, which holds that rank's heads of every block."""

    def __init__(self, group: RankGroup, model: int, blocks: int) -> None:
        self.key = group.new_key(self)
        self._copies: list[tuple[int, int]] = []
        self._sent_arrays: dict[int, Array] = {}  # Holding them keeps their ids from being used again.
        self._group = group
        group.call(commands.new_cache, self.key, model, blocks)

    def copy_block(self, source: int, target: int) -> None:
        self._copies.append((source, target))

    def step(self, runs: Sequence[Run], query: Query | None) -> Any:
        # Should the call be interrupted, the next one counts on nothing.
        copies, known, self._copies, self._sent_arrays = self._copies, self._sent_arrays, [], {}
        arrays: dict[int, Array] = {}

        def key_of(array: Array) -> ArrayKey:
            arrays[id(array)] = array
            return ArrayKey(id(array))

        sent_runs = [run._replace(inputs=run.inputs.with_each(np.ndarray, key_of)) for run in runs]
        step = SentStep(sent_runs, {key: None if key in known else array for key, array in arrays.items()}, copies)
        answer = self._group.call(commands.step, self.key, step, query, collective=True)[0]
        self._sent_arrays = arrays
        return answer


class ShardedPass:
    """Stands for a pass through the tower, whose rows every rank holds."""

    def __init__(self, group: RankGroup) -> None:
        self.key = group.new_key(self)


class ParallelRunner:
    """`backend` is like rank 0's. No op runs in this process."""

    def __init__(self, group: RankGroup, source: RankSource, backend: Backend) -> None:
        self._group, self._source, self._key = group, source, group.new_key(self)
        cards = group.call(commands.load, self._key, source)
        self.card = cards[0]
        if not source.exported:  # An export's manifest has the totals already.
            self.card = replace(
                self.card,
                weight_bytes=sum(card.weight_bytes for card in cards),
                streamed_bytes=sum(card.streamed_bytes for card in cards),
            )
        self.backend = backend
        self.ranks = group.size
        self.exported = source.exported
        self.threads = group.size * source.threads
        self.block_bytes = group.size * block_bytes(self.card.cache)

    def new_cache(self, blocks: int) -> ShardedCache:
        return ShardedCache(self._group, self._key, blocks)

    def answer(self, runs: Sequence[Run], cache: ShardedCache, query: Query) -> Answers:
        return cache.step(runs, query)

    def run(self, runs: Sequence[Run], cache: ShardedCache) -> Array:
        return cache.step(runs, None)

    def encode(self, runs: Sequence[Run], cache: ShardedCache) -> None:
        raise AssertionError("Loading refuses to split an encoder-decoder.")

    def encode_tile(self, pixels: Array) -> tuple[Array, Array]:
        encoded = self._group.call(commands.encode_tile, self._key, pixels, collective=True)[0]
        assert encoded is not None
        return encoded

    def embed_patches(self, images: Sequence[Array]) -> ShardedPass:
        state = ShardedPass(self._group)
        self._group.call(commands.embed_patches, state.key, self._key, images)
        return state

    def run_tower(self, state: ShardedPass, first: int, stop: int) -> None:
        self._group.call(commands.run_tower, self._key, state.key, first, stop, collective=True)

    def project(self, state: ShardedPass) -> list[tuple[Array, Array]]:
        projected = self._group.call(commands.project, self._key, state.key, collective=True)[0]
        assert projected is not None
        return projected

    def free_gpu_bytes(self) -> int:
        """The caches are of one size, so the fullest GPU decides."""
        return self.ranks * min(self._group.call(commands.free_gpu_bytes, self._key))

    def check_alive(self) -> None:
        self._group.check_alive()

    def close(self) -> None:
        self._group.close()

    def save_programs(self, folder: Path) -> None:
        try:
            self._group.call(commands.save, self._key, folder)
        except BaseException:
            self._synchronize()  # After Ctrl-C the ranks are still writing, into a folder that is about to be removed.
            raise

    @contextmanager
    def beside(self, export: Path) -> Iterator["ParallelRunner"]:
        """Loads an export of this model into the same ranks, for a while."""
        try:
            source = self._source._replace(model=ModelSource(export), exported=True)
            other = ParallelRunner(self._group, source, self.backend)
            try:
                yield other
            finally:
                self._group.drop(other._key)
        finally:
            self._synchronize()

    def _synchronize(self) -> None:
        with suppress(RankError):
            self._group.call(commands.synchronize)


def start_runner(
    model: ModelSource,
    ranks: int,
    backend: Backend,
    weight_format: WeightFormat | None,
    threads: int,
    calibrated: CalibratedMatrices | None = None,
) -> ParallelRunner:
    """Its ranks end when it is closed or dropped, and with this process. They share the `threads`."""
    first_gpu = first_rank_gpu(backend, ranks)
    source = RankSource(
        model.absolute(),
        model.exported,
        weight_format,
        backend.name,
        first_gpu,
        threads_of_a_rank(threads, ranks),
        calibrated,
    )
    with progress_bar(f"Loading on {ranks} ranks", None):
        group = start_group(ranks, first_gpu)
        try:
            runner = ParallelRunner(group, source, backend)
        except BaseException:
            group.close()
            raise
        weakref.finalize(runner, group.close)
    return runner


def start_group(ranks: int, first_gpu: int | None) -> RankGroup:
    group = RankGroup(ranks, first_gpu)
    try:
        group.call(commands.join, first_gpu is not None, collective=True)
        group.end_rendezvous()
    except BaseException:
        group.close()
        raise
    return group


def first_rank_gpu(backend: Backend, ranks: int) -> int | None:
    """Each rank takes a GPU, counting up from the backend's. Ranks on GPUs have never run."""
    if backend.place is CPU:
        return None
    name = gpu.device_name(backend.place)
    if not gpu.is_gpu(backend.place):
        raise BackendError(f"tensor_parallel runs on CPUs and GPUs, not on {name}. Use the device 'cpu'.")
    first = int(backend.place.get_device_id())
    if first + ranks > gpu.gpu_count():
        raise BackendError(
            f"tensor_parallel={ranks} needs a GPU for each rank, from {name} up, but Paddle sees {gpu.gpu_count()}. "
            "Lower it, check CUDA_VISIBLE_DEVICES, or use the device 'cpu'."
        )
    return first
