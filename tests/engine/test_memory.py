"""The host memory of the cache, and of a step's inputs."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from paddle_infer.card import CacheSpec
from paddle_infer.layers.cache import KVCache, block_bytes
from paddle_infer.ops.host import CPU, ReusedTensor, as_array

SMOLLM2 = CacheSpec(30, (3, 2, 32 * 64), "float16")
HUGE_PAGE = 2 << 20


def mappings_of(array):
    """The start, end and description of each of the system's mappings that holds a part of the array."""
    found = re.findall(r"(?ms)^([0-9a-f]+)-([0-9a-f]+) (.*?^VmFlags:.*?$)", Path("/proc/self/smaps").read_text())
    spans = [(int(start, 16), int(end, 16), text) for start, end, text in found]
    return [span for span in spans if span[0] < array.ctypes.data + array.nbytes and span[1] > array.ctypes.data]


def resident_bytes(array):
    return sum(1024 * int(re.search(r"Rss: +(\d+)", text)[1]) for _, _, text in mappings_of(array))


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_growing_cache_keeps_its_contents_and_takes_no_memory_beyond_its_blocks():
    cache = KVCache(SMOLLM2, 1000, CPU)
    values, used = as_array(cache.tensor).view(np.uint16), 0
    before = resident_bytes(values)
    for blocks in [1, 2, *sorted(np.random.default_rng(0).integers(3, 200, 4).tolist()), 200]:
        cache.reach(blocks)
        values[:, used:blocks] = np.arange(used, blocks).reshape(-1, 1, 1, 1)
        used = blocks
        assert resident_bytes(values) - before <= blocks * block_bytes(SMOLLM2) + HUGE_PAGE
    assert (values[:, :used] == np.arange(used).reshape(-1, 1, 1, 1)).all()

    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        advised = sum(end - start for start, end, text in mappings_of(values) if re.search(r"VmFlags:.* hg\b", text))
        starts = range(0, values.nbytes, values[0].nbytes)
        ends = [start + values[0, :used].nbytes for start in starts]
        pages = sum(end // HUGE_PAGE + -start // HUGE_PAGE for start, end in zip(starts, ends, strict=True))
        assert advised == pages * HUGE_PAGE > 0


def test_a_reused_tensor_holds_each_array_and_shares_no_memory_with_it():
    reused, rng = ReusedTensor(), np.random.default_rng(0)
    for _ in range(50):
        array = rng.integers(0, 1000, rng.integers(1, 3, 2), dtype=np.int32)
        tensor = reused.holding(array)
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
        assert not np.shares_memory(as_array(tensor), array)
