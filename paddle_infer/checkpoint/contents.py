"""A checkpoint's settings and tensors, wherever they come from."""

from dataclasses import dataclass
from pathlib import Path

from paddle_infer.checkpoint.gguf.files import is_gguf
from paddle_infer.checkpoint.quantized.tensors import open_tensors
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.errors import CheckpointError
from paddle_infer.files import GENERATION_FILE, read_json


@dataclass(frozen=True)
class Checkpoint:
    """Loading renames the tensors in place, so a checkpoint serves one load."""

    config: Settings
    tensors: Tensors
    generation: Settings = Settings({})
    folder: Path | None = None  # Where any sentence-transformers files are.


def read_config(folder: Path) -> Settings:
    if is_gguf(folder):
        return read_checkpoint(folder).config
    if not (folder / "config.json").exists():
        if (old := folder / "model_config.json").exists():  # PaddleNLP's earlier name for it.
            return Settings(read_json(old), f"{old.name}: ")
        raise CheckpointError(
            f"{folder} has neither config.json nor paddle_infer.json. Give a whole checkpoint or exported folder."
        )
    config = Settings(read_json(folder / "config.json"))
    if config.values.get("configuration_files"):  # Transformers reads one of these instead, chosen by its version.
        config.refuse("configuration_files", "absent: copy the file that you want over config.json")
    return config


def read_checkpoint(folder: Path) -> Checkpoint:
    if is_gguf(folder):
        # Imported here, as no other source needs the gguf package.
        from paddle_infer.checkpoint.gguf.model import read_gguf

        return Checkpoint(*read_gguf(folder))
    config, generation = read_config(folder), folder / GENERATION_FILE
    values = read_json(generation) if generation.exists() else {}
    return Checkpoint(config, open_tensors(folder, config), Settings(values, f"{generation.name}: "), folder)
