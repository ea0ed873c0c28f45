"""Calls that only a real GPU would answer, on mocks of Paddle. Host tensors stand for the card's."""

import contextlib
import os
from unittest import mock

import numpy as np
import paddle
import pytest

from paddle_infer import BackendError
from paddle_infer.nn.state import copy_state
from paddle_infer.ops import gpu, transfers
from paddle_infer.ops.host import as_tensor
from tests.support.gpu_paddle import tf32_switch

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
QUEUED_COPY = ("queued copy", "second GPU")


@pytest.fixture
def second_gpu():
    return paddle.CPUPlace()


@pytest.fixture
def events(second_gpu, monkeypatch):
    """Each copy with the device that was the default meanwhile, and each wait for the second GPU's current stream."""
    events, defaults = [], ["first GPU"]

    @contextlib.contextmanager
    def as_default(place):
        defaults.append("second GPU" if place is second_gpu else "other")
        yield
        defaults.pop()

    def noting(copy):
        def call(tensor, other, blocking):
            events.append(("blocking copy" if blocking else "queued copy", defaults[-1]))
            return copy(tensor, other, blocking)

        return call

    streams = {id(second_gpu): mock.Mock(synchronize=lambda: events.append("wait"))}
    monkeypatch.setattr(gpu, "on_device", as_default)
    monkeypatch.setattr(gpu, "is_gpu", lambda place: place is second_gpu)
    monkeypatch.setattr(gpu, "gpu_of", lambda tensor: second_gpu)
    monkeypatch.setattr(paddle.device, "current_stream", lambda place: streams[id(place)])
    for name in ("copy_", "_copy_to"):
        monkeypatch.setattr(paddle.Tensor, name, noting(getattr(paddle.Tensor, name)))
    return events


def test_a_download_is_queued_on_the_tensors_own_gpu_and_waited_for(events):
    np.testing.assert_array_equal(transfers.download(as_tensor(VALUES).transpose([1, 0])), VALUES.T, strict=True)
    assert events == [QUEUED_COPY, "wait"]


def test_uploads_are_queued_on_their_own_gpu(second_gpu, events):
    tensors = [transfers.to_device(VALUES, second_gpu), *transfers.upload([VALUES], second_gpu)]
    assert events == [QUEUED_COPY] * 2
    assert [tensor.tolist() for tensor in tensors] == [VALUES.tolist()] * 2


def test_new_zeros_are_written_before_a_blocking_copy_can_follow(second_gpu, events):
    gpu.device_zeros([2], "float32", second_gpu, "a test", "Use less")
    assert events == ["wait"]


def test_weights_are_replaced_only_after_the_queued_steps(second_gpu, events, monkeypatch):
    monkeypatch.setattr(paddle.Tensor, "set_value", lambda tensor, values: events.append("overwrite"))
    copy_state({"weight": VALUES}, {"weight": paddle.zeros([2, 3])}, second_gpu)
    assert events == ["wait", "overwrite"]


def test_free_memory_counts_idle_blocks_and_touches_no_other_card(second_gpu, monkeypatch):
    monkeypatch.setattr(paddle.base.core, "gpu_memory_available", lambda: 1000, raising=False)
    monkeypatch.setattr(paddle.device.cuda, "memory_reserved", lambda place: 300 if place is second_gpu else 0)
    monkeypatch.setattr(paddle.device.cuda, "memory_allocated", lambda place: 100 if place is second_gpu else 0)
    monkeypatch.setattr(paddle.device.cuda, "empty_cache", empty_cache := mock.Mock())
    assert gpu.free_bytes(second_gpu) == 1200
    empty_cache.assert_not_called()


@pytest.mark.parametrize("allowed", [True, False])
def test_exact_products_restore_the_callers_settings_even_after_an_error(allowed, monkeypatch):
    class Flags(dict):
        is_public = dict.__contains__

    core, flags = paddle.base.core, Flags(FLAGS_cublas_allow_tf32=allowed)
    monkeypatch.setattr(core, "globals", lambda: flags)
    monkeypatch.setattr(paddle, "set_flags", flags.update)
    with tf32_switch():
        core.set_cublas_switch(allowed)
        with pytest.raises(ArithmeticError), gpu.exact_products():
            assert (core.get_cublas_switch(), flags) == (False, {"FLAGS_cublas_allow_tf32": False})
            raise ArithmeticError
        assert (core.get_cublas_switch(), flags) == (allowed, {"FLAGS_cublas_allow_tf32": allowed})


def test_a_child_of_a_process_that_used_a_gpu_is_told_to_spawn(second_gpu, monkeypatch):
    monkeypatch.setattr(gpu, "is_gpu", lambda place: place is second_gpu)
    gpu.on_device(second_gpu)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(BackendError, match=r"forked.*'spawn'"):
        gpu.on_device(second_gpu)
