"""Turns a path or a Hugging Face name into a local folder, or a local GGUF file.

The hub's client is slow to import and a path does not need it, so `hub` is imported only where there is a name.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path

from paddle_infer.checkpoint.folder import (
    adapter_files,
    check_folder,
    check_links,
    check_no_adapter_beside,
    has_model,
    is_adapter,
)
from paddle_infer.checkpoint.gguf.files import gguf_parts, has_gguf_suffix, is_gguf, only_gguf
from paddle_infer.checkpoint.hub_urls import refuse_url
from paddle_infer.checkpoint.lora_config import read_lora_config
from paddle_infer.errors import CheckpointError, RequestError

Name = str | os.PathLike[str]

# A repository, perhaps with one of its GGUF files or that file's type.
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*((/\w[\w.+-]*)+(?i:\.gguf)|:\w[\w.-]*)?)?")


def is_hub_name(source: Name) -> bool:
    """A path that exists comes first."""
    return isinstance(source, str) and bool(_HUB_NAME.fullmatch(source)) and not os.path.lexists(source)


def find_folder(
    source: Name, check: Callable[[Path], object] | None = None, revision: str | None = None, with_adapter: bool = False
) -> Path:
    """The folder of a model or of an adapter. One that holds both is refused, unless `with_adapter`.

    `check` gets a download's folder once config.json is in it, and may raise to spare fetching the weights.
    """
    if not isinstance(source, str | os.PathLike) or source == "":
        raise RequestError(f"The model must be a folder or a Hugging Face name, not {source!r}.")
    path = _local_path(source)
    if path is None:
        from paddle_infer.checkpoint.hub import fetch_model

        return fetch_model(str(source), check, revision, with_adapter)
    if revision is not None:
        raise RequestError(f"revision is for a Hugging Face name, but {path} is on this machine. Leave it out.")
    if is_gguf(path):
        return gguf_parts(path)[0]
    if not os.path.isdir(path):
        raise CheckpointError(f"{path} is a file. Give a GGUF file, or the folder that holds the checkpoint or export.")
    check_folder(path)
    if not with_adapter:
        check_no_adapter_beside(path)
    if not (has_model(path) or is_adapter(path)) and (file := only_gguf(path, (it.name for it in path.glob("*")))):
        return path / file
    return path


def find_adapter(source: Name) -> Path:
    """A Hugging Face name may end in @ and a revision."""
    name, revision = _split_revision(source)
    path = _local_path(name)
    if path is None:
        from paddle_infer.checkpoint.hub import fetch_adapter

        path = fetch_adapter(str(name), revision)
    elif not os.path.isdir(path):
        raise CheckpointError(f"{path} is a file. Give the folder that holds the adapter's config and tensors.")
    check_folder(path)
    read_lora_config(path)  # Its faults are named before the base is downloaded.
    adapter_files(path)
    return path


def base_of(adapter: Path) -> tuple[Name, str | None]:
    """The model that an adapter's config names, and its revision. A path may also be relative to the adapter."""
    config = read_lora_config(adapter)
    if config.base is None:
        raise CheckpointError(
            f"{config.path} does not name its base model (base_model_name_or_path). "
            "Give the base as the model, and this folder as the adapter."
        )
    for path in (Path(os.path.expanduser(config.base)), adapter / config.base):
        if os.path.exists(path):
            return path, None
    return config.base, config.base_revision


def is_same_place(model: Name, adapter: Name) -> bool:
    if is_hub_name(model):
        return _split_revision(adapter)[0] == model
    return isinstance(model, str | os.PathLike) and os.path.isdir(path := _real(model)) and path == _real(adapter)


def pinned(model: str, revision: str | None, adapter: Name | None) -> tuple[str, str | None, str | None]:
    """The same three, as a process that has another working folder or another cache must be given them.

    Paths become absolute, and a branch becomes the commit that is cached here. It downloads nothing.
    """
    model, revision, folder = _pinned(model, revision)
    if adapter is None and folder and is_adapter(folder) and (not revision or is_hub_name(model)):
        adapter = f"{model}@{revision}" if revision else model
        model, revision, _ = _pinned(*base_of(folder))
    if adapter is None:
        return model, revision, None
    name, commit, _ = _pinned(*_split_revision(adapter))
    return model, revision, f"{name}@{commit}" if commit else name


def _pinned(source: Name, revision: str | None) -> tuple[str, str | None, Path | None]:
    if is_hub_name(source):
        from paddle_infer.checkpoint.hub import cached_snapshot

        folder = cached_snapshot(str(source), revision)
        return str(source), folder.name if folder else revision, folder
    if not os.path.exists(source):  # It may be there on the other machines.
        return os.fspath(source), revision, None
    return os.path.abspath(source), revision, Path(os.path.abspath(source))


def _split_revision(source: Name) -> tuple[Name, str | None]:
    name, _, revision = os.fspath(source).partition("@")
    is_pair = isinstance(source, str) and revision and is_hub_name(name) and not os.path.lexists(source)
    return (name, revision) if is_pair else (source, None)


def _real(source: Name) -> str:
    return os.path.realpath(os.path.expanduser(source))


def _local_path(source: Name) -> Path | None:
    """None for a Hugging Face name."""
    # Unlike Path's methods, these do not raise for an unknown ~user, a name too long or a locked folder.
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path) and not os.access(path, os.X_OK):
        raise CheckpointError(f"Cannot read {path}: permission denied. Check the folder's permissions.")
    if os.path.exists(path):
        return path
    check_links(path)  # Or it could be taken for a Hugging Face name.
    refuse_url(os.fspath(source))
    if is_hub_name(source):
        return None
    if has_gguf_suffix(path.name):
        raise CheckpointError(f"There is no file {path}. Give a file, or a name such as owner/model/file.gguf.")
    raise CheckpointError(f"There is no folder {path}. Give a folder, or a Hugging Face name such as owner/model.")
