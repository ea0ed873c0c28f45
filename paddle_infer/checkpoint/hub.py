"""Fetches a model from Hugging Face, or finds it whole in the local cache."""

import glob
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_cached_repo_tree, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import tqdm

from paddle_infer.checkpoint.folder import CONFIG_FILES, SMALL_FILES, check_no_adapter
from paddle_infer.checkpoint.weight_files import INDEX_SUFFIX, leading_file, shard_names
from paddle_infer.errors import CheckpointError


def fetch_model(name: str, check: Callable[[Path], object] | None = None) -> Path:
    """A complete cached copy starts at once and needs no network. `check` sees the folder before weights come."""
    try:
        if (folder := _cached_folder(name)) and _missing_files(name, folder) == []:
            check_no_adapter(folder)
            return folder
        folder = _download(name, None, list(SMALL_FILES))
        check_no_adapter(folder)
        if check and (folder / "config.json").exists():
            check(folder)
        for _ in range(2):  # An index comes before the shards that it names.
            if missing := _missing_files(name, folder):
                _download(name, folder.name, missing)
        # Without a network, the client returns whatever part it has.
        if _missing_files(name, folder) != []:
            raise _unreachable(name)
        return folder
    except CheckpointError:
        raise
    except errors.LocalEntryNotFoundError as error:
        cause = error.__cause__
        raise (_refused(name, cause) if isinstance(cause, errors.HfHubHTTPError) else _unreachable(name)) from error
    except errors.HfHubHTTPError as error:
        raise _refused(name, error) from error
    except errors.HFValidationError as error:
        raise CheckpointError(f"'{name}' is neither a folder nor a Hugging Face name. Check the spelling.") from error
    except Exception as error:  # The HTTP client's own errors, and a full disk, share no base class.
        raise CheckpointError(f"Downloading '{name}' failed ({error}). Run again to resume.") from error


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    """The client would leave its bars open, and the next bar would draw over them."""
    with ExitStack() as bars:

        class PassingBar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"leave": False})
                bars.callback(self.close)

        patterns = list(map(glob.escape, files))
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=PassingBar))


def _cached_folder(name: str) -> Path | None:
    configs = (try_to_load_from_cache(name, file) for file in CONFIG_FILES)
    return next((Path(config).parent for config in configs if isinstance(config, str)), None)


def _missing_files(name: str, folder: Path) -> list[str] | None:
    """None if the repository's listing is not cached: only it tells an optional file from one not yet fetched."""
    try:
        listed = {file.path for file in get_cached_repo_tree(name, revision=folder.name)}
    except errors.CachedRepoTreeNotFoundError:
        return None
    needed = list(SMALL_FILES)
    if weights := leading_file(folder, listed.__contains__):
        needed.append(weights)
        if weights.endswith(INDEX_SUFFIX) and (folder / weights).exists():
            needed += shard_names(folder / weights)
    return [file for file in needed if file in listed and not (folder / file).exists()]


def _unreachable(name: str) -> CheckpointError:
    remedy = "Connect to the network (and unset HF_HUB_OFFLINE), or give a checkpoint folder."
    if (folder := _cached_folder(name)) is None:
        return CheckpointError(
            f"'{name}' is not a folder and is not cached, and Hugging Face cannot be reached. {remedy}"
        )
    missing = _missing_files(name, folder)
    state = f"lacks {', '.join(missing)}" if missing else "may be incomplete"
    return CheckpointError(
        f"The cached copy of '{name}' in {folder} {state}, and Hugging Face cannot be reached. {remedy}"
    )


def _refused(name: str, error: errors.HfHubHTTPError) -> CheckpointError:
    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        return CheckpointError(
            f"'{name}' is a gated model, and you have no access to it yet. Ask for access on its page at Hugging Face. "
            "Once it is granted, log in as that user with `hf auth login`, or set HF_TOKEN."
        )
    if status == 403:
        return CheckpointError(
            f"Hugging Face denies access to '{name}'. If the model is gated, ask for access on its page, and log in "
            "with `hf auth login` and a token that may read gated repositories."
        )
    if status not in (401, 404):
        return CheckpointError(f"Hugging Face answered with the error {status} for '{name}'. Try again later.")
    return CheckpointError(
        f"'{name}' is not a folder, and Hugging Face does not serve a model of that name. "
        "Check the spelling; for a private model, log in with `hf auth login`."
    )
