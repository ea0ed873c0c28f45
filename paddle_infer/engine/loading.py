"""Makes an engine's parts, from a folder or from a live PaddleNLP model."""

import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from paddle_infer.calibration.calibrate import calibrate, refuse_export
from paddle_infer.checkpoint.contents import Checkpoint
from paddle_infer.checkpoint.paddlenlp import live_checkpoint
from paddle_infer.engine.budget import new_scheduler
from paddle_infer.engine.generation_config import live_generation_config, read_generation_config
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.errors import RequestError
from paddle_infer.files import GENERATION_FILE
from paddle_infer.layers.calibrated import CalibratedMatrices
from paddle_infer.machine import checked_threads
from paddle_infer.models.loader import check_divides
from paddle_infer.models.source import ModelSource, find_model
from paddle_infer.ops.backend import Backend
from paddle_infer.ops.selection import select_backend, select_place
from paddle_infer.options import EngineOptions
from paddle_infer.processing.image_prompts import ImageProcessor, load_image_processor
from paddle_infer.processing.paddlenlp_objects import save_preprocessing
from paddle_infer.processing.tokenizer import Tokenizer, load_tokenizer
from paddle_infer.processing.vocabularies.wordpiece import check_frames_texts
from paddle_infer.runtime.dynamic import DynamicRunner
from paddle_infer.runtime.export.manifest import read_manifest
from paddle_infer.runtime.export.predictor import PredictorRunner, open_export
from paddle_infer.runtime.interface import RunnerLike
from paddle_infer.runtime.parallel.runner import first_rank_gpu, start_runner
from paddle_infer.specs import checked_format

Parts = tuple[RunnerLike, Tokenizer | None, ImageProcessor | None, Scheduler, EngineOptions, bytes | None]


class Loader:
    """Refuses a device that is not there before anything is read."""

    def __init__(self, options: EngineOptions) -> None:
        select_place(options.backend, options.device)
        self._options, self._format, self._threads = (
            options,
            checked_format(options.weights),
            checked_threads(options.threads),
        )

    def from_source(self, model: str | os.PathLike[str]) -> Parts:
        source = find_model(model, self._options)
        folder = source.path
        if source.exported:
            refuse_export(folder, self._options)
        ranks = self._options.tensor_parallel or (read_manifest(folder).ranks if source.exported else 1)
        if ranks > 1:
            return self._sharded_parts(source, ranks)
        if source.exported:
            runner = PredictorRunner(
                folder, self._threads, self._options.weights, self._options.backend, self._options.device
            )
            return self._parts(runner, source)
        return self._parts(self._dynamic_runner(source.read_checkpoint, source), source)

    def from_model(self, model: object, tokenizer: object) -> Parts:
        if self._options.tensor_parallel not in (None, 1):
            raise RequestError(
                "from_model cannot take tensor_parallel, as each rank reads its shard from files. "
                "Call the model's save_pretrained, and give that folder to from_pretrained."
            )
        for name in ("revision", "adapter"):
            if getattr(self._options, name) is not None:
                raise RequestError(
                    f"from_model copies the model as it is, so it cannot take {name}. Give that to from_pretrained."
                )
        live_checkpoint(model)  # A wrong model is named before a wrong tokenizer.
        with tempfile.TemporaryDirectory(prefix="paddle_infer.") as folder:
            if tokenizer is not None:
                save_preprocessing(tokenizer, Path(folder))
            if generation_config := live_generation_config(model):
                Path(folder, GENERATION_FILE).write_bytes(generation_config)
            source = ModelSource(Path(folder))
            return self._parts(self._dynamic_runner(lambda: live_checkpoint(model), source), source)

    def _sharded_parts(self, source: ModelSource, ranks: int) -> Parts:
        if source.exported:
            _, backend = open_export(
                source.path, ranks, self._options.weights, self._options.backend, self._options.device
            )
        else:
            check_divides(source.read_checkpoint(), ranks)
            backend = select_backend(self._options.backend, self._options.device)
        first_rank_gpu(backend, ranks)  # Too few GPUs are refused before minutes of calibration.
        with self._calibrate(source.read_checkpoint, source, backend) as calibrated:
            runner = start_runner(source, ranks, backend, self._format, self._threads, calibrated)
        try:
            return self._parts(runner, source)
        except BaseException:
            runner.close()  # The traceback would keep the ranks alive.
            raise

    def _dynamic_runner(self, open_checkpoint: Callable[[], Checkpoint], source: ModelSource) -> DynamicRunner:
        backend = select_backend(self._options.backend, self._options.device)
        with self._calibrate(open_checkpoint, source, backend) as calibrated:
            return DynamicRunner(open_checkpoint(), backend, self._format, self._threads, calibrated=calibrated)

    def _calibrate(
        self, open_checkpoint: Callable[[], Checkpoint], source: ModelSource, backend: Backend
    ) -> AbstractContextManager[CalibratedMatrices | None]:
        if self._options.calibration is None:
            return nullcontext()
        return calibrate(open_checkpoint, load_tokenizer(source.tokenizer_path), self._options, backend)

    def _parts(self, runner: RunnerLike, source: ModelSource) -> Parts:
        tokenizer = load_tokenizer(source.tokenizer_path)
        if tokenizer and runner.card.bidirectional:
            check_frames_texts(tokenizer.files)
        limits = (self._options.max_tiles, self._options.min_pixels, self._options.max_pixels)
        image_processor = load_image_processor(source.processor_path, runner.card, tokenizer, *limits)
        scheduler = new_scheduler(runner, self._options)
        is_needed = self._options.generation_config or not runner.exported  # An export cannot be exported again.
        generation_config = read_generation_config(source) if is_needed else None
        return runner, tokenizer, image_processor, scheduler, self._options, generation_config
