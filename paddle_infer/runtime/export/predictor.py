"""Runs an exported folder on Paddle Inference."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from paddle import Tensor, inference

from paddle_infer.errors import BackendError, CheckpointError, OutOfMemoryError, RequestError
from paddle_infer.layers.cache import KVCache
from paddle_infer.ops import gpu
from paddle_infer.ops.backend import Backend, computing_on, float32_products
from paddle_infer.ops.host import CPU
from paddle_infer.ops.library import private_weights, take_op_error
from paddle_infer.ops.selection import select_for_export
from paddle_infer.runtime.export.fork_safety import ForkSafePredictor
from paddle_infer.runtime.export.integrity import check_checksums, check_sizes, warn_of_edits
from paddle_infer.runtime.export.manifest import (
    ENCODER_STEM,
    PROGRAM_STEM,
    VISION_STEM,
    Manifest,
    check_ranks,
    rank_stem,
    read_manifest,
)
from paddle_infer.runtime.export.signature import check_agreement
from paddle_infer.runtime.runner import Runner
from paddle_infer.specs import WHOLE, Shard

_FIRST_POOL_MEGABYTES = 100  # Paddle's allocator grows from there.
_WEIGHTS_MARGIN = 1.02  # The allocator rounds sizes up, and cannot use every idle byte.
# Running out of memory, in the words of Paddle's allocator, CUDA and C++.
_OUT_OF_MEMORY = re.compile(r"ResourceExhausted|out of memory|bad_alloc", re.IGNORECASE)


def load_predictor(folder: Path, program: str, weights: str, backend: Backend, threads: int) -> "inference.Predictor":
    """`program` and `weights` are the stems of two files in the folder."""
    weights_file = folder / f"{weights}.pdiparams"
    try:
        if gpu.is_gpu(backend.place):
            _check_room(weights_file, backend.place)
        # As bytes, since Paddle would refuse or misspell a str whose file name is not UTF-8.
        config = inference.Config(os.fsencode(folder / f"{program}.json"), os.fsencode(weights_file))
        config.disable_glog_info()
        # The program is fused already, and a pass could turn the cache's in-place update into a copy.
        config.enable_custom_passes([], True)
        config.delete_pass("constant_folding_pass")  # It would expand quantised weights to float32.
        config.disable_onednn()
        config.set_cpu_math_library_num_threads(threads if backend.name == "portable" else 1)
        if backend.place is not CPU:
            config.enable_use_gpu(_FIRST_POOL_MEGABYTES, backend.place.get_device_id())
        return inference.create_predictor(config)
    except MemoryError:  # No fault of the folder's.
        raise
    except Exception as error:  # Paddle raises many kinds, with a C++ trace in the text.
        raise CheckpointError(f"Paddle Inference cannot load {folder}. Export the model again.") from error


def _check_room(weights_file: Path, place: gpu.Place) -> None:
    """Paddle drops the error of an upload that fails, and leaves those weights empty."""
    needed, free = int(weights_file.stat().st_size * _WEIGHTS_MARGIN), gpu.free_bytes(place)
    if needed > free:
        raise OutOfMemoryError(
            f"The weights in {weights_file} need {needed} bytes, but {gpu.device_name(place)} has {free} free. "
            "Free some of its memory, use another device, or export int8 or int4 weights."
        )


def run_predictor(predictor: "inference.Predictor", inputs: list[Tensor], backend: Backend) -> list[Tensor]:
    """Raises a native op's own message, which Paddle Inference replaces with "std::exception"."""
    native = backend.name != "portable"
    if native:
        take_op_error()  # An earlier call's error must not be blamed for this one.
    try:
        with float32_products(backend), private_weights() if backend.name == "cuda" else nullcontext():
            outputs: list[Tensor] = predictor.run(inputs)
    except Exception as error:
        if not (native and (cause := take_op_error())):
            raise
        if _OUT_OF_MEMORY.search(cause):
            raise OutOfMemoryError(
                f"{gpu.device_name(backend.place)} ran out of memory in a step. Lower step_tokens or cache_bytes. "
                f"The op reported: {' '.join(cause.split())}"
            ) from error
        raise BackendError(
            f"The exported program failed in {cause}. Export the model again, and please report this if it recurs."
        ) from error
    return outputs


