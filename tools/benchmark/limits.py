"""The most tokens/s that the machine's arithmetic and memory allow on a workload.

Each phase takes as long as the slower of its arithmetic and its reads. Only matrix products count, and
weights count at their nominal width, without scales and with a head of at least 8 bits. A last-level cache that
holds a good part of the weights can carry an engine past a limit that is set by reads.
"""

from .models import MODELS, Shape
from .results import Comparison, Machine
from .workloads import WORKLOADS, Workload

BYTES_PER_WEIGHT = {"16-bit": 2.0, "int8": 1.0, "int4": 0.5}
BYTES_PER_CACHE_VALUE = 2


def limits_of(comparison: Comparison, machine: Machine | None) -> dict[str, float]:
    """For each workload that was timed."""
    shape = MODELS[comparison.model].shape
    return {
        name: limit_tokens_per_second(machine, shape, comparison.precision, workload)
        for name, workload in WORKLOADS.items()
        if machine and name in comparison.workloads
    }


def limit_tokens_per_second(machine: Machine, shape: Shape, precision: str, workload: Workload) -> float:
    float_peak = max(machine.float32, machine.bfloat16)
    linear_peak = {"16-bit": float_peak, "int8": machine.int8, "int4": machine.int4}[precision]

    key_value_weights = 2 * shape.hidden * shape.key_width
    feed_forward_weights = (3 if shape.gated else 2) * shape.hidden * shape.feed_forward
    layer_weights = 2 * shape.hidden**2 + key_value_weights + feed_forward_weights
    stack_weights, head_weights = shape.layers * layer_weights, shape.vocabulary * shape.hidden
    all_weights = stack_weights + head_weights
    weight_bytes = stack_weights * BYTES_PER_WEIGHT[precision] + head_weights * max(BYTES_PER_WEIGHT[precision], 1)
    # A position whose logits nobody wants needs only its keys and values from the last layer.
    inner_weights = (shape.layers - 1) * layer_weights + key_value_weights

    def phase_seconds(products: float, attended_pairs: float, cached_tokens: float) -> float:
        arithmetic = 2 * products / linear_peak + 4 * shape.hidden * attended_pairs / float_peak
        cache_bytes = cached_tokens * shape.layers * 2 * shape.key_width * BYTES_PER_CACHE_VALUE
        return max(arithmetic, (weight_bytes + cache_bytes) / machine.bandwidth)

    lengths = workload.prompt_lengths
    sequences, prompt_tokens = len(lengths), sum(lengths)
    causal_pairs = sum(length * (length + 1) / 2 for length in lengths)
    seconds = phase_seconds(
        products=(prompt_tokens - sequences) * inner_weights + sequences * all_weights,
        attended_pairs=(shape.layers - 1) * causal_pairs + prompt_tokens,
        cached_tokens=0,
    )
    for step in range(1, workload.new_tokens):  # the first new token comes from the prefill
        context = prompt_tokens + step * sequences
        seconds += phase_seconds(sequences * all_weights, shape.layers * context, context)
    return workload.counted_tokens / seconds
