"""What a rank can be told to do. All ranks compute whole logits and features, and rank 0 reports them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import paddle
from paddle import Tensor

from paddle_infer.batch import Array, Run
from paddle_infer.card import ModelCard
from paddle_infer.errors import BackendError
from paddle_infer.layers.cache import KVCache
from paddle_infer.layers.calibrated import CalibratedMatrices
from paddle_infer.models.source import ModelSource
from paddle_infer.ops import paddle_internals
from paddle_infer.ops.selection import select_backend
from paddle_infer.query import Answers, Query
from paddle_infer.runtime.dynamic import DynamicRunner
from paddle_infer.runtime.export.predictor import PredictorRunner
from paddle_infer.runtime.export.writing import save_programs
from paddle_infer.runtime.parallel.process import Rank
from paddle_infer.runtime.runner import Runner
from paddle_infer.specs import Shard, WeightFormat

_DEFAULT_RING, _SUM = 0, 0


class RankSource(NamedTuple):
    """What each rank loads, and how."""

    model: ModelSource
    exported: bool
    weight_format: WeightFormat | None
    backend: str
    first_gpu: int | None
    threads: int  # Of one rank.
    calibrated: CalibratedMatrices | None = None


class ArrayKey(int):
    """Stands for an array of a run's inputs, which would be too large to send with every step."""


class SentStep(NamedTuple):
    runs: list[Run]  # With keys in place of their arrays.
    arrays: dict[int, Array | None]  # None for one that the last step on this cache had too.
    copies: list[tuple[int, int]]  # Of blocks, before the step.


class _HeldCache(NamedTuple):
    runner: Runner
    cache: KVCache
    arrays: dict[int, Array]


def all_reduce(partial: Tensor) -> Tensor:
    """Takes float32: over gloo, float16 sums to infinity. It may overwrite `partial`."""
    if not paddle.in_dynamic_mode():
        # A saved program loses `dist.all_reduce`.
        return paddle_internals.traced_all_reduce(partial, _DEFAULT_RING, _SUM)
    # Not the raw op: run eagerly under paddlepaddle-gpu, it casts the gloo communicator of CPU ranks to NCCL's.
    paddle.distributed.all_reduce(partial)
    return partial


def join(rank: Rank, on_gpus: bool) -> None:
    paddle.disable_signal_handler()
    # Paddle makes its store once, and as rank 0 it would serve it rather than use the engine's.
    os.environ["PADDLE_TRAINER_ID"] = "1"
    store = paddle_internals.global_store()
    os.environ["PADDLE_TRAINER_ID"] = str(rank.index)
    paddle.distributed.init_parallel_env()
    if on_gpus:
        # Exported programs look up their communicator by the ring's number. Only gloo registers one by itself.
        paddle_internals.register_nccl_communicator(store, str(_DEFAULT_RING), rank.index, rank.size)
    if (total := all_reduce(paddle.ones([1], "float32")).item()) != rank.size:
        raise BackendError(f"a sum of {rank.size} ones over the ranks gave {total}")


def load(rank: Rank, key: int, source: RankSource) -> ModelCard:
    device = "cpu" if source.first_gpu is None else f"gpu:{source.first_gpu + rank.index}"
    backend, shard = select_backend(source.backend, device), Shard(rank.index, rank.size, all_reduce)
    rank.held[key] = runner = (
        PredictorRunner(source.model.path, source.threads, backend=backend, shard=shard)
        if source.exported
        else DynamicRunner(
            source.model.read_checkpoint(), backend, source.weight_format, source.threads, shard, source.calibrated
        )
    )
    return runner.card


def save(rank: Rank, model: int, folder: Path) -> None:
    save_programs(rank.held[model], folder)


def free_gpu_bytes(rank: Rank, model: int) -> int:
    return int(rank.held[model].free_gpu_bytes())


def new_cache(rank: Rank, key: int, model: int, blocks: int) -> None:
    runner = rank.held[model]
    rank.held[key] = _HeldCache(runner, runner.new_cache(blocks), {})


def step(rank: Rank, cache_key: int, sent: SentStep, query: Query | None) -> Answers | Array | None:
    """With no query, the logits."""
    runner, cache, known = rank.held[cache_key]
    arrays = {key: known[key] if array is None else array for key, array in sent.arrays.items()}
    rank.held[cache_key] = _HeldCache(runner, cache, arrays)
    for source, target in sent.copies:
        cache.copy_block(source, target)
    runs = [run._replace(inputs=run.inputs.with_each(ArrayKey, arrays.__getitem__)) for run in sent.runs]
    if rank.index == 0:
        return runner.run(runs, cache) if query is None else runner.answer(runs, cache, query)
    runner.run_packed(runner.pack(runs), cache)
    return None


def encode_tile(rank: Rank, model: int, pixels: Array) -> tuple[Array, Array] | None:
    encoded = rank.held[model].encode_tile(pixels)
    return encoded if rank.index == 0 else None


def embed_patches(rank: Rank, key: int, model: int, images: Sequence[Array]) -> None:
    rank.held[key] = rank.held[model].embed_patches(images)


def run_tower(rank: Rank, model: int, state: int, first: int, stop: int) -> None:
    rank.held[model].run_tower(rank.held[state], first, stop)


def project(rank: Rank, model: int, state: int) -> list[tuple[Array, Array]] | None:
    projected = rank.held[model].project(rank.held[state])
    return projected if rank.index == 0 else None


def synchronize(rank: Rank) -> None:
    """Once it is answered, all earlier calls are done, and what was dropped is freed."""
