"""Every use of Paddle's private names, so that a new Paddle release is checked against one file."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias

import paddle
from paddle import Tensor
from paddle.base import core, framework
from paddle.base.data_feeder import convert_dtype

from paddle_infer.batch import Array

Place: TypeAlias = core.Place

# Paddle wraps the constructor in Python that costs more than the call, and a step makes ten tensors.
_initialize = getattr(paddle, "original_init", core.eager.Tensor.__init__)


def new_tensor(array: Array, place: Place, share: bool) -> Tensor:
    tensor = core.eager.Tensor.__new__(core.eager.Tensor)
    _initialize(tensor, array, place, False, share)
    return tensor


def empty_tensor(shape: Sequence[int], dtype: object, place: Place) -> Tensor:
    return paddle._C_ops.empty(shape, dtype, place)


def blocking_copy(tensor: Tensor, place: Place) -> Tensor:
    return tensor._copy_to(place, True)


def is_on(tensor: Tensor, place: Place) -> bool:
    return bool(tensor.place._equals(place))


def is_initialized(tensor: Tensor) -> bool:
    return bool(tensor._is_initialized())


def dtype_name(tensor: Tensor) -> str:
    """The same for an eager tensor and a traced one, whose types are of different classes."""
    return str(convert_dtype(tensor.dtype))


def view_as(tensor: Tensor, dtype: object) -> Tensor:
    return paddle._C_ops.view_dtype(tensor, dtype)


def strided_view(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], byte_offset: int) -> Tensor:
    return paddle._C_ops.as_strided(tensor, shape, strides, byte_offset)


def register_custom_ops(library: Path) -> None:
    core.load_op_meta_info_and_register_op(str(library))


def run_custom_op(name: str, *arguments: object) -> list[Tensor]:
    outputs: list[Tensor] = paddle._C_ops._run_custom_op(name, *arguments)
    return outputs


def index_put_in_place(target: Tensor, indices: Sequence[Tensor], values: Tensor) -> Tensor:
    """The public in-place ops turn into copying ones when they are traced."""
    return paddle._C_ops.index_put_(target, indices, values, False)


def require_equal(found: Tensor, expected: Tensor, message: str) -> Tensor:
    """An op that fails with the message when its program runs, and else returns true."""
    return paddle._C_ops.accuracy_check(found, expected, f"'{message}'", 0, 0, False)


def set_num_threads(threads: int) -> None:
    core.set_num_threads(threads)


def default_place() -> Place:
    return framework._current_expected_place_()


def default_place_guard(place: Place) -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = framework._dygraph_place_guard(place)
    return guard


def flag_is_on(name: str) -> bool:
    """False for a flag that this release lacks."""
    flags = core.globals()
    return bool(flags.is_public(name) and flags[name])


def tf32_is_allowed() -> bool:
    return bool(core.get_cublas_switch())


def allow_tf32(allowed: bool) -> None:
    core.set_cublas_switch(allowed)


def gpu_memory_available() -> int:
    """On the calling thread's current GPU."""
    return int(core.gpu_memory_available())


def traced_all_reduce(tensor: Tensor, ring: int, reduction: int) -> Tensor:
    return paddle._C_ops.all_reduce(tensor, ring, reduction)


def global_store() -> Any:
    """The key-value store in which ranks find each other. It is made on the first call."""
    return core.create_or_get_global_tcp_store()


def register_nccl_communicator(store: Any, name: str, rank: int, size: int) -> None:
    core.CommContextManager.create_nccl_comm_context(store, name, rank, size, "paddle-infer")
