"""A model's parts, under the names that a report gives them."""

import re

from paddle_infer.layers.fused import FusedLayer, fused_layers
from paddle_infer.layers.stack import FusedMultiTransformer
from paddle_infer.runtime.dynamic import DynamicRunner

# By path, in the order in which they compute.
_NAMES = {
    r"tower\.(patches|constants)": "vision embedding",
    r"tower\.stack": "vision layer {}",
    r"tower\.norm": "vision norm",
    r"resampler\.(.*)": r"vision resampler (\1)",
    r"projections\.(\d+)": r"vision projection \1",
    r"embedding": "embedding",
    r"project_in": "input projection",
    r"positions": "position embedding",
    r"cross\.(\d+)\..*": r"cross-attention layer \1",
    r"stacks\.\d+": "layer {}",
    r"project_out": "output projection",
    r"head": "final norm and head",
    r"(.*)": r"\1",
}


def model_parts(runner: DynamicRunner) -> dict[str, FusedLayer]:
    parts = fused_layers(runner.model) | ({} if runner.image_encoder is None else fused_layers(runner.image_encoder))
    return {path: parts[path] for pattern in _NAMES for path in parts if re.fullmatch(pattern, path)}


def part_name(path: str, part: FusedLayer, layer: int = 0) -> str:
    name = next(match.expand(name) for pattern, name in _NAMES.items() if (match := re.fullmatch(pattern, path)))
    return name.format(part.spec.first_cache_layer + layer) if isinstance(part, FusedMultiTransformer) else name
