"""Turns a folder or a Hugging Face name into a local folder."""

import os
import re
from pathlib import Path

from paddle_infer.checkpoint.tensors import INDEX_FILE, WEIGHTS_FILE, weight_files
from paddle_infer.errors import CheckpointError, RequestError
from paddle_infer.files import TOKENIZER_FILES

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_FILES = ["config.json", "generation_config.json", WEIGHTS_FILE, INDEX_FILE, "model-*.safetensors"]


def find_folder(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike) or source == "":
        raise RequestError(f"The model must be a folder or a Hugging Face name, not {source!r}.")
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(f"{path} is a file. Give the folder that holds the checkpoint or the export.")
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise CheckpointError(f"There is no folder {path}. Give a folder, or a Hugging Face name such as owner/model.")
    return _download(source)


def _download(name: str) -> Path:
    # Imported here, as it is slow to import and a folder does not need it.
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    # A complete cached copy starts at once and needs no network.
    cached = try_to_load_from_cache(name, "config.json") if "--" not in name and ".." not in name else None
    if isinstance(cached, str) and _is_complete(Path(cached).parent):
        return Path(cached).parent
    try:
        return Path(snapshot_download(name, allow_patterns=[*_HUB_FILES, *TOKENIZER_FILES]))
    except errors.LocalEntryNotFoundError as error:
        refused = isinstance(error.__cause__, errors.HfHubHTTPError)
        raise (_refused if refused else _unreachable)(name) from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise _refused(name) from error
    except Exception as error:  # The HTTP client's own errors, and a full disk, share no base class.
        raise CheckpointError(f"Downloading '{name}' failed ({error}). Run again to resume.") from error


def _is_complete(folder: Path) -> bool:
    try:
        has_weights = all(file.exists() for file in weight_files(folder))
    except CheckpointError:
        return False
    return has_weights and all((folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json"))


def _unreachable(name: str) -> CheckpointError:
    return CheckpointError(
        f"'{name}' is not a folder and is not cached, and Hugging Face cannot be reached. "
        "Connect to the network (and unset HF_HUB_OFFLINE), or give a checkpoint folder."
    )


def _refused(name: str) -> CheckpointError:
    return CheckpointError(
        f"'{name}' is not a folder, and Hugging Face does not serve a model of that name. "
        "Check the spelling; for a private or gated model, log in with `hf auth login`."
    )
