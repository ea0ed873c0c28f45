"""The op set on the CUDA kernels. They are the native ops, given tensors on a GPU. This has not run on one."""

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.ops.backend import UnfitWeightsError, Weights
from paddle_infer.ops.gpu import Place, device_zeros, on_device, part_of
from paddle_infer.ops.host import as_array, as_tensor, float_type
from paddle_infer.ops.library import require_cuda_ops
from paddle_infer.ops.native.backend import CpuBackend
from paddle_infer.ops.native.weights import PackedWeights
from paddle_infer.quantization import QUANTIZED_FORMATS
from paddle_infer.specs import WeightFormat


class DeviceWeights(PackedWeights):
    """Float matrices are plain [outputs, inputs], as bytes, for cuBLAS. Quantised ones are packed.

    The host holds one matrix at a time.
    """

    def __init__(self, weight_format: WeightFormat, layers: int, place: Place) -> None:
        super().__init__(weight_format, layers)
        self._place = place
        self._is_plain = weight_format not in QUANTIZED_FORMATS
        if self._is_plain:
            self.storage_options["plain"] = True

    def store_matrix(
        self, name: str, layer: int, values: Array, gated: bool = False, input_scales: Array | None = None
    ) -> None:
        if self._is_plain:
            scaled = values if input_scales is None else values * input_scales
            self.store_vector(name, layer, _rounded(scaled, self.weight_format).view(np.uint8))
        else:
            on_host = PackedWeights(self.weight_format, 1)
            on_host.store_matrix(name, 0, values, gated, input_scales)
            self.store_vector(name, layer, as_array(on_host.tensors[name])[0])

    def store_vector(self, name: str, layer: int, values: Array) -> None:
        if name not in self.tensors:
            shape, remedy = (self.layers, *values.shape), "Load int8 or int4 weights, or use the device 'cpu'"
            self.hold(name, device_zeros(shape, values.dtype.name, self._place, "the weights", remedy))
        with on_device(self._place):
            part_of(self.tensors[name], layer).copy_(as_tensor(np.ascontiguousarray(values[None])), True)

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
