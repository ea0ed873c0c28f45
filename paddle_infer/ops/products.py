"""The type in which a backend multiplies each weight format, and so the format that `weights="auto"` takes."""

from paddle_infer.ops.backend import Backend
from paddle_infer.ops.library import load_library
from paddle_infer.quantization import QUANTIZED_FORMATS
from paddle_infer.specs import WeightFormat


def multiplies_bfloat16(backend: Backend) -> bool:
    """Whether the CPU ops have bfloat16 products, for which they round their inputs and the cache."""
    return backend.instruction_set in ("avx512bf16", "amx")


def product_type(weight_format: str, backend: Backend) -> str:
    """The type of both factors in the products with the layers' matrices."""
    if backend.name == "portable":
        return "float32"
    if weight_format in QUANTIZED_FORMATS:
        return "bfloat16" if backend.name == "cuda" else "int8"
    if backend.name == "cuda" or (weight_format == "bfloat16" and multiplies_bfloat16(backend)):
        return weight_format
    return "float32"


def auto_format(stored: WeightFormat, backend: Backend) -> WeightFormat:
    """The stored format, unless bfloat16 takes the same memory and is much faster."""
    if stored != "float16" or backend.name != "cpu":
        return stored
    is_faster = multiplies_bfloat16(backend) or load_library().paddle_infer_widens_float16_slowly()
    return "bfloat16" if is_faster else stored
