"""What this project's rows should reach. A verdict is None where there is no target, or too little to judge by."""

from .contenders import CALIBRATED, DYNAMIC, GGUF, LLAMACPP
from .results import Comparison, Row

RATIOS = {  # to the fastest peer
    "16-bit": {"prefill": 1.1, "decode": 1.5, "batch": 1.5},
    "int8": {"prefill": 1.6, "decode": 1.7, "batch": 2.2},
    "int4": {"prefill": 2.2, "decode": 2.0, "batch": 3.0},
}
SHARE_OF_LIMIT = 0.8  # meets any target of speed
UINT4_SHARE_OF_INT4 = 0.9
MEMORY_ALLOWANCE = 450_000_000  # bytes, besides the weights and the cache in use
KL = {
    ("smollm2", "int8"): 0.012,
    ("smollm2", "int4"): 0.22,
    ("phi-1.5", "auto"): 0.001,
    ("phi-1.5", "int8"): 0.005,
    ("gpt2", "int8"): 0.05,
}
CALIBRATED_KL = {("smollm2", "int4"): 0.10, ("smollm2", "uint4"): 0.06, ("phi-1.5", "int4"): 0.04}


def is_fast_enough(comparison: Comparison, row: Row, workload: str, limit: float) -> bool | None:
    speed = row.speed(workload)
    if not row.is_ours or speed is None:
        return None
    if row.engine == GGUF.name:
        same_file = (each for each in comparison.rows if (each.engine, each.weights) == (LLAMACPP.name, row.weights))
        rival = next((each.speed(workload) for each in same_file), None)
        return None if rival is None else speed > rival
    if speed >= SHARE_OF_LIMIT * limit:
        return True
    if row.weights == "uint4":
        ours = {(each.engine, each.weights): each.speed(workload) for each in comparison.rows if each.is_ours}
        rival, ratio = ours.get((DYNAMIC.name, "int4")), UINT4_SHARE_OF_INT4
    else:
        rival, ratio = comparison.best_peer_speed(workload), RATIOS[comparison.precision][workload]
    return None if rival is None else speed >= ratio * rival


def memory_and_bound(row: Row) -> tuple[int, int] | None:
    """The peak and its bound after the workload that came closest to it, or went furthest past it."""
    pairs = [
        (each.peak_memory, each.held_memory + MEMORY_ALLOWANCE) for each in row.timings.values() if each.held_memory
    ]
    return max(pairs, key=lambda pair: pair[0] - pair[1], default=None) if row.is_ours else None


def kl_bound(model: str, row: Row) -> float | None:
    bounds = CALIBRATED_KL if row.engine == CALIBRATED.name else KL
    return bounds.get((model, row.weights)) if row.is_ours else None
