"""Fills in what the manifests of earlier releases leave unsaid. No other module knows their differences."""

from typing import Any

from paddle_infer.models.vision import blip2, idefics, paligemma, smolvlm
from paddle_infer.runtime.export.records import to_json

# These describe folders that exist already, so a new input or family does not belong here.
_STEP = "token_ids embeds positions offsets past_lengths prefix_lengths block_tables wanted_rows cache"
_LOOP = (
    "input_ids lengths max_new_tokens min_new_tokens stop_token_ids temperature top_k top_p min_p repetition_penalty "
    "frequency_penalty presence_penalty uniforms"
)
_PREPROCESSING = {
    "blip-2": blip2.PREPROCESSING,
    "idefics": idefics.PREPROCESSING,
    "idefics3": smolvlm.PREPROCESSING,
    "paligemma": paligemma.PREPROCESSING,
    "smolvlm": smolvlm.PREPROCESSING,
}


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """Returns a manifest of version 1 to 3 with every key that is read today. Raises ValueError if it cannot."""
    version, model = content.get("format_version"), content["model"]
    if version not in (1, 2, 3):
        raise ValueError(f"format_version is {version!r}")
    if version == 2 and content["tensor_parallel"] == 1:
        raise ValueError("tensor_parallel is 1")
    upgraded = {"checksums": None, **content, **({"tensor_parallel": 1} if version == 1 else {})}
    if "programs" not in content:
        upgraded["programs"] = _programs(model.get("vision"), has_loop="loop.json" in content["files"])
    if "vision" in model and "preprocessing" not in content:
        if model["family"] not in _PREPROCESSING:
            raise ValueError(f"preprocessing is missing, and family is {model['family']!r}")
        upgraded["preprocessing"] = to_json(_PREPROCESSING[model["family"]])
    return upgraded


def _programs(vision: dict[str, Any] | None, has_loop: bool) -> dict[str, Any]:
    inputs = {"model": _STEP + (" memory memory_spans" if vision and vision.get("cross_attention") else "")}
    if vision:
        inputs["vision"] = "pixels"
    if has_loop:
        inputs["loop"] = _LOOP + (" image_features image_lengths" if vision else "")
    return {stem: {"inputs": names.split()} for stem, names in inputs.items()}