def open_export(
    folder: Path, ranks: int, weights: str, backend: Backend | str, device: str
) -> tuple[Manifest, Backend]:
    """Refuses what it can without loading a program. `backend` is a name, or the very backend that wrote the export."""
    manifest = read_manifest(folder)
    card = manifest.card
    check_ranks(folder, manifest, ranks)
    if weights not in ("auto", card.weights):
        raise RequestError(
            f"{folder} was exported with weights '{card.weights}', so it cannot run with '{weights}'. "
            "Leave weights at 'auto', or export the checkpoint again."
        )
    if isinstance(backend, str):
        backend = select_for_export(folder, card.backend, backend, device)
    check_sizes(folder, manifest)
    # Checksums vouch for a manifest that is as it was written, which spares parsing a large program twice.
    if manifest.checksums is None or manifest.is_edited:
        check_agreement(folder, manifest, Shard(0, ranks))
    warn_of_edits(folder, manifest)
    return manifest, backend


class PredictorRunner(Runner):
    """A predictor must never be the last to hold NumPy's memory.

    It lets go of its inputs on a thread of its own, which would then need the GIL, and its destructor waits for that
    thread while it holds the GIL. So inputs are copied, and caches outlive the predictors.
    """

    _shares_inputs = False

    exported = True

    def __init__(
        self,
        folder: Path,
        threads: int,
        weights: str = "auto",
        backend: Backend | str = "auto",
        device: str = "auto",
        shard: Shard = WHOLE,
        *,
        allow_damage: bool = False,
    ) -> None:
        """Each rank checks its own files. With `allow_damage` none does, so that `verify` can find where it lies."""
        self._caches: list[KVCache] = []
        manifest, backend = open_export(folder, shard.size, weights, backend, device)
        if not allow_damage:
            check_checksums(folder, manifest, shard)
        self._input_names = manifest.programs[PROGRAM_STEM].inputs
        super().__init__(manifest.card, backend, threads, self._input_names)
        program, vision = rank_stem(PROGRAM_STEM, shard), rank_stem(VISION_STEM, shard)
        self._predictor = ForkSafePredictor(load_predictor(folder, program, program, backend, threads))
        if self.card.vision:
            self._vision_input_names = manifest.programs[VISION_STEM].inputs
            self._image_predictor = ForkSafePredictor(load_predictor(folder, vision, vision, backend, threads))
        if self.card.encoder:
            self._encoder_input_names = manifest.programs[ENCODER_STEM].inputs
            self._encoder = ForkSafePredictor(load_predictor(folder, ENCODER_STEM, ENCODER_STEM, backend, threads))

    def __del__(self) -> None:
        for name in ("_predictor", "_image_predictor", "_encoder"):
            vars(self).pop(name, None)

    def new_cache(self, blocks: int) -> KVCache:
        self._caches.append(super().new_cache(blocks))
        return self._caches[-1]

    def _forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return run_predictor(self._predictor.get(), [inputs[name] for name in self._input_names], self.backend)[0]

    def _encode_prompts(self, inputs: Mapping[str, Tensor]) -> None:
        run_predictor(self._encoder.get(), [inputs[name] for name in self._encoder_input_names], self.backend)

    def _encode_tile(self, pixels: Tensor) -> Sequence[Tensor]:
        return run_predictor(self._image_predictor.get(), [pixels], self.backend)

    def _run_stage(self, stage: int, inputs: Mapping[str, Tensor]) -> Tensor:
        given = {**inputs, **self._as_named_inputs({"stage": np.array([stage], np.int32)})}
        fed = [given[name] for name in self._vision_input_names]
        [rows] = run_predictor(self._image_predictor.get(), fed, self.backend)
        with computing_on(self.backend):
            return rows.clone()  # The predictor writes its next result into the same memory.
