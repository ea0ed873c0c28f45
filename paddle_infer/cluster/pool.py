"""Maps a stream of items through a pool of workers on Ray Data, in order and in bounded memory."""

import itertools
import logging
import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import ray
import ray.data

from paddle_infer.cluster.dealing import Kept, in_batches, in_order
from paddle_infer.cluster.feed import Feed, FeedSource, block_of, opened
from paddle_infer.cluster.reservations import Reservation, cluster_machines
from paddle_infer.cluster.session import Notes, keep_off_the_terminal, ray_failure
from paddle_infer.errors import BackendError, PaddleInferError
from paddle_infer.version import __version__

Work = Callable[[list[Any]], list[Any]]

_BATCHES_AHEAD = 4  # For each worker.
_MOST_ATTEMPTS = 3  # Ray Data would retry a batch that kills its worker for ever.
_PATIENCE_SECONDS = 20


def map_on_workers(
    load: Callable[[], Work], items: Iterable[tuple[Kept, Any]], reservation: Reservation, batch_rows: int
) -> Generator[tuple[Kept, Any], None, None]:
    """Of each pair, the first stays here and the second is sent. Each worker calls `load` once."""
    batches = in_batches(iter(items), reservation.engines, batch_rows)
    if (first := next(batches, None)) is None:
        return
    try:
        with closing(_Pool(load, reservation, overlap=len(first) == batch_rows)) as pool:
            yield from in_order(pool, itertools.chain([first], batches), _BATCHES_AHEAD * reservation.engines)
    except ray.exceptions.RayError as error:
        raise ray_failure("The job failed on Ray", error) from None


class _Pool:
    """One dataset for the whole job, so that no model is loaded twice."""

    def __init__(self, load: Callable[[], Work], reservation: Reservation, overlap: bool) -> None:
        keep_off_the_terminal("ray.data")
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.execution_no_progress_timeout_s = -1  # A pipe may be silent for any time.
        context.target_max_block_size = 1  # Or finished batches are held back until they fill a block.
        # The feed and its reader stay on this machine, so that the job outlives any other.
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._feed: Any = ray.remote(Feed).options(num_cpus=0, label_selector=here).remote()
        # While the last rows of one batch finish, those of the next fill the engine.
        at_once = 2 if overlap else 1
        dataset = ray.data.read_datasource(
            FeedSource(self._feed), override_num_blocks=1, num_cpus=0, label_selector=here
        ).map_batches(
            PaddleInferWorker,
            fn_constructor_args=(load, self._feed, __version__),
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(
                size=reservation.engines,
                max_tasks_in_flight_per_actor=at_once,
                max_concurrent_calls_per_actor=at_once,
                enable_true_multi_threading=True,
            ),
            num_cpus=reservation.cpus,
            num_gpus=reservation.gpus,
        )
        self._reservation = reservation
        self._arrivals: queue.SimpleQueue[tuple[int, Any] | Exception] = queue.SimpleQueue()
        self._results: dict[int, Any] = {}
        self._next_look = time.monotonic() + _PATIENCE_SECONDS
        self._noted = reservation.engines
        self._shown: set[str] = set()
        self._unanswered = 0
        self._collector = threading.Thread(target=self._collect, args=(dataset,), name="ray-results", daemon=True)
        self._collector.start()

    def close(self) -> None:
        """The dataset's threads must be gone before Ray is. Its reader's end, or failure, ends them."""
        if self._unanswered:
            ray.kill(self._feed)
        else:
            self._feed.end.remote()
        self._collector.join(_PATIENCE_SECONDS / 2)

    def submit(self, number: int, batch: list[Any]) -> None:
        self._unanswered += 1
        self._feed.put.remote(number, pickle.dumps(batch))

    def has_result(self, number: int) -> bool:
        while not self._arrivals.empty():
            self._receive()
        return number in self._results

    def result(self, number: int) -> list[Any]:
        while number not in self._results:
            self._receive()
            self._note_missing_workers()
        self._unanswered -= 1
        self._feed.drop.remote(number)
        return self._results.pop(number)

    def _collect(self, dataset: ray.data.Dataset) -> None:
        try:
            for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for number, result in opened(block):
                    self._arrivals.put((number, result))
        except Exception as error:
            self._arrivals.put(error)
        else:
            self._arrivals.put(RuntimeError("The dataset ended early"))

    def _receive(self) -> None:
        try:
            arrival = self._arrivals.get(timeout=1)
        except queue.Empty:
            return
        if isinstance(arrival, Exception):
            raise ray_failure("The job failed on Ray", arrival)
        number, (result, notes) = arrival
        for note in notes - self._shown:
            print(note, file=sys.stderr)
        self._shown |= notes
        if isinstance(result, PaddleInferError | MemoryError):
            raise result
        self._results[number] = result

    def _note_missing_workers(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _PATIENCE_SECONDS
        requested = self._reservation.engines
        running = min(requested, sum(map(self._reservation.fitting, cluster_machines())))
        # Not even the feed may have started.
        answers, _ = ray.wait([self._feed.workers.remote()], timeout=5)
        running = min(running, ray.get(answers[0])) if answers else 0
        if running not in (requested, self._noted):
            print(f"Waiting for Ray: {running} of {requested} workers are running.", file=sys.stderr)
        self._noted = running


class PaddleInferWorker:
    def __init__(self, load: Callable[[], Work], feed: Any, version: str) -> None:
        feed.announce.remote(ray.get_runtime_context().get_actor_id())
        self._load, self._feed, self._version = load, feed, version
        self._notes = Notes()
        self._work: Work | None = None
        self._loading = threading.Lock()

    def __call__(self, block: Any) -> Iterator[Any]:
        for number, batch in opened(block):
            try:
                result: object = self._do(number, batch) if batch else []
            except (PaddleInferError, MemoryError) as error:
                result = error
            yield block_of(number, pickle.dumps((result, self._notes.lines)))

    def _do(self, number: int, batch: list[Any]) -> list[Any]:
        attempt = ray.get(self._feed.attempt.remote(number))
        if attempt > _MOST_ATTEMPTS:
            raise BackendError(
                f"A worker died {_MOST_ATTEMPTS} times on the same rows, as it does when memory runs out. "
                "Lower --workers or --cache-bytes, or use smaller --weights."
            )
        if attempt > 1:
            logging.getLogger("paddle_infer").warning("A worker died, and its rows were done again.")
        return self._loaded()(batch)

    def _loaded(self) -> Work:
        """Not in the constructor, so that a crash counts as an attempt."""
        if self._version != __version__:
            raise BackendError(f"A worker has paddle-infer {__version__}. Install {self._version} on every machine.")
        with self._loading:
            self._work = self._work or self._load()
            return self._work
