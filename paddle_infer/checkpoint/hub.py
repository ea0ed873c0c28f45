"""Fetches a model from Hugging Face, or finds it whole in the local cache."""

import glob
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    errors,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    list_repo_files,
    model_info,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import tqdm

from paddle_infer.checkpoint.folder import (
    ADAPTER_WEIGHTS,
    CONFIG_FILES,
    SMALL_FILES,
    adapter_leading_file,
    check_no_adapter_beside,
)
from paddle_infer.checkpoint.gguf.files import gguf_models, gguf_parts, only_gguf, part_names
from paddle_infer.checkpoint.modules import module_files
from paddle_infer.checkpoint.weight_files import INDEX_SUFFIX, leading_file, shard_names
from paddle_infer.errors import CheckpointError

_Exists = Callable[[str], bool]  # Whether the repository has a file.
# Chooses, from a download's folder, the weight files or indexes to fetch.
_Chooser = Callable[[Path, _Exists], list[str | None]]


def fetch_model(
    name: str, check: Callable[[Path], object] | None = None, revision: str | None = None, with_adapter: bool = False
) -> Path:
    """A complete cached copy starts at once and needs no network. `check` sees the folder before weights come."""

    def choose(folder: Path, exists: _Exists) -> list[str | None]:
        weights = leading_file(folder, exists)
        if weights and not with_adapter:
            check_no_adapter_beside(folder, has_weights=True)
            return [weights]
        return [weights, adapter_leading_file(folder, exists)]

    repository, wanted = _split(name)
    with _download_errors(repository, revision):
        if wanted is not None:
            return _fetch_gguf(repository, revision, wanted)
        folder = _fetch_folder(repository, revision, choose, check)
        return _fetch_gguf(repository, revision, None) if _has_only_gguf(repository, folder) else folder


def fetch_adapter(name: str, revision: str | None) -> Path:
    """Leaves out any weights of a whole model that lie beside it."""
    with _download_errors(name, revision):
        return _fetch_folder(name, revision, lambda folder, exists: [adapter_leading_file(folder, exists)])


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    """The folder of what is cached of a repository. Its name is the commit."""
    repository, _ = _split(name)
    try:
        for file in (*CONFIG_FILES, *ADAPTER_WEIGHTS, *gguf_models(_cached_listing(repository, revision) or ())):
            if isinstance(path := try_to_load_from_cache(repository, file, revision=revision), str):
                return Path(path).parents[file.count("/")]
    except errors.HFValidationError:  # Fetching it will say so.
        pass
    return None


def _split(name: str) -> tuple[str, str | None]:
    """The repository, and the GGUF file or type that the name asks for."""
    match = re.fullmatch(r"([^/]+/[^/:]+)[/:](.+)", name)
    return (match[1], match[2]) if match else (name, None)


def _fetch_folder(
    name: str, revision: str | None, choose: _Chooser, check: Callable[[Path], object] | None = None
) -> Path:
    if (folder := cached_snapshot(name, revision)) and _missing_files(name, folder, choose) == []:
        return folder
    unlisted = _unlisted_files(name, revision)
    download = partial(_download_by_name, unlisted) if unlisted else _download
    folder = download(name, revision, list(SMALL_FILES))
    if check and (folder / "config.json").exists():
        check(folder)
    for _ in range(2):  # An index comes before the shards that it names.
        if missing := _missing_files(name, folder, choose, unlisted):
            download(name, folder.name, missing)
    # Without a network, the client returns whatever part it has.
    if _missing_files(name, folder, choose, unlisted) != []:
        raise _unreachable(name, revision)
    return folder


def _unlisted_files(name: str, revision: str | None) -> _Exists | None:
    """Stands for the listing, if the hub has the model but no listing of its files, as some mirrors do."""
    with suppress(Exception):  # The download will meet the same fault, and explain it.
        commit = model_info(name, revision=revision).sha
        if not _is_served(lambda: list_repo_files(name, revision=commit)):
            return cache(lambda file: _is_served(lambda: get_hf_file_metadata(hf_hub_url(name, file, revision=commit))))
    return None


def _is_served(request: Callable[[], object]) -> bool:
    """The client's `file_exists` takes a 404 only with the hub's own error code, which a mirror may not send."""
    try:
        request()
    except errors.HfHubHTTPError as error:
        if error.response.status_code == 404:
            return False
        raise
    return True


