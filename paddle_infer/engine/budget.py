"""Turns the caller's limits into a scheduler."""

from paddle_infer.batch import BLOCK_TOKENS, blocks_for
from paddle_infer.engine.blocks import BlockManager
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.errors import RequestError
from paddle_infer.machine import memory_bytes
from paddle_infer.ops.host import CPU
from paddle_infer.runtime.runner import Runner

_STEP_LOGITS_BYTES = 16 << 20
_DEVICE_CACHE_BYTES = 2 << 30  # On a device the whole budget is allocated at once.
_MOST_FULL_CONTEXTS = 1024
_MOST_BLOCKS = 1 << 24


def new_scheduler(runner: Runner, cache_bytes: int | None, step_tokens: int, prefix_caching: bool) -> Scheduler:
    card, memory = runner.card, memory_bytes()
    if cache_bytes is None:
        budget = memory // 4 if runner.backend.place is CPU else _DEVICE_CACHE_BYTES
        blocks = min(budget // runner.block_bytes, _MOST_FULL_CONTEXTS * blocks_for(card.context_length))
    elif cache_bytes > memory and runner.backend.place is CPU:
        raise RequestError(f"cache_bytes is {cache_bytes}, but this machine has {memory} bytes of memory. Lower it.")
    else:
        blocks = cache_bytes // runner.block_bytes
    if blocks == 0:
        raise RequestError(f"cache_bytes must be at least {runner.block_bytes}, which holds {BLOCK_TOKENS} tokens.")
    step_rows = max(32, _STEP_LOGITS_BYTES // (4 * card.vocab_size))
    return Scheduler(BlockManager(min(blocks, _MOST_BLOCKS), prefix_caching), step_tokens, step_rows)


def check_fits(tokens: int, runner: Runner, scheduler: Scheduler) -> None:
    if blocks_for(tokens) > scheduler.blocks.capacity:
        raise RequestError(
            f"The request can need {tokens} tokens of cache, but the cache holds "
            f"{scheduler.blocks.capacity * BLOCK_TOKENS}. Raise cache_bytes to at least "
            f"{blocks_for(tokens) * runner.block_bytes}, or ask for fewer tokens."
        )
