"""What PaddleOCR's pipeline expects of its `vllm-server` backend, beyond the fields of a request."""

FAMILY = "paddleocr_vl"
# The pipeline sends its own version's name, and never asks /v1/models.
MODEL_NAMES = ("PaddleOCR-VL-0.9B", "PaddleOCR-VL-1.5-0.9B", "PaddleOCR-VL-1.6-0.9B")
# It gives up after 600 s of silence, and on a CPU the last of its 200 regions can wait longer than that.
HEARTBEAT_SECONDS = 300.0


def model_names(served_name: str) -> tuple[str, ...]:
    """A checkpoint does not state its version. A server that is named after one refuses the other versions."""
    return (served_name,) if served_name in MODEL_NAMES else (served_name, *MODEL_NAMES)
