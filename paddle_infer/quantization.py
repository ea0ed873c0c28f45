"""What the quantised weight formats have in common."""

from paddle_infer.specs import WeightFormat

QUANTIZED_FORMATS: tuple[WeightFormat, ...] = ("int8", "int4")
