"""The op set on the CUDA kernels. They are the native ops, given tensors on a GPU. This has not run on one."""

import contextlib
from collections.abc import Iterator

import numpy as np
from paddle import Tensor

from paddle_infer.batch import Array
from paddle_infer.errors import RequestError
from paddle_infer.ops.backend import TransformerOp, UnfitWeightsError, Weights
from paddle_infer.ops.gpu import Place, device_zeros, on_device, view_at
from paddle_infer.ops.host import as_array, as_tensor, float_type, lazy_zeros
from paddle_infer.ops.library import require_cuda_ops
from paddle_infer.ops.native.backend import CpuBackend
from paddle_infer.ops.native.weights import PackedWeights
from paddle_infer.quantization import CODINGS
from paddle_infer.specs import AllReduce, TransformerSpec, WeightFormat


class DeviceWeights(PackedWeights):
    """Float matrices are plain [outputs, inputs], as bytes, for cuBLAS. Quantised ones are packed.

    The host holds one matrix at a time.
    """

    def __init__(self, weight_format: WeightFormat, layers: int, place: Place) -> None:
        super().__init__(weight_format, layers)
        self._place = place

    def _store_floats(
        self, name: str, layer: int, values: Array, gated: bool, input_scales: Array | None, weight_format: WeightFormat
    ) -> None:
        if weight_format in CODINGS:
            super()._store_floats(name, layer, values, gated, input_scales, weight_format)
            return
        plain = _rounded(values if input_scales is None else values * input_scales, weight_format).view(np.uint8)
        self._write(self._stack(name, weight_format, plain.shape), layer, plain)
        self.storage_options["plain"] = True
        self._note_stored(name, layer, weight_format)

    def _zeros(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        remedy = "Load int8 or int4 weights, or use the device 'cpu'"
        return device_zeros(shape, dtype, self._place, "the weights", remedy)

    def _write(self, stack: Tensor, layer: int, values: Array) -> None:
        with on_device(self._place):
            view_at(stack, layer).copy_(as_tensor(np.ascontiguousarray(values[None])), True)

    @contextlib.contextmanager
    def _writing(self, stack: Tensor, layer: int) -> Iterator[Array]:
        on_host = lazy_zeros(tuple(stack.shape[1:]), np.uint8)
        yield on_host
        self._write(stack, layer, on_host)

    def _read(self, stack: Tensor, layer: int) -> Array:
        with on_device(self._place):
            return np.asarray(as_array(view_at(stack, layer))[0])

    def add_tensor(self, name: str, values: Array) -> None:
        self.hold(name, as_tensor(np.ascontiguousarray(values), self._place))


def _rounded(values: Array, weight_format: WeightFormat) -> Array:
    dtype = float_type(weight_format)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = np.ascontiguousarray(values, dtype)
    # By their bits, as NumPy is slow at 16-bit floats: without the sign, all that is finite comes before infinity.
    unsigned = np.dtype(f"u{dtype.itemsize}")
    if (rounded.view(unsigned) & (np.iinfo(unsigned).max >> 1)).max() >= np.array(np.inf, dtype).view(unsigned):
        raise UnfitWeightsError
    return rounded


class CudaBackend(CpuBackend):
    name = "cuda"
    reads_on_device = True

    def __init__(self, place: Place) -> None:
        require_cuda_ops(place.get_device_id())
        super().__init__()
        self.place = place
        self.instruction_set = None

    def new_weights(self, weight_format: WeightFormat, layers: int = 1) -> Weights:
        return DeviceWeights(weight_format, layers, self.place)

    def transformer(
        self, spec: TransformerSpec, weights: Weights, all_reduce: AllReduce | None = None
    ) -> TransformerOp:
        # A float16 matrix's inputs and outputs are float16 too, and those of T5's feed-forward exceed its range.
        is_t5 = spec.position_bias_reach and spec.norm.kind == "rms"
        if is_t5 and "float16" in weights.formats["feed_forward.output.weight"].values():
            raise RequestError("A T5 model overflows float16 on a GPU. Set weights to 'bfloat16', 'float32' or 'int8'.")
        return super().transformer(spec, weights, all_reduce)
