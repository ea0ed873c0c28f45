"""Writes an exported folder: beside its destination first, and in place only once it has been checked."""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from paddle_infer.batch import BLOCK_TOKENS, Array, ModelInputs, Run
from paddle_infer.checkpoint.folder import MANIFEST_FILE, is_export
from paddle_infer.errors import CheckpointError, ExportError
from paddle_infer.progress import progress_bar
from paddle_infer.runtime.dynamic import DynamicRunner
from paddle_infer.runtime.export.integrity import describe_edits, find_edits
from paddle_infer.runtime.export.loop.verification import loop_follows_model
from paddle_infer.runtime.export.manifest import (
    ENCODER_STEM,
    LOOP_STEM,
    PROGRAM_STEM,
    VISION_STEM,
    is_program_file,
    rank_stem,
    read_manifest,
    write_manifest,
)
from paddle_infer.runtime.export.predictor import PredictorRunner
from paddle_infer.runtime.export.program import save_encoder, save_image_encoder, save_loop, save_program
from paddle_infer.runtime.export.workspace import move_into_place, remove_abandoned, scratch_folder
from paddle_infer.runtime.interface import RunnerLike

# Relative to the largest logit. Both sides run the same kernels, so only a fault comes near it.
_TOLERANCE = 1e-4
_NO_ROOM_TO_CHECK = (
    "The export was not kept: checking it takes a second copy of the weights, and the memory ran out. "
    "Export smaller weights or, on a GPU, lower cache_bytes or export with the backend 'cpu'."
)

_warn = logging.getLogger("paddle_infer").warning


@runtime_checkable
class ShardedRunner(RunnerLike, Protocol):
    def save_programs(self, folder: Path) -> None: ...

    def beside(self, export: Path) -> AbstractContextManager[RunnerLike]: ...


def check_destination(folder: str | os.PathLike[str]) -> Path:
    """Only nothing, an empty folder, or an export with no added or changed side files may be replaced."""
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise ExportError(f"The destination must be a folder's path, not {folder!r}.")
    try:
        path = Path(os.path.realpath(os.path.expanduser(folder)))
    except ValueError as error:
        raise ExportError(f"{os.fspath(folder)!r} cannot be a folder's path ({error}). Name another.") from None
    with _file_errors(folder):
        remove_abandoned(path.parent)  # First, as it may put back what a killed export had moved from here.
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
    if path.samefile(os.curdir):
        raise ExportError("An export replaces its folder, so it cannot be the current one. Name a new folder.")
    if not path.is_dir() or (any(path.iterdir()) and not is_export(path)):
        raise ExportError(f"{path} exists and is not an export, so it is left alone. Name a new or empty folder.")
    if os.path.ismount(path):
        raise ExportError(f"An export replaces its folder, but {path} is a mount point. Name a folder inside it.")
    if is_export(path):
        _check_unedited(path)


def _check_unedited(path: Path) -> None:
    try:
        edits = find_edits(path, read_manifest(path), os.listdir(path))
    except CheckpointError as error:
        raise ExportError(f"{path} is left alone, as its files cannot be checked. Name a new folder.") from error
    if added := [name for name, edit in edits.items() if edit == "added"]:
        raise ExportError(
            f"{path} holds {', '.join(added)}, which a new export would delete. Move it, or name a new folder."
        )
    if changed := [name for name, edit in edits.items() if edit == "changed"]:
        remedy = "Move the folder" if MANIFEST_FILE in changed else "Move the changed files out"
        raise ExportError(
            f"{path} has changes to {', '.join(changed)}, which a new export would undo. {remedy}, or name a new one."
        )


def _name_undone_edits(path: Path, side_files: Mapping[str, bytes]) -> None:
    """Those that do not stop an export: a file that was removed, and one that may or may not have been changed."""
    manifest = read_manifest(path)
    if removed := {name: edit for name, edit in find_edits(path, manifest, ()).items() if name in side_files}:
        _warn("In %s, %s. The new export has every file again.", path, describe_edits(removed))
    if manifest.checksums is None:
        kept = [name for name in manifest.file_sizes if not is_program_file(name) and (path / name).exists()]
        if differing := [name for name in kept if (path / name).read_bytes() != side_files.get(name)]:
            _warn("%s had no checksums to show an edit. The new export differs in %s.", path, ", ".join(differing))


