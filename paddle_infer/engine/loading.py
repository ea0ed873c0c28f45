"""Makes an engine's parts, from a folder or from a live PaddleNLP model."""

import os
import tempfile
from pathlib import Path

from paddle_infer.checkpoint.contents import Checkpoint, read_checkpoint
from paddle_infer.checkpoint.folder import is_export
from paddle_infer.checkpoint.paddlenlp import live_checkpoint
from paddle_infer.engine.budget import new_scheduler
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.errors import RequestError
from paddle_infer.machine import checked_threads
from paddle_infer.models.loader import check_divides
from paddle_infer.models.source import find_model
from paddle_infer.ops.selection import select_backend, select_place
from paddle_infer.processing.image_prompts import ImageProcessor, load_image_processor
from paddle_infer.processing.paddlenlp_objects import save_preprocessing
from paddle_infer.processing.tokenizer import Tokenizer, load_tokenizer
from paddle_infer.runtime.dynamic import DynamicRunner
from paddle_infer.runtime.export.manifest import read_manifest
from paddle_infer.runtime.export.predictor import PredictorRunner, open_export
from paddle_infer.runtime.interface import RunnerLike
from paddle_infer.runtime.parallel.runner import start_runner
from paddle_infer.specs import checked_format
from paddle_infer.validation import check_flag, check_integer

Parts = tuple[RunnerLike, Tokenizer | None, ImageProcessor | None, Scheduler]


class Loader:
    """Checks the options before anything is read."""

    def __init__(
        self,
        weights: str,
        backend: str,
        threads: int | None,
        cache_bytes: int | None,
        step_tokens: int | None,
        prefix_caching: bool,
        max_tiles: int | None,
        device: str,
        tensor_parallel: int | None = None,
    ) -> None:
        self._format = checked_format(weights)
        select_place(backend, device)
        check_flag("prefix_caching", prefix_caching)
        self._weights, self._backend, self._device, self._prefix_caching = weights, backend, device, prefix_caching
        self._step_tokens = None if step_tokens is None else check_integer("step_tokens", step_tokens, 1)
        self._threads = checked_threads(threads)
        self._cache_bytes = None if cache_bytes is None else check_integer("cache_bytes", cache_bytes, 1)
        self._max_tiles = None if max_tiles is None else check_integer("max_tiles", max_tiles, 1)
        self._ranks = None if tensor_parallel is None else check_integer("tensor_parallel", tensor_parallel, 1)

    def from_source(self, source: str | os.PathLike[str]) -> Parts:
        folder = find_model(source)
        ranks = self._ranks or (read_manifest(folder).ranks if is_export(folder) else 1)
        if ranks > 1:
            return self._sharded_parts(folder, ranks)
        if is_export(folder):
            runner = PredictorRunner(folder, self._threads, self._weights, self._backend, self._device)
            return self._parts(runner, folder)
        return self._parts(self._dynamic_runner(read_checkpoint(folder)), folder)

    def from_model(self, model: object, tokenizer: object) -> Parts:
        if self._ranks not in (None, 1):
            raise RequestError(
                "from_model cannot take tensor_parallel, as each rank reads its shard from files. "
                "Call the model's save_pretrained, and give that folder to from_pretrained."
            )
        checkpoint = live_checkpoint(model)
        with tempfile.TemporaryDirectory(prefix="paddle_infer.") as folder:
            if tokenizer is not None:
                save_preprocessing(tokenizer, Path(folder))
            return self._parts(self._dynamic_runner(checkpoint), Path(folder))

    def _sharded_parts(self, folder: Path, ranks: int) -> Parts:
        if is_export(folder):
            _, backend = open_export(folder, ranks, self._weights, self._backend, self._device)
        else:
            check_divides(read_checkpoint(folder), ranks)
            backend = select_backend(self._backend, self._device)
        runner = start_runner(folder, ranks, backend, self._format, self._threads)
        try:
            return self._parts(runner, folder)
        except BaseException:
            runner.close()  # The traceback would keep the ranks alive.
            raise

    def _dynamic_runner(self, checkpoint: Checkpoint) -> DynamicRunner:
        return DynamicRunner(checkpoint, select_backend(self._backend, self._device), self._format, self._threads)

    def _parts(self, runner: RunnerLike, folder: Path) -> Parts:
        tokenizer = load_tokenizer(folder)
        image_processor = load_image_processor(folder, runner.card, tokenizer, self._max_tiles)
        scheduler = new_scheduler(runner, self._cache_bytes, self._step_tokens, self._prefix_caching)
        return runner, tokenizer, image_processor, scheduler
