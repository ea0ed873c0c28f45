import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from paddle_infer import BackendError
from paddle_infer.ops.gpu import gpu_count
from paddle_infer.ops.host import as_tensor
from paddle_infer.ops.selection import select_backend
from tests.ops.test_native_equals_portable import linear_layer

BACKEND = select_backend("cpu")
RANDOM = np.random.default_rng(0)
LAYER = linear_layer(BACKEND, "int8", RANDOM.normal(size=(2000, 300)).astype(np.float32))
INPUTS = as_tensor(RANDOM.normal(size=(7, 300)).astype(np.float32))


def product(threads):
    BACKEND.use_threads(threads)
    return LAYER(INPUTS).numpy()


def selected_set(setting):
    code = "from paddle_infer.ops.selection import select_backend as s; print(s('auto').instruction_set)"
    environment = os.environ | {"PADDLE_INFER_ISA": setting}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)


def test_the_instruction_set_can_be_overridden():
    assert selected_set("generic").stdout == "generic\n"


def test_an_unknown_instruction_set_is_refused_with_the_choices():
    message = selected_set("mmx").stderr.splitlines()[-1]
    assert "BackendError: PADDLE_INFER_ISA is 'mmx'" in message and "generic" in message


@pytest.mark.skipif(gpu_count() > 0, reason="There is a GPU.")
def test_cuda_is_refused_without_a_gpu():
    with pytest.raises(BackendError, match="portable"):
        select_backend("cuda")


def test_callers_with_different_thread_counts_share_the_pool():
    expected = product(1)
    with ThreadPoolExecutor(4) as callers:
        assert all(np.array_equal(actual, expected) for actual in callers.map(product, [1, 2, 5, 3] * 100))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_a_pool_of_its_own():
    expected = product(3)
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        os._exit(0 if np.array_equal(product(3), expected) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_idle_workers_fall_asleep():
    def worker_states():
        tasks = [task for task in Path("/proc/self/task").iterdir() if (task / "comm").read_text() == "paddle-infer\n"]
        return {(task / "stat").read_text().split()[2] for task in tasks}

    product(3)
    deadline = time.monotonic() + 60
    while worker_states() != {"S"} and time.monotonic() < deadline:
        time.sleep(0.01)
    assert worker_states() == {"S"}
