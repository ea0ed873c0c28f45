"""Finds the weights that an export holds differently from its model, without having both in memory."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_infer.card import ModelCard
from paddle_infer.layers.stack import FusedMultiTransformer
from paddle_infer.ops.gpu import on_device
from paddle_infer.ops.host import CPU, as_array
from paddle_infer.ops.native.weights import PackedWeights
from paddle_infer.ops.portable.weights import PlainWeights
from paddle_infer.runtime.dynamic import DynamicRunner
from paddle_infer.runtime.export.manifest import weighted_stems
from paddle_infer.runtime.export.paths import utf8_path
from paddle_infer.verification.parts import has_tied_head, model_parts, part_name


class Fingerprint(NamedTuple):
    shape: tuple[int, ...]
    digests: tuple[bytes, ...]  # One for each layer, if the tensor is stacked over them.
    owners: tuple[str, ...]  # The part that each digest is of.


def _digests(tensor: Tensor, pieces: int) -> tuple[bytes, ...]:
    values = np.ascontiguousarray(as_array(tensor)).reshape(pieces, -1)
    return tuple(hashlib.sha256(piece.data).digest() for piece in values)


def model_fingerprints(runner: DynamicRunner) -> list[Fingerprint]:
    fingerprints = []
    for path, part in model_parts(runner).items():
        held = part.weights.held_layers if isinstance(part.weights, PackedWeights) else {}
        some_layers = {f"weights.{name.replace('.', '_')}": layers for name, layers in held.items()}
        for name, tensor in part.named_buffers():
            layers = some_layers.get(name, [0])
            if isinstance(part.weights, PlainWeights) and isinstance(part, FusedMultiTransformer):
                layers = [int(name.rpartition("_")[2])]
            elif isinstance(part, FusedMultiTransformer) and tensor.shape[0] == part.spec.layers:
                layers = list(range(part.spec.layers))
            owners = tuple(part_name(path, part, layer) for layer in layers)
            if path == "head" and has_tied_head(runner) and "matrix_weight" in name:
                owners = ("embedding (tied to the head)",)
            fingerprints.append(Fingerprint(tuple(tensor.shape), _digests(tensor, len(owners)), owners))
    return fingerprints


def _exported_tensors(folder: Path, card: ModelCard) -> Iterator[Tensor]:
    for stem in weighted_stems(card):
        with on_device(CPU), utf8_path(folder / stem) as path:
            program = paddle.jit.load(path)
        yield from (*program.parameters(), *program.buffers())


def changed_parts(model: list[Fingerprint], folder: Path, card: ModelCard) -> list[str]:
    """A program's tensors have no telling names, so they are paired by their shapes and contents."""
    unpaired = dict(enumerate(model))
    strangers = []
    for tensor in _exported_tensors(folder, card):
        alike = {index: each for index, each in enumerate(model) if each.shape == tuple(tensor.shape)}
        digests = {pieces: _digests(tensor, pieces) for pieces in {len(each.digests) for each in alike.values()}}
        equal = [index for index, each in alike.items() if each.digests == digests[len(each.digests)]]
        if equal:
            unpaired.pop(next((index for index in equal if index in unpaired), -1), None)
        else:
            strangers.append((alike, digests))
    changed = []
    for alike, digests in strangers:
        # Of the model's tensors that have no twin, the one that has most layers in common with it.
        owners = {
            index: [o for o, a, b in zip(each.owners, each.digests, digests[len(each.digests)], strict=True) if a != b]
            for index, each in alike.items()
            if index in unpaired
        }
        if owners:
            closest = min(owners, key=lambda index: len(owners[index]))
            del unpaired[closest]
            changed += owners[closest]
    in_order = dict.fromkeys(owner for each in model for owner in each.owners)
    return [owner for owner in in_order if owner in changed]
