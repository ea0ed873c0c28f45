"""Finds a model's folder, without downloading weights that could not be loaded."""

import os
from pathlib import Path

from paddle_infer.checkpoint.contents import read_config
from paddle_infer.checkpoint.source import find_folder
from paddle_infer.models.loader import find_family


def find_model(source: str | os.PathLike[str]) -> Path:
    return find_folder(source, _check_family)


def _check_family(folder: Path) -> None:
    config = read_config(folder)
    if config.values.get("model_type"):  # PaddleNLP's older configs have none, and their weights help to tell.
        find_family(config)
