"""Calibrates a checkpoint on the CPU, before it is loaded."""

import gc
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.calibration.float_pass import FloatPass
from paddle_infer.calibration.rounding import round_matrix
from paddle_infer.calibration.samples import text_samples, written_samples
from paddle_infer.calibration.statistics import input_statistics
from paddle_infer.calibration.threads import start_threads
from paddle_infer.checkpoint.contents import Checkpoint
from paddle_infer.checkpoint.remap import Remapped
from paddle_infer.errors import NumericalError, RequestError
from paddle_infer.layers.calibrated import CalibratedMatrices
from paddle_infer.layers.loading import unfit_error
from paddle_infer.layers.sharding import cuts_groups
from paddle_infer.machine import checked_threads
from paddle_infer.ops.backend import Backend
from paddle_infer.ops.selection import select_backend
from paddle_infer.options import EngineOptions
from paddle_infer.processing.tokenizer import Tokenizer
from paddle_infer.progress import progress_bar
from paddle_infer.quantization import CODINGS, GROUP
from paddle_infer.runtime.dynamic import DynamicRunner
from paddle_infer.runtime.export.workspace import scratch_folder
from paddle_infer.specs import TransformerSpec, checked_format

# The parts of a decoder that take four bits. The others keep at least eight.
_ROUNDED_PARTS = ("stacks.", "cross.")
_LARGEST_WEIGHT = float(np.finfo(np.float16).max)


def refuse_export(folder: Path, options: EngineOptions) -> None:
    if options.calibration is not None:
        raise RequestError(
            f"{folder} is an export, whose weights are rounded already, so it cannot take calibration. "
            "Leave that out, or calibrate the checkpoint and export it again."
        )


@contextmanager
def calibrate(
    open_checkpoint: Callable[[], Checkpoint], tokenizer: Tokenizer | None, options: EngineOptions, backend: Backend
) -> Iterator[CalibratedMatrices]:
    """Yields the matrices that a load on `backend` is to take. Their files are removed at the end."""
    name, weight_format = options.calibration_name, checked_format(options.weights)
    assert name is not None and weight_format is not None
    threads, model = checked_threads(options.threads), FloatPass(open_checkpoint())
    if model.plan.checkpoint.tensors.quantized_format():
        raise RequestError(
            "The checkpoint is quantised already, so it cannot take calibration. "
            "Leave that out, or calibrate the model that it was made from."
        )
    if model.plan.blueprint.encoder:
        raise RequestError(
            "Calibration is for decoders, and this model has an encoder too. Leave calibration out, "
            "and its weights are rounded to the nearest level."
        )
    spec = model.plan.blueprint.spec
    _check_ranks(spec.transformer, options.tensor_parallel or 1)
    if (text := options.calibration_text) is not None:
        samples = text_samples(text, tokenizer, spec.context_length, spec.vocab_size)
    else:
        on_cpu = select_backend("portable" if backend.name == "portable" else "cpu", "cpu")
        samples = written_samples(DynamicRunner(open_checkpoint(), on_cpu, "int4", threads), tokenizer)
        gc.collect()  # The model that wrote them is in a reference cycle.
    with ExitStack() as cleanup:
        with _file_errors():
            matrices = CalibratedMatrices(cleanup.enter_context(scratch_folder(Path(tempfile.gettempdir()))), name)
            _round_matrices(model, samples, options.weights, CODINGS[weight_format].has_offsets, threads, matrices)
        del model
        gc.collect()
        yield matrices


def _round_matrices(
    model: FloatPass,
    samples: list[list[int]],
    weight_format: str,
    with_offsets: bool,
    thread_count: int,
    matrices: CalibratedMatrices,
) -> None:
    # A text that repeats itself tells less than its length suggests.
    observations = max(1, len({pair for sample in samples for pair in pairwise(sample)}))
    slots = [model.slots[rule.target] for rule in model.plan.rules if rule.target.startswith(_ROUNDED_PARTS)]
    total = sum(slot.held_values * slot.layers for slot in slots if slot.inputs)

    with start_threads(thread_count) as threads, progress_bar("Calibrating", total) as advance:

        def round_and_keep(matrix: Remapped, inputs: Array) -> None:
            if not matrix.target.startswith(_ROUNDED_PARTS):
                return
            assert isinstance(matrix.values, np.ndarray)
            if not -_LARGEST_WEIGHT <= matrix.values.min() <= matrix.values.max() <= _LARGEST_WEIGHT:
                raise unfit_error(matrix, weight_format)
            try:
                statistics = input_statistics(inputs, observations, threads)
            except FloatingPointError:
                raise NumericalError(
                    f"On the calibration text, the inputs of {' and '.join(matrix.keys)} are not finite. "
                    "Use an undamaged copy of the checkpoint."
                ) from None
            matrices.write(matrix.target, matrix.layer, round_matrix(matrix.values, statistics, with_offsets, threads))
            advance(matrix.values.size)

        model.run(samples, round_and_keep, threads)


def _check_ranks(stack: TransformerSpec, ranks: int) -> None:
    if cuts_groups(stack, ranks):
        raise RequestError(
            f"Calibrated weights share a scale for each {GROUP} inputs, and {ranks} ranks would cut this model's "
            "matrices inside such a group. Lower tensor_parallel, or leave calibration out."
        )


@contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(
            f"Cannot keep the calibrated matrices in a temporary folder: {error.strerror}. Make room, or set TMPDIR."
        ) from None
