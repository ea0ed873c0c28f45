"""Runs the checks in an order that needs only one model in memory at a time."""

import gc
import tempfile
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path

from paddle_infer.calibration.calibrate import calibrate, refuse_export
from paddle_infer.card import ModelCard
from paddle_infer.checkpoint.contents import Checkpoint
from paddle_infer.checkpoint.folder import MANIFEST_FILE, is_export
from paddle_infer.errors import CheckpointError, RequestError, TensorError
from paddle_infer.layers.calibrated import CalibratedMatrices
from paddle_infer.machine import checked_threads
from paddle_infer.models.source import find_model
from paddle_infer.ops.backend import Backend
from paddle_infer.ops.portable.backend import PortableBackend
from paddle_infer.ops.selection import select_backend, select_place
from paddle_infer.options import EngineOptions
from paddle_infer.processing.tokenizer import load_tokenizer
from paddle_infer.quantization import QUANTIZED_FORMATS
from paddle_infer.runtime.dynamic import DynamicRunner
from paddle_infer.runtime.export.manifest import read_manifest
from paddle_infer.runtime.export.predictor import PredictorRunner
from paddle_infer.runtime.export.workspace import scratch_folder
from paddle_infer.specs import WeightFormat, checked_format
from paddle_infer.verification import account, backends, exports, pooled_quality, quality
from paddle_infer.verification.findings import Finding
from paddle_infer.verification.fingerprints import model_fingerprints
from paddle_infer.verification.parts import has_tied_head
from paddle_infer.verification.passage import fit_to_vocabulary, read_text
from paddle_infer.verification.probe import Probe
from paddle_infer.verification.trace import record


@dataclass(frozen=True)
class Options:
    model: str
    engine: EngineOptions
    export: Path | None
    text: Path | None
    tokens: int
    skip: Collection[str]


def _check_same_calibration(export: Path, card: ModelCard, asked: str | None) -> None:
    """Or else every matrix would differ from the export's."""
    if card.calibration == asked:
        return
    if card.calibration is None:
        raise RequestError(f"{export} was exported without calibration. Leave out --calibration.")
    same = "auto" if card.calibration == "auto" else "with the same text"
    raise RequestError(
        f"{export} was exported with calibration ({card.calibration}). Give --weights {card.weights} and "
        f"--calibration {same}, or give the export as --model to check it by itself."
    )


