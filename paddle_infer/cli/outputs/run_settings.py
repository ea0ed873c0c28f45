"""What decides a run's results, so that a later run can tell whether it may continue them."""

import hashlib
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from paddle_infer.cli.options import ModelFlags
from paddle_infer.errors import CheckpointError
from paddle_infer.generation.params import SamplingParams

_WEIGHT_FILES = ("*.safetensors", "*.pdiparams")
_PICKLED_WEIGHT_FILES = ("*.pdparams", "pytorch_model*.bin")
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def run_settings(flags: ModelFlags, params: SamplingParams, **others: object) -> dict[str, Any]:
    """Leaves out what is at its default, and what changes only speed or rounding, such as the threads."""
    name = Path(os.path.abspath(flags.model)).name
    model = f"{name}@{_fingerprint(flags.folder())}"
    settings = {"model": model, "weights": flags.weights, **others, **asdict(params)}
    del settings["speculate"]
    defaults = {"weights": "auto", **asdict(SamplingParams())}
    return {name: value for name, value in settings.items() if value != defaults.get(name)}


def _fingerprint(folder: Path) -> str:
    """Tells a model from one saved over it, but not from its own copy. Reading all of it would take too long."""
    digest = hashlib.blake2b(digest_size=4)
    weights = _matching(folder, *_WEIGHT_FILES) or _matching(folder, *_PICKLED_WEIGHT_FILES)
    config = _matching(folder, "config.json") or _matching(folder, "model_config.json")
    for path in sorted(weights + config):
        try:
            with path.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check the folder's files.") from None
    return digest.hexdigest()


def _matching(folder: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]