def _download_by_name(exists: _Exists, name: str, revision: str | None, files: list[str]) -> Path:
    """As Transformers does. The first file settles the commit."""
    if (first := next(filter(exists, files), None)) is None:
        raise CheckpointError(f"The hub lists no files of '{name}', and has no config.json of it. Give a folder.")
    folder = Path(hf_hub_download(name, first, revision=revision)).parents[first.count("/")]
    for file in _absent(folder, files, exists):
        hf_hub_download(name, file, revision=folder.name)
    return folder


def _fetch_gguf(name: str, revision: str | None, wanted: str | None) -> Path:
    """`wanted` is a file, or a type such as Q4_K_M."""
    if wanted and (cached := _cached_gguf(name, revision, wanted)):  # Whoever fetched it may have cached no listing.
        return cached
    models = gguf_models(_cached_listing(name, revision) or list_repo_files(name, revision=revision))
    if not models:
        raise CheckpointError(f"'{name}' has no GGUF file. Give the repository's name alone.")
    chosen = models
    if wanted:
        of_type = re.compile(rf"(.*[-_./])?{re.escape(wanted)}(-\d+-of-\d+)?\.gguf", re.IGNORECASE)
        chosen = [it for it in models if wanted in part_names(it) or of_type.fullmatch(it)]
    if (file := only_gguf(name, chosen)) is None:
        raise CheckpointError(f"'{name}' has no GGUF model {wanted!r}. Its files are {', '.join(models)}.")
    path = _cached_gguf(name, revision, file) or _download(name, revision, part_names(file)) / file
    if not all(part.exists() for part in gguf_parts(path)):
        raise _unreachable(name, revision)
    return path


def _cached_gguf(name: str, revision: str | None, file: str) -> Path | None:
    first = try_to_load_from_cache(name, part_names(file)[0], revision=revision)
    return Path(first) if isinstance(first, str) and all(part.exists() for part in gguf_parts(Path(first))) else None


def _has_only_gguf(name: str, folder: Path) -> bool:
    listed = _cached_listing(name, folder.name) or set()
    has_others = leading_file(folder, listed.__contains__) or listed & ADAPTER_WEIGHTS.keys()
    return bool(gguf_models(listed)) and not has_others


@contextmanager
def _download_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(
            f"'{name}' has no revision {revision!r}. Give one of its branches or tags, or a commit's full hash."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        cause = error.__cause__
        if isinstance(cause, errors.HfHubHTTPError):
            raise _refused(name, cause) from error
        raise _unreachable(name, revision) from error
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


def _cached_listing(name: str, revision: str | None) -> set[str] | None:
    try:
        return {file.path for file in get_cached_repo_tree(name, revision=revision)}
    except errors.CachedRepoTreeNotFoundError:
        return None


def _missing_files(name: str, folder: Path, choose: _Chooser, exists: _Exists | None = None) -> list[str] | None:
    """None with neither `exists` nor a cached listing: only they tell an optional file from one not yet fetched."""
    if exists is None:
        if (listed := _cached_listing(name, folder.name)) is None:
            return None
        exists = listed.__contains__
    needed = [*SMALL_FILES, *module_files(folder, exists)]
    for weights in filter(None, choose(folder, exists)):
        needed.append(weights)
        if weights.endswith(INDEX_SUFFIX) and (folder / weights).exists():
            needed += shard_names(folder / weights)
    return _absent(folder, needed, exists)


def _absent(folder: Path, files: list[str], exists: _Exists) -> list[str]:
    return [file for file in files if not (folder / file).exists() and exists(file)]


def _unreachable(name: str, revision: str | None) -> CheckpointError:
    remedy = "Connect to the network (and unset HF_HUB_OFFLINE), or give a checkpoint folder."
    if (folder := cached_snapshot(name, revision)) is None:
        at = f" at the revision {revision!r}" if revision else ""
        return CheckpointError(
            f"'{name}' is not a folder and is not cached{at}, and Hugging Face cannot be reached. {remedy}"
        )
    missing = _missing_files(name, folder, lambda folder, exists: [leading_file(folder, exists)])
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