class Verification:
    def __init__(self, options: Options, announce: Callable[[str], None]) -> None:
        """Refuses what it can before a model is loaded. `announce` is told of each slow piece of work."""
        self._options, self._announce = options, announce
        self._threads = checked_threads(options.engine.threads)
        self._calibrated: CalibratedMatrices | None = None
        select_place(options.engine.backend, options.engine.device)
        text = read_text(options.text, options.tokens)
        if options.export and not is_export(options.export):
            raise RequestError(f"{options.export} has no {MANIFEST_FILE}. Give --export a folder that `export` wrote.")
        self._source = find_model(options.model, options.engine)
        self._folder = self._source.path
        if options.export and is_export(self._folder):
            raise RequestError("With --export, --model must be the checkpoint that it was made from, not an export.")
        if is_export(self._folder):
            refuse_export(self._folder, options.engine)
        export = options.export or self._folder
        if is_export(export) and read_manifest(export).ranks > 1:
            raise RequestError(
                f"{export} was exported with --tensor-parallel, which verify cannot look inside. It was compared with "
                "its model when it was written. Verify the checkpoint instead."
            )
        self._tokenizer = load_tokenizer(self._source.tokenizer_path)
        if options.text and self._tokenizer is None:
            raise RequestError(f"{self._folder} has no tokenizer, so it cannot read --text. Add the tokenizer's files.")
        self._text = None
        # A tokenizer that makes nothing of the built-in prose is a finding, not a bad request.
        if self._tokenizer and (options.text or len(self._tokenizer.encode(text.content)) > 1):
            self._text = text.tokenize(self._tokenizer, options.tokens)

        weights, backend = options.engine.weights, options.engine.backend
        if options.export:
            card = read_manifest(options.export).card
            for option, asked, fixed in (("weights", weights, card.weights), ("backend", backend, card.backend)):
                if asked not in ("auto", fixed):
                    raise RequestError(f"{options.export} was exported with {option} '{fixed}'. Leave out --{option}.")
            if (card.backend, options.engine.device[:3]) in (("cpu", "gpu"), ("cuda", "cpu")):
                raise RequestError(
                    f"{options.export} was exported with backend '{card.backend}', and is compared with the checkpoint "
                    "on that backend. Leave out --device, or give the export as --model to check it by itself."
                )
            _check_same_calibration(options.export, card, options.engine.calibration_name)
            weights, backend = card.weights, card.backend
        self._weights = checked_format(weights)
        self._backend_name = backend

    def findings(self) -> Iterator[Finding]:
        if is_export(self._folder):
            yield from self._of_export()
            return
        with ExitStack() as cleanup:
            yield from self._of_checkpoint(cleanup)

    def _of_export(self) -> Iterator[Finding]:
        options, engine = self._options, self._options.engine
        self._announce("Loading the export")
        try:
            runner = PredictorRunner(self._folder, self._threads, engine.weights, engine.backend, engine.device)
        except CheckpointError as error:
            yield Finding(exports.CHECK, "FAILED", str(error))
            return
        self._prepare(runner.card)
        remedy = f"give it as --model, with --export {options.model}"
        yield Finding(account.CHECK, "skipped", f"only the checkpoint has them: {remedy}")
        yield Finding(backends.CHECK, "skipped", "an export runs on one backend, and is compared only with itself")
        yield from self._tokenizer_faults()
        yield self._skipped(exports.CHECK) or exports.check_alone(runner, self._folder, self._probe)
        yield self._skipped(quality.CHECK) or quality.measure_alone(runner, self._passage)

    def _of_checkpoint(self, cleanup: ExitStack) -> Iterator[Finding]:
        backend = select_backend(self._backend_name, self._options.engine.device)
        with scratch_folder(Path(tempfile.gettempdir())) as scratch:
            loads, original = yield from self._check_loaded(backend, scratch, cleanup)
            if not loads:
                for check in (backends.CHECK, exports.CHECK, quality.CHECK):
                    yield Finding(check, "skipped", "the checkpoint does not load")
                return
            gc.collect()
            if original:
                self._announce("Running the export")
                given = self._options.export
                folder, name = given or scratch, str(given or "a new export")
                yield exports.compare_export(folder, name, original, self._probe, backend, self._threads)
            elif skipped := self._skipped(exports.CHECK):
                yield skipped
        only = self._weights or (checked_format(self._card.weights) if self._card.quantization else None)
        formats = (only,) if only else QUANTIZED_FORMATS
        measure = quality.measure_formats if "generate" in self._card.jobs else pooled_quality.measure_formats
        yield self._skipped(quality.CHECK) or measure(
            lambda name: self._load(backend, name), formats, self._passage, self._card
        )

    def _check_loaded(
        self, backend: Backend, scratch: Path, cleanup: ExitStack
    ) -> Generator[Finding, None, tuple[bool, exports.Original | None]]:
        """Returns whether the checkpoint loads, and what its export is to be compared with."""
        no_comparison = self._skipped(backends.CHECK) or self._no_native_ops(backend)
        checkpoint = self._source.read_checkpoint()
        tensors = account.TensorAccount(checkpoint.tensors)
        try:
            if self._options.engine.calibration:  # Once, for all the loads.
                self._calibrated = cleanup.enter_context(self._calibrate(backend, tensors))
            runner = self._load(backend if no_comparison else PortableBackend(backend.place), self._weights, checkpoint)
        except TensorError as error:  # With any other fault, such as the config's, nothing can be checked.
            yield Finding(account.CHECK, "FAILED", str(error))
            return False, None
        del checkpoint
        self._prepare(runner.card)
        yield tensors.finding(tied=has_tied_head(runner))
        yield from self._tokenizer_faults()

        observed = None
        if no_comparison:
            yield no_comparison
        else:
            self._announce(f"Running {self._probe.description}")
            trace = record(runner, self._probe)
            del runner
            runner = self._load(backend, self._weights)
            observed = self._probe.observe(runner)
            yield backends.compare_backends(runner, observed, trace)

        if self._skipped(exports.CHECK):
            return True, None
        tokenizer = self._tokenizer if self._options.export else None
        observed = observed or self._probe.observe(runner)
        original = exports.Original(runner.card, observed, model_fingerprints(runner), tokenizer)
        if not self._options.export:
            self._announce("Exporting to a temporary folder")
            exports.write_trial_export(runner, scratch)
        return True, original

    def _prepare(self, card: ModelCard) -> None:
        self._card = card
        self._passage = fit_to_vocabulary(self._text, card.vocab_size, self._options.tokens)
        self._probe = Probe(card, self._passage.token_ids)

    def _tokenizer_faults(self) -> Iterator[Finding]:
        if self._tokenizer is None:
            return
        if shortfall := self._tokenizer.shortfall(self._card.vocab_size):
            yield Finding("tokenizer", "FAILED", shortfall)
        elif self._text is None:
            yield Finding("tokenizer", "FAILED", "it finds no tokens in English prose. Give --text that it can read")

    def _load(
        self, backend: Backend, weights: WeightFormat | None, checkpoint: Checkpoint | None = None
    ) -> DynamicRunner:
        gc.collect()  # A model that was traced or loaded as a program is kept alive by cycles.
        calibrated = self._calibrated if weights == self._weights else None
        self._announce(f"Loading {weights or 'the stored'} weights on the backend {backend.name}")
        checkpoint = checkpoint or self._source.read_checkpoint()
        return DynamicRunner(checkpoint, backend, weights, self._threads, calibrated=calibrated)

    def _calibrate(
        self, backend: Backend, tensors: account.TensorAccount
    ) -> AbstractContextManager[CalibratedMatrices]:
        def open_checkpoint() -> Checkpoint:
            checkpoint = self._source.read_checkpoint()
            tensors.watch(checkpoint.tensors)  # The load itself will not read the matrices that are calibrated.
            return checkpoint

        self._announce("Calibrating")
        return calibrate(open_checkpoint, self._tokenizer, self._options.engine, backend)

    def _skipped(self, check: str) -> Finding | None:
        return Finding(check, "skipped", "as --skip asks") if check in self._options.skip else None

    def _no_native_ops(self, backend: Backend) -> Finding | None:
        if backend.name != "portable":
            return None
        cause = "the backend is portable" if self._backend_name == "portable" else "the native ops are not installed"
        return Finding(backends.CHECK, "skipped", f"{cause}, so native and portable logits were not compared")
