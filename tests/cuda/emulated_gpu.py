"""Makes this process see one GPU, whose memory is the host's and whose kernels are emulated."""

import contextlib
from unittest import mock

import paddle

from paddle_infer.ops import gpu, library
from tests.cuda.emulated import build_emulated_library
from tests.support.gpu_paddle import tf32_switch

FREE_BYTES = 16 << 20


class _EmulatedPlace(paddle.CPUPlace):
    def get_device_id(self):
        return 0


DEVICE = _EmulatedPlace()


@contextlib.contextmanager
def emulated_gpu(built=None):
    """Only what asks Paddle about real cards is replaced. Every native op in this process then runs CUDA kernels.

    `built` is the folder of an emulated library that is known to be up to date.
    """
    assert not library.load_library.cache_info().currsize, "The real op library is loaded. Run these tests alone."
    card = {
        "gpu_count": lambda: 1,
        "gpu_place": lambda index: DEVICE,
        "default_place": lambda: DEVICE,
        "is_gpu": lambda place: place is DEVICE,
        "gpu_of": lambda tensor: DEVICE,
        "wait_for_stream": lambda place: None,
        "free_bytes": lambda place: FREE_BYTES,
        "describe": lambda place: gpu.device_name(place),
    }
    with (
        mock.patch.object(library, "_FOLDER", built or build_emulated_library().parent),
        mock.patch.multiple(gpu, **card),
        mock.patch.object(paddle.inference.Config, "enable_use_gpu"),
        tf32_switch(),
    ):
        yield
