"""A model's parts, under the names that a report gives them."""

import re

from paddle_infer.layers.fused import FusedLayer, fused_layers
from paddle_infer.layers.linear import FusedLinear
from paddle_infer.layers.stack import FusedMultiTransformer
from paddle_infer.models.causal_lm import CausalLM
from paddle_infer.models.encoders.bodies import BidirectionalEncoder, HeadlessDecoder
from paddle_infer.runtime.dynamic import DynamicRunner

# By path, in the order in which they compute.
_NAMES = {
    r"tower\.(patches|constants)|patches|table": "vision embedding",
    r"tower\.stack": "vision layer {}",
    r"tower\.(\d+)": r"vision layer \1",
    r"(tower\.)?norm": "vision norm",
    r"projector_norm|merged|features": "vision projector",
    r"resampler\.(.*)": r"vision resampler (\1)",
    r"projections\.(\d+)": r"vision projection \1",
    r"embedding|body\.words|body\.decoder\.head": "embedding",
    r"project_in": "input projection",
    r"(.*\.)?positions": "position embedding",
    r"body\.(token|task)_types": r"\1 type embedding",
    r"encoder": "encoder layer {}",
    r"memories\.(\d+)": r"cross-attention keys and values of layer \1",
    r"cross\.(\d+)\..*": r"cross-attention layer \1",
    r"(body\.decoder\.)?stacks\.\d+|body\.stack": "layer {}",
    r"body\.norm": "norm outside the layers",
    r"head\.(\d+)\..*": r"dense layer \1 after pooling",
    r"project_out": "output projection",
    r"head": "final norm and head",
    r"(.*)": r"\1",
}


def model_parts(runner: DynamicRunner) -> dict[str, FusedLayer]:
    parts = fused_layers(runner.network)
    parts |= {} if runner.image_encoder is None else fused_layers(runner.image_encoder)
    return {path: parts[path] for pattern in _NAMES for path in parts if re.fullmatch(pattern, path)}


def has_tied_head(runner: DynamicRunner) -> bool:
    return isinstance(runner.network, CausalLM) and runner.network.embedding is None


def looked_up_tables(runner: DynamicRunner) -> dict[str, FusedLinear]:
    model = runner.network if isinstance(runner.network, CausalLM) else runner.network.body
    if isinstance(model, BidirectionalEncoder):
        tables = {"": model.words, "token type ": model.token_types, "task type ": model.task_types}
    else:
        model = model.decoder if isinstance(model, HeadlessDecoder) else model
        tables = {"": model.token_table()}
    tables["position "] = model.positions
    return {f"{kind}embedding": table for kind, table in tables.items() if table is not None}


def part_name(path: str, part: FusedLayer, layer: int = 0) -> str:
    name = next(match.expand(name) for pattern, name in _NAMES.items() if (match := re.fullmatch(pattern, path)))
    return name.format(part.spec.first_cache_layer + layer) if isinstance(part, FusedMultiTransformer) else name