def export_model(
    runner: RunnerLike, side_files: Mapping[str, bytes], folder: str | os.PathLike[str], loop: bool = False
) -> None:
    """With `loop`, the folder also gets the whole generation loop as a program."""
    if runner.exported:
        raise ExportError("This model is an export already. Copy its folder, or export the checkpoint again.")
    assert isinstance(runner, DynamicRunner | ShardedRunner)
    looped = _loopable(runner) if loop else None
    destination = check_destination(folder)
    with _file_errors(folder):
        destination.parent.mkdir(parents=True, exist_ok=True)
        _name_unlocked_leftovers(destination)
        with scratch_folder(destination.parent) as fresh:
            with progress_bar("Exporting", None):
                _write(runner, side_files, fresh, looped)
                _verify(runner, fresh)
                if looped:
                    _verify_loop(looped, fresh)
            if is_export(check_destination(destination)):
                _name_undone_edits(destination, side_files)
            move_into_place(fresh, destination.name)


def _name_unlocked_leftovers(destination: Path) -> None:
    """Earlier releases locked no temporary folder, so one of theirs may be in use, and is not removed."""
    for folder in destination.parent.glob(".*.????????"):
        if folder.name[1:-9] == destination.name and os.path.isdir(folder / "new"):
            _warn("%s is from an export that did not finish. Delete it, unless that export still runs.", folder)


def check_loop_ranks(ranks: int) -> None:
    if ranks > 1:
        raise ExportError(
            "The loop program runs in one process, so loop and tensor_parallel exclude each other. Drop one."
        )


def _loopable(runner: DynamicRunner | ShardedRunner) -> DynamicRunner:
    check_loop_ranks(runner.ranks)
    assert isinstance(runner, DynamicRunner)
    card = runner.card
    if card.vision and card.vision.cross_attention:
        raise ExportError(
            f"The loop program takes images as embeddings, but {card.family} cross-attends to them. "
            "Export it without the loop."
        )
    if card.encoder:
        raise ExportError(
            f"The loop program runs a decoder alone, but this {card.family} model has an encoder too. "
            "Export it without the loop."
        )
    if card.rotary_axes:
        raise ExportError(
            f"The loop program gives a token one position, but {card.family} has rotary positions on "
            f"{card.rotary_axes} axes. Export it without the loop."
        )
    if "generate" not in card.jobs:
        raise ExportError(
            f"The loop program generates, but this model can only {card.jobs[0]}. Export it without the loop."
        )
    return runner


def save_programs(runner: DynamicRunner, folder: Path) -> None:
    """The step and the encoders of a whole model, or of one rank's shard."""
    save_program(runner.network, runner.card, folder / rank_stem(PROGRAM_STEM, runner.shard))
    if runner.card.vision:
        save_image_encoder(runner.image_encoder, runner.card.vision, folder / rank_stem(VISION_STEM, runner.shard))
    if runner.card.encoder:
        save_encoder(runner.model, runner.card, folder / ENCODER_STEM)


def _write(
    runner: DynamicRunner | ShardedRunner, side_files: Mapping[str, bytes], folder: Path, looped: DynamicRunner | None
) -> None:
    free = shutil.disk_usage(folder).free
    if free < runner.card.weight_bytes:
        raise ExportError(f"The export needs {runner.card.weight_bytes} bytes, but {free} are free. Make room.")
    if looped:  # First, so that the weights which it writes and drops need no room of their own.
        save_loop(looped.model, looped.card, looped.backend, folder / LOOP_STEM)
    if isinstance(runner, DynamicRunner):
        save_programs(runner, folder)
    else:
        runner.save_programs(folder)
    for name, content in side_files.items():
        (folder / name).write_bytes(content)
    write_manifest(folder, runner.card, runner.ranks)
    for file in folder.iterdir():
        with file.open("rb") as written:
            os.fsync(written.fileno())


def _probe_export(runner: DynamicRunner | ShardedRunner, folder: Path) -> dict[str, Array]:
    if isinstance(runner, DynamicRunner):
        return _probe(PredictorRunner(folder, runner.threads, backend=runner.backend))
    with runner.beside(folder) as exported:
        return _probe(exported)


