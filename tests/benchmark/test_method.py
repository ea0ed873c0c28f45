"""The benchmark's statistics and schedule. Nothing here is timed."""

import json
import os
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_infer.ops import load_native_ops
from tools.benchmark.checkouts import THIS_CHECKOUT, Checkout, find_checkout
from tools.benchmark.environments import EngineError
from tools.benchmark.measuring import percentile
from tools.benchmark.regression import Measurement, memory_row, speed_row
from tools.benchmark.serving.clients import Client
from tools.benchmark.serving.mixed import Latencies
from tools.benchmark.serving.schedule import LONG, NEW_TOKENS, SHORT, draw_schedule
from tools.benchmark.workloads import Workload


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=300), st.integers(0, 100))
def test_a_percentile_is_the_least_sample_that_covers_its_share(samples, percent):
    covering = [each for each in samples if 100 * sum(other <= each for other in samples) >= percent * len(samples)]
    assert percentile(samples, percent) == min(covering)


def test_a_schedule_depends_on_its_seed_alone_and_repeats_no_prompt():
    first, second = draw_schedule(0, 30), draw_schedule(1, 30)
    assert first == draw_schedule(0, 30)
    assert Counter(each.kind for each in first) == {SHORT: 36, LONG: 4}
    assert np.all(np.diff([0, *(each.due for each in first), 30]) > 0)
    assert len({json.dumps(each.fields) for each in first + second}) == len(first + second)


def event(tokens):
    return b"data: %s\n\n" % json.dumps({"choices": [{"token_ids": [7] * tokens} if tokens else {}]}).encode()


def test_latencies_count_from_the_due_time_to_the_read_that_completes_a_token():
    client, latencies = Client(b"", due=1), Latencies()
    client.receive(b"HTTP/1.1 200 OK\r\n\r\n" + event(0) + event(1)[:10], 2)
    client.receive(event(1)[10:], 4)
    client.receive(event(1) + event(2), 9)
    with pytest.raises(RuntimeError, match="the stream has 4"):
        latencies.add(client)
    client.receive(event(NEW_TOKENS - 4) + event(0) + b"data: [DONE]\n\n", 11)
    latencies.add(client)
    assert latencies == Latencies([3], [5, 0, 0, 2] + [0] * (NEW_TOKENS - 5))
    assert latencies.cells() == ["3,000.0", "3,000.0", "1", "0.0", "5,000.0", str(NEW_TOKENS - 1)]


def test_ratios_pair_the_rounds_and_only_a_loss_misses_the_target():
    workload = Workload("any", (1,), 8)
    slow, fast = Measurement([1, 2, 4], peak_memory=104), Measurement([0.9, 3, 3.8], peak_memory=100)
    assert speed_row(workload, slow, fast)[4:] == ["0.950", "0.900 to 1.500", "0.900 to 1.500", "no"]
    assert memory_row(workload, slow, fast)[-2:] == ["1.040", "no"]
    assert speed_row(workload, fast, slow)[-1] == memory_row(workload, fast, slow)[-1] == "yes"


def test_a_side_must_run_its_own_ops(tmp_path):
    load_native_ops()
    THIS_CHECKOUT.require_loaded_by(os.getpid())
    with pytest.raises(EngineError, match=r"but loaded .*libpaddle_infer_ops"):
        Checkout("other", tmp_path).require_loaded_by(os.getpid())
    (tmp_path / "paddle_infer").mkdir()
    with pytest.raises(EngineError, match="has no op library"):
        find_checkout(str(tmp_path))
