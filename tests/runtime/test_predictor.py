"""How Paddle Inference is set up, and what becomes of its errors."""

import gc
import os
import re
import signal
import sys
import weakref
from unittest import mock

import numpy as np
import paddle
import pytest

from paddle_infer import BackendError, Engine
from paddle_infer.batch import Run
from paddle_infer.runtime.export import fork_safety, predictor
from paddle_infer.runtime.export.predictor import PredictorRunner
from tests.support.command import ROOT


@pytest.fixture(scope="module")
def quantized(tiny_folder, tmp_path_factory):
    Engine.from_pretrained(tiny_folder, "int8", "portable").export(folder := tmp_path_factory.mktemp("quantized"))
    return folder


def allocated_bytes():
    gc.collect()
    return paddle.base.core.host_memory_stat_current_value("Allocated", 0)


def test_quantized_portable_weights_stay_small(quantized):
    before = allocated_bytes()
    runner = PredictorRunner(quantized, 1)
    assert 0 < allocated_bytes() - before < 2 * runner.card.weight_bytes


def test_none_of_the_devices_passes_runs(quantized):
    with mock.patch.object(paddle.inference.Config, "enable_custom_passes") as enable_custom_passes:
        PredictorRunner(quantized, 1)
    enable_custom_passes.assert_called_once_with([], True)


@pytest.mark.parametrize("nth", [0, 1], ids=["loop", "step"])
@pytest.mark.parametrize(("device", "gpu_calls"), [("cpu", []), ("gpu:1", [mock.call(100, 1)])])
def test_the_documented_predictors_run_no_pass_and_follow_their_inputs(quantized, monkeypatch, nth, device, gpu_calls):
    example = re.findall(r"```python\n(.*?)predictor = ", (ROOT / "docs/reference/programs.md").read_text(), re.S)[nth]
    monkeypatch.setattr(sys, "argv", ["example.py", str(quantized)])
    monkeypatch.setattr(paddle, "get_device", lambda: device)
    monkeypatch.setattr(paddle.inference, "Config", mock.Mock())
    exec(example, names := {})
    config = names["config"]
    config.enable_custom_passes.assert_called_once_with([], True)
    config.delete_pass.assert_called_once_with("constant_folding_pass")
    assert config.enable_use_gpu.call_args_list == gpu_calls


@pytest.fixture(scope="module")
def native(tiny_folder, tmp_path_factory):
    Engine.from_pretrained(tiny_folder, backend="cpu").export(folder := tmp_path_factory.mktemp("native"))
    return PredictorRunner(folder, 1)


def test_a_native_ops_error_keeps_its_cause(native):
    cache = native.new_cache(1)
    with pytest.raises(BackendError, match=r"failed in paddle_infer_transformer: .*block"):
        native.run([Run([1], 0, [5], 1)], cache)
    assert np.isfinite(native.run([Run([1], 0, [0], 1)], cache)).all()


@pytest.mark.parametrize("steps", [0, 2])
def test_a_forked_child_runs_and_drops_an_inherited_export(original, steps):
    def logits():
        return runner.run([Run([1, 2], 0, [0], 1)], runner.new_cache(1)).tolist()

    runner = PredictorRunner(original, 1)
    expected = logits()
    if not (child := os.fork()):
        code = 1
        try:
            signal.alarm(60)
            same = all(logits() == expected for _ in range(steps))
            dropped, runner = weakref.ref(runner), None
            code = 0 if same and dropped() is None else 2
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0 and logits() == expected


def test_a_fork_waits_until_native_threads_rest(native, monkeypatch):
    running = iter([True, True, False, False])
    monkeypatch.setattr(fork_safety, "_has_running_native_thread", lambda: next(running))
    if not (child := os.fork()):
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and list(running) == [False]


def test_an_earlier_error_is_not_blamed(native, tiny_folder):
    eager = Engine.from_pretrained(tiny_folder, backend="cpu")._runner
    with pytest.raises(OSError, match="block"):
        eager.run([Run([1], 0, [5], 1)], eager.new_cache(1))
    with pytest.raises(ValueError, match="of a stock op"):
        predictor.run_predictor(mock.Mock(**{"run.side_effect": ValueError("of a stock op")}), [], native.backend)


def test_an_op_that_runs_out_of_memory_says_what_to_lower(native, monkeypatch):
    monkeypatch.setattr(predictor, "take_op_error", lambda: "paddle_infer_linear: ResourceExhaustedError:\n\nOn GPU 0")
    with pytest.raises(MemoryError, match=r"Lower step_tokens.*ResourceExhaustedError: On GPU 0") as raised:
        predictor.run_predictor(mock.Mock(**{"run.side_effect": RuntimeError("std::exception")}), [], native.backend)
    assert isinstance(raised.value, BackendError)