def _verify(runner: DynamicRunner | ShardedRunner, folder: Path) -> None:
    try:
        actual = _probe_export(runner, folder)
    except CheckpointError as error:
        raise ExportError("The export does not load, so it was not kept. Check the free disk space.") from error
    except MemoryError:
        raise ExportError(_NO_ROOM_TO_CHECK) from None
    expected = _probe(runner)
    if not np.isfinite(expected["logits"]).all():
        raise ExportError(
            "The model's logits are not finite, so the export was not kept. Try float32 weights, "
            "or check the checkpoint."
        )
    for name, wanted in expected.items():
        difference = np.abs(actual[name] - wanted).max()
        if not difference <= _TOLERANCE * np.abs(wanted).max():
            raise ExportError(
                f"The export's {name} differ from the model's by {difference:.3g}, so it was not kept. "
                "Try other weights or another backend, and please report this."
            )


def _verify_loop(runner: DynamicRunner, folder: Path) -> None:
    advice = "so the export was not kept. Try other weights or another backend, and please report this."
    try:
        follows = loop_follows_model(runner, folder, _TOLERANCE)
    except MemoryError:
        raise ExportError(_NO_ROOM_TO_CHECK) from None
    except Exception as error:  # Paddle raises many kinds.
        raise ExportError(f"The loop program does not run, {advice}") from error
    if not follows:
        raise ExportError(f"The loop program's tokens differ from the model's, {advice}")


def probe_image_encoder(runner: RunnerLike, random: np.random.Generator) -> Array:
    """The features of a tile of noise, or of two small images of unlike shapes."""
    vision = runner.card.vision
    assert vision is not None
    if not (tower := vision.patches):
        return runner.encode_tile(random.normal(size=(3, vision.image_size, vision.image_size)).astype(np.float32))[0]
    shapes = [
        (rows * tower.merge, columns * tower.merge, 3 * tower.patch_size**2) for rows, columns in ((2, 5), (3, 1))
    ]
    state = runner.embed_patches([random.normal(size=shape).astype(np.float32) for shape in shapes])
    runner.run_tower(state, 0, tower.layers)
    return np.concatenate([features for features, _ in runner.project(state)])


def _probe(runner: RunnerLike) -> dict[str, Array]:
    """A ragged prefill that crosses a block and takes embeddings or an image, and a step that needs its cache."""
    card, found = runner.card, {}
    random = np.random.default_rng(0)
    long = random.integers(card.vocab_size, size=min(BLOCK_TOKENS + 3, card.context_length - 1)).tolist()
    embeds = random.normal(0, 0.05, (1, card.embedding_width)).astype(np.float32)
    inputs = ModelInputs(embeds)
    if card.bidirectional:  # Its texts are whole, and it has no cache to go on from.
        long = long or [0]
        pair = ModelInputs(prefix_length=len(long), second_start=len(long) // 2, pooling_start=1)
        texts = [Run(long, 0, [2, 0], 1, pair), Run([-1], 0, [1], 1, ModelInputs(embeds, prefix_length=1))]
        return {"logits": runner.run(texts, runner.new_cache(3)).copy()}
    if card.vision:
        features = probe_image_encoder(runner, random)
        found["image features"] = features  # A gate that is nearly shut would hide their faults from the logits.
        inputs = ModelInputs(embeds, 0, (features,), (0,)) if card.vision.cross_attention else ModelInputs(features)
    if card.rotary_axes:
        inputs = replace(inputs, rotary_positions=np.arange(card.rotary_axes, dtype=np.int32)[None] + 1)
    cache, table = runner.new_cache(6 if card.encoder else 3), ModelInputs(long_rotary=card.rotary_switch is not None)
    runs = [Run(long, 0, [2, 0], 1, table), Run([-1], 0, [1], 1, inputs)]
    if card.encoder:  # The same tokens are its prompts.
        runs = [run._replace(cross_blocks=[3 + n for n in run.blocks], cross_length=len(run.token_ids)) for run in runs]
        runner.encode([run._replace(blocks=run.cross_blocks) for run in runs], cache)
    first = runner.run(runs, cache).copy()
    second = runner.run([run._replace(token_ids=long[:1], past_length=len(run.token_ids)) for run in runs[::-1]], cache)
    return found | {"logits": np.concatenate([first, second])}
