"""Turns the caller's limits into a scheduler."""

from typing import NamedTuple

from paddle_infer.batch import BLOCK_TOKENS, blocks_for
from paddle_infer.engine.blocks import BlockManager
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.errors import BackendError, OutOfMemoryError, RequestError
from paddle_infer.machine import mappable_bytes, memory_bytes
from paddle_infer.ops import gpu
from paddle_infer.ops.host import CPU
from paddle_infer.options import EngineOptions
from paddle_infer.runtime.interface import RunnerLike


class _StepLimits(NamedTuple):
    tokens: int  # Unless the caller sets step_tokens.
    logits_bytes: int


# The CUDA kernels need large steps to fill a card, and leave the logits on it: 256 MB is 523 rows of 128,256 tokens.
_CUDA_STEP = _StepLimits(4096, 256 << 20)
# Also for the portable backend on a GPU, which keeps unfused float32 activations and downloads every logit.
_HOST_STEP = _StepLimits(512, 16 << 20)
# An encoder alone holds up no stream, so a narrow one takes more tokens, which spreads a step's fixed costs.
_ENCODER_STEP_VALUES = 2048 * 384
_FEWEST_LOGIT_ROWS = 32
_OTHER_DEVICE_CACHE_BYTES = 2 << 30  # For a device that cannot be asked how much it has free.
# Pages come in hundreds and share no prefix, so they would fill any cache, and a larger one would not speed them up.
_PAGE_CACHE_BYTES, _PAGE_CACHE_TOKENS = 384 << 20, 16384  # Whichever is more.
_MOST_FULL_CONTEXTS = 1024
_MOST_BLOCKS = 1 << 24


def new_scheduler(runner: RunnerLike, options: EngineOptions) -> Scheduler:
    card, cache_bytes = runner.card, options.cache_bytes
    assert not isinstance(cache_bytes, str)
    blocks = _budget(runner, cache_bytes) // runner.block_bytes
    if cache_bytes is None:
        context = card.context_length + (card.encoder.context_length if card.encoder else 0)
        blocks = min(blocks, _MOST_FULL_CONTEXTS * blocks_for(context))
        if card.patches and runner.backend.place is CPU:
            blocks = min(blocks, max(_PAGE_CACHE_BYTES // runner.block_bytes, blocks_for(_PAGE_CACHE_TOKENS)))
    if blocks == 0:
        raise RequestError(f"cache_bytes must be at least {runner.block_bytes}, which holds {BLOCK_TOKENS} tokens.")
    limits = _CUDA_STEP if runner.backend.name == "cuda" else _HOST_STEP
    for_encoder = min(_ENCODER_STEP_VALUES // card.embedding_width, _CUDA_STEP.tokens) if card.bidirectional else 0
    step_tokens = options.step_tokens or max(limits.tokens, for_encoder)
    step_rows = max(_FEWEST_LOGIT_ROWS, limits.logits_bytes // (4 * card.output_width))
    manager = BlockManager(min(blocks, _MOST_BLOCKS), options.prefix_caching and not card.bidirectional)
    if cache_bytes is not None or runner.backend.place is not CPU:  # The memory was granted, or is taken anyway.
        manager.keep_all_prefixes()
    return Scheduler(manager, step_tokens, step_rows, card.rotary_switch)


def _budget(runner: RunnerLike, asked: int | None) -> int:
    place = runner.backend.place
    if place is CPU:
        return _host_budget(asked, runner.block_bytes)
    if not gpu.is_gpu(place):
        return _OTHER_DEVICE_CACHE_BYTES if asked is None else asked
    # It is all allocated at once, so by default half stays free for the activations and for other models.
    free, device = runner.free_gpu_bytes(), gpu.device_name(place) if runner.ranks == 1 else "the set of GPUs"
    if asked is not None and asked > free:
        raise RequestError(f"cache_bytes is {asked}, but {device} has {free} bytes free beside the weights. Lower it.")
    if asked is None and free // 2 < runner.block_bytes:
        raise BackendError(
            f"{device} has {free} bytes free beside the weights, too few for a cache. Load int8 or int4 weights, "
            "or use the device 'cpu'."
        )
    return free // 2 if asked is None else asked


def _host_budget(asked: int | None, block_bytes: int) -> int:
    memory, mappable = memory_bytes(), mappable_bytes()
    if asked is not None and asked > memory:
        raise RequestError(f"cache_bytes is {asked}, but this machine has {memory} bytes of memory. Lower it.")
    if mappable is None:
        return memory // 4 if asked is None else asked
    # The whole cache is mapped at once, so by default half of the room stays for threads and activations.
    limit = f"this process may map only {mappable} more bytes, under `ulimit -v`, `ulimit -d` or strict overcommit"
    if asked is not None and asked > mappable:
        raise RequestError(f"cache_bytes is {asked}, but {limit}. Lower it, or raise that limit.")
    if asked is None and mappable // 2 < block_bytes:
        raise OutOfMemoryError(f"There is no room for a cache: {limit}. Raise that limit, or load smaller weights.")
    return min(memory // 4, mappable // 2) if asked is None else asked
