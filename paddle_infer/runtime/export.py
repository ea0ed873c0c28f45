"""Writes an exported folder: beside its destination first, and in place only once it has been checked."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from paddle_infer.batch import BLOCK_TOKENS, Array, Run
from paddle_infer.config import ModelCard
from paddle_infer.errors import CheckpointError, ExportError
from paddle_infer.progress import progress_bar
from paddle_infer.runtime.dynamic import DynamicRunner
from paddle_infer.runtime.loop.verification import loop_follows_model
from paddle_infer.runtime.manifest import (
    LOOP_STEM,
    MANIFEST_FILE,
    PROGRAM_STEM,
    VISION_STEM,
    is_export,
    read_manifest,
    write_manifest,
)
from paddle_infer.runtime.predictor import PredictorRunner
from paddle_infer.runtime.program import save_image_encoder, save_loop, save_program
from paddle_infer.runtime.runner import Runner

# Relative to the largest logit. Both sides run the same kernels, so only a fault comes near it.
_TOLERANCE = 1e-4


def check_destination(folder: str | os.PathLike[str]) -> Path:
    """Only nothing, an empty folder, or an export that holds no other files may be replaced."""
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise ExportError(f"The destination must be a folder's path, not {folder!r}.")
    path = Path(os.path.realpath(os.path.expanduser(folder)))
    with _file_errors(folder):
        if path.exists():
            _check_replaceable(path)
    return path


@contextmanager
def _file_errors(folder: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExportError(
            f"Cannot write {folder}: {error.strerror or error}. Check the path, its permissions and the free space."
        ) from error


def _check_replaceable(path: Path) -> None:
    if path == Path.cwd():
        raise ExportError("An export replaces its folder, so it cannot be the current one. Name a new folder.")
    if not path.is_dir() or (any(path.iterdir()) and not is_export(path)):
        raise ExportError(f"{path} exists and is not an export, so it is left alone. Name a new or empty folder.")
    if is_export(path):
        try:
            own_files = {MANIFEST_FILE, *read_manifest(path).file_sizes}
        except CheckpointError as error:
            raise ExportError(f"{path} is left alone, as its manifest cannot be read. Name a new folder.") from error
        if others := sorted({file.name for file in path.iterdir()} - own_files):
            raise ExportError(
                f"{path} holds {', '.join(others)}, which a new export would delete. Move it, or name a new folder."
            )


def export_model(
    runner: DynamicRunner, side_files: Mapping[str, bytes], folder: str | os.PathLike[str], loop: bool = False
) -> None:
    """With `loop`, the folder also gets the whole generation loop as a program."""
    if loop:
        _check_loopable(runner.card)
    destination = check_destination(folder)
    with _file_errors(folder):
        destination.parent.mkdir(parents=True, exist_ok=True)
        workspace = Path(tempfile.mkdtemp(prefix=f".{destination.name}.", dir=destination.parent))
        fresh, previous = workspace / "new", workspace / "previous"
        try:
            with progress_bar("Exporting", None):
                _write(runner, side_files, fresh, loop)
                _verify(runner, fresh)
                if loop:
                    _verify_loop(runner, fresh)
            if check_destination(destination).exists():
                destination.rename(previous)
            fresh.rename(destination)
        finally:
            if previous.exists() and not destination.exists():
                previous.rename(destination)
            shutil.rmtree(workspace, ignore_errors=True)


def _check_loopable(card: ModelCard) -> None:
    if card.vision and card.vision.cross_attention:
        raise ExportError(
            f"The loop program takes images as embeddings, but {card.family} cross-attends to them. "
            "Export it without the loop."
        )


def _write(runner: DynamicRunner, side_files: Mapping[str, bytes], folder: Path, loop: bool) -> None:
    folder.mkdir()
    free = shutil.disk_usage(folder).free
    if free < runner.card.weight_bytes:
        raise ExportError(f"The export needs {runner.card.weight_bytes} bytes, but {free} are free. Make room.")
    if loop:  # First, so that the weights which it writes and drops need no room of their own.
        save_loop(runner.model, runner.card, runner.backend, folder / LOOP_STEM)
    save_program(runner.model, runner.card, folder / PROGRAM_STEM)
    if runner.card.vision:
        save_image_encoder(runner.image_encoder, runner.card.vision, folder / VISION_STEM)
    for name, content in side_files.items():
        (folder / name).write_bytes(content)
    write_manifest(folder, runner.card)
    for file in folder.iterdir():
        with file.open("rb") as written:
            os.fsync(written.fileno())


def _verify(runner: DynamicRunner, folder: Path) -> None:
    try:
        actual = _probe(PredictorRunner(folder, runner.threads, backend=runner.backend))
    except CheckpointError as error:
        raise ExportError("The export does not load, so it was not kept. Check the free disk space.") from error
    except MemoryError:
        raise ExportError(
            "The export was not kept: checking it takes a second copy of the weights, and the memory ran out. "
            "Export smaller weights or, on a GPU, lower cache_bytes or export with the backend 'cpu'."
        ) from None
    expected = _probe(runner)
    if not np.isfinite(expected).all():
        raise ExportError(
            "The model's logits are not finite, so the export was not kept. Try float32 weights, "
            "or check the checkpoint."
        )
    difference = np.abs(actual - expected).max()
    if not difference <= _TOLERANCE * np.abs(expected).max():
        raise ExportError(
            f"The export's logits differ from the model's by {difference:.3g}, so it was not kept. "
            "Try other weights or another backend, and please report this."
        )


def _verify_loop(runner: DynamicRunner, folder: Path) -> None:
    advice = "so the export was not kept. Try other weights or another backend, and please report this."
    try:
        follows = loop_follows_model(runner, folder, _TOLERANCE)
    except Exception as error:  # Paddle raises many kinds.
        raise ExportError(f"The loop program does not run, {advice}") from error
    if not follows:
        raise ExportError(f"The loop program's tokens differ from the model's, {advice}")


def _probe(runner: Runner) -> Array:
    """A ragged prefill that crosses a block and takes embeddings or an image, and a step that needs its cache."""
    card = runner.card
    random = np.random.default_rng(0)
    long = random.integers(card.vocab_size, size=min(BLOCK_TOKENS + 3, card.context_length - 1)).tolist()
    embeds = random.normal(0, 0.05, (1, card.embedding_width)).astype(np.float32)
    short = Run([-1], 0, [1], 1, embeds)
    if card.vision:
        size = card.vision.image_size
        features, _ = runner.encode_tile(random.normal(size=(3, size, size)).astype(np.float32))
        short = (
            short._replace(memory=[features], image_starts=[0])
            if card.vision.cross_attention
            else short._replace(embeds=features)
        )
    cache = runner.new_cache(3)
    first = runner.run([Run(long, 0, [2, 0], 1), short], cache).copy()
    return np.concatenate([first, runner.run([Run(long[:1], 1, [1], 1), Run(long[:1], len(long), [2, 0], 1)], cache)])
