"""Reads how a checkpoint's generation_config.json says to sample."""

import json
import warnings
from typing import Any

from paddle_infer.checkpoint.settings import Settings
from paddle_infer.errors import CheckpointError, RequestError
from paddle_infer.files import GENERATION_FILE, parse_json, read_json
from paddle_infer.generation.params import CHECKPOINT_FIELDS, SamplingParams
from paddle_infer.models.source import ModelSource

# Transformers samples with these where the file says nothing, and leaves them out of a file that it writes.
_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 50}
# Settings that change which tokens are picked and are not applied, each with the value that turns it off.
_NOT_APPLIED = {
    "bad_words_ids": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "suppress_tokens": [],
    "top_h": None,
    "typical_p": 1,
}


def read_generation_config(source: ModelSource) -> bytes | None:
    """The file for an export to keep: the model's, with an adapter's values over it."""
    paths = [folder / GENERATION_FILE for folder in (source.path, source.adapter) if folder]
    if not (found := [read_json(path) for path in paths if path.exists()]):
        return None
    return json.dumps({key: value for values in found for key, value in values.items()}, indent=2).encode() + b"\n"


def live_generation_config(model: object) -> bytes | None:
    """The same, from a PaddleNLP model."""
    if (config := getattr(model, "generation_config", None)) is None:
        return None
    names = ("do_sample", "decode_strategy", *CHECKPOINT_FIELDS, *_NOT_APPLIED)
    values = {name: value for name in names if (value := getattr(config, name, None)) is not None}
    return json.dumps(values, indent=2, default=str).encode() + b"\n"


def sampling_defaults(content: bytes | None) -> dict[str, Any]:
    """The fields of SamplingParams that the file sets."""
    if content is None:
        warnings.warn(
            f"The model has no {GENERATION_FILE}, so the usual sampling defaults apply. If it is an export, export "
            "its checkpoint again. Otherwise set the temperature and the other parameters yourself.",
            stacklevel=4,
        )
        return {}
    config = Settings(parse_json(content, GENERATION_FILE), f"{GENERATION_FILE}: ")
    defaults = {name: config.values[name] for name in CHECKPOINT_FIELDS if name in config.values}
    samples = config.flag("do_sample", False) or config.values.get("decode_strategy") == "sampling"  # PaddleNLP's key.
    defaults = _WHEN_SAMPLING | defaults if samples else defaults | {"temperature": 0.0}
    try:
        checked = SamplingParams(**defaults)
    except RequestError as error:
        raise CheckpointError(f"{GENERATION_FILE}: {error} Correct the file, or load without it.") from None
    if unused := [name for name, off in _NOT_APPLIED.items() if config.values.get(name, off) != off]:
        warnings.warn(
            f"Of {GENERATION_FILE}, only do_sample, {', '.join(CHECKPOINT_FIELDS)} are applied. "
            f"It also sets {', '.join(unused)}, so answers may differ from those of Transformers.",
            stacklevel=4,
        )
    return {name: getattr(checked, name) for name in defaults}
