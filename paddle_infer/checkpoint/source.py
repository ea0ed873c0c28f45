"""Turns a folder or a Hugging Face name into a local folder."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from paddle_infer.checkpoint.folder import check_folder, check_links, is_gguf
from paddle_infer.errors import CheckpointError, RequestError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_folder(source: str | os.PathLike[str], check: Callable[[Path], object] | None = None) -> Path:
    """`check` gets a download's folder once config.json is in it, and may raise to spare fetching the weights."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise RequestError(f"The model must be a folder or a Hugging Face name, not {source!r}.")
    # Unlike Path's methods, these do not raise for an unknown ~user, a name too long or a locked folder.
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        if not os.access(path, os.X_OK):
            raise CheckpointError(f"Cannot read {path}: permission denied. Check the folder's permissions.")
        check_folder(path)
        return path
    if is_gguf(path):
        return path
    if os.path.exists(path):
        raise CheckpointError(
            f"{path} is a file. Give the folder that holds the checkpoint or the export, or a file named *.gguf."
        )
    check_links(path)  # Or it could be taken for a Hugging Face name.
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise CheckpointError(f"There is no folder {path}. Give a folder, or a Hugging Face name such as owner/model.")
    # Imported here, as the hub's client is slow to import and a folder does not need it.
    from paddle_infer.checkpoint.hub import fetch_model

    return fetch_model(source, check)
