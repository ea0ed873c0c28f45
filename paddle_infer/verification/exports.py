"""Checks an export: against the model that it was made from, or else against itself."""

import os
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from paddle_infer.card import ModelCard
from paddle_infer.errors import CheckpointError, ExportError, some_of
from paddle_infer.ops.backend import Backend
from paddle_infer.processing.tokenizer import Tokenizer, load_tokenizer
from paddle_infer.runtime.dynamic import DynamicRunner
from paddle_infer.runtime.export.integrity import damaged_programs, describe_edits, find_edits
from paddle_infer.runtime.export.manifest import LOOP_STEM, read_manifest, write_manifest
from paddle_infer.runtime.export.predictor import PredictorRunner
from paddle_infer.runtime.export.writing import save_programs
from paddle_infer.verification.findings import Finding
from paddle_infer.verification.fingerprints import Fingerprint, changed_parts
from paddle_infer.verification.passage import built_in_prose
from paddle_infer.verification.probe import Observation, Probe
from paddle_infer.verification.tolerance import SAME_ARITHMETIC, batching_limit, difference

CHECK = "export"


@dataclass(frozen=True)
class Original:
    """What is kept of a loaded model once it has made room for its export."""

    card: ModelCard
    observation: Observation
    fingerprints: list[Fingerprint]
    tokenizer: Tokenizer | None  # None if the export need not have it.


def write_trial_export(runner: DynamicRunner, folder: Path) -> None:
    """Not `export_model`, whose own check holds two models in memory and does not say where they differ."""
    try:
        save_programs(runner, folder)
        write_manifest(folder, runner.card)
    except OSError as error:
        raise ExportError(
            f"Cannot write a trial export in {folder}: {error.strerror}. Make room, set TMPDIR, or give --skip export."
        ) from None


def compare_export(
    folder: Path, name: str, original: Original, probe: Probe, backend: Backend, threads: int
) -> Finding:
    damaged: list[str] = []
    notes: list[str] = []
    try:
        damaged = damaged_programs(folder, read_manifest(folder))
        notes = [f"{file} does not have its checksum" for file in damaged] + _file_notes(folder)
        runner = PredictorRunner(folder, threads, "auto", backend, allow_damage=True)
        unlike = _unlike_settings(runner.card, original.card)
        if unlike:
            return Finding(CHECK, "FAILED", f"{name} is not of this checkpoint", unlike + notes)
        observed = probe.observe(runner)
        del runner
        changed = changed_parts(original.fingerprints, folder, original.card)
        same_tokens = _tokenizes_alike(folder, original.tokenizer)
    except Exception as error:  # Paddle raises many kinds for a damaged program.
        if not (damaged or isinstance(error, CheckpointError)):
            raise
        return Finding(
            CHECK, "FAILED", str(error) if isinstance(error, CheckpointError) else f"{name} does not run", notes
        )
    differences = observed.differences(original.observation)
    details = [f"{what} differ by {found:.2g} (limit {SAME_ARITHMETIC:.2g})" for what, found in differences.items()]
    details.append(f"weights differ in {some_of(changed)}" if changed else "all weights are equal, bit for bit")
    details += [] if same_tokens else ["its tokenizer is missing, or splits the built-in prose differently"]
    details += notes
    if changed:
        place = changed[0]
    elif max(differences.values()) > SAME_ARITHMETIC:
        # An encoder's cache is scratch, which shows nothing of its layers.
        place = "the program" if original.card.bidirectional else _first_difference(observed, original.observation)
    elif not same_tokens:
        place = "the tokenizer"
    elif damaged:
        return Finding(CHECK, "FAILED", f"{name} is damaged, and will not load. Export it again", details)
    else:
        return Finding(CHECK, "ok", f"{name} agrees with the loaded model", details)
    return Finding(CHECK, "FAILED", f"{name} and the loaded model first differ in {place}", details)


def check_alone(runner: PredictorRunner, folder: Path, probe: Probe) -> Finding:
    observed = probe.observe(runner)
    if not all(np.isfinite(each).all() for each in (observed.outputs, observed.image_features) if each is not None):
        return Finding(CHECK, "FAILED", "its outputs are not finite. Export the checkpoint again")
    found = observed.difference(probe.outputs_one_by_one(runner))
    limit = batching_limit(runner.card, runner.backend)
    details = [f"{observed.kind} differ by {found:.2g} (limit {limit:.2g})", *_file_notes(folder)]
    work, ending = ("batching and decoding", "") if observed.kind == "logits" else ("batching", "s")
    if found > limit:
        return Finding(CHECK, "FAILED", f"{work} change{ending} its {observed.kind}", details)
    whole = "its programs and weights are whole, and " if read_manifest(folder).checksums else ""
    return Finding(CHECK, "ok", f"{whole}{work} leave{ending} its {observed.kind} as they are", details)


def _file_notes(folder: Path) -> list[str]:
    manifest, notes = read_manifest(folder), []
    if manifest.checksums is None:
        notes.append("it has no checksums, so its files could not be checked beyond their sizes")
    if edits := find_edits(folder, manifest, os.listdir(folder)):
        notes.append(f"since the export, {describe_edits(edits)}")
    if (folder / f"{LOOP_STEM}.json").exists():
        notes.append("its loop program was not run")
    return notes


def _unlike_settings(exported: ModelCard, loaded: ModelCard) -> list[str]:
    names = [each.name for each in fields(ModelCard) if not each.name.endswith("_bytes")]
    pairs = {name: (getattr(exported, name), getattr(loaded, name)) for name in names}
    return [f"its {name} is {found}, not {wanted}" for name, (found, wanted) in pairs.items() if found != wanted]


def _tokenizes_alike(folder: Path, original: Tokenizer | None) -> bool:
    if original is None:
        return True
    exported = load_tokenizer(folder)
    return exported is not None and exported.encode(built_in_prose()) == original.encode(built_in_prose())


def _first_difference(observed: Observation, expected: Observation) -> str:
    """A program shows no hidden states, but its cache shows what each layer made of its input."""
    if observed.differences(expected).get("image features", 0) > SAME_ARITHMETIC:
        return "the image encoder"
    if difference(*(each.encoder_blocks.reshape(1, -1) for each in (observed, expected))) > SAME_ARITHMETIC:
        return "the encoder"
    for layer, (found, wanted) in enumerate(zip(observed.cache, expected.cache, strict=True)):
        if difference(found.reshape(1, -1), wanted.reshape(1, -1)) > SAME_ARITHMETIC:
            return f"{f'layer {layer - 1}' if layer else 'the embedding'}, or the keys and values of layer {layer}"
    return f"layer {len(expected.cache) - 1}, or the final norm and head"
