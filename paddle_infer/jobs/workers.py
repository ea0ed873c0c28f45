"""Runs a task on engines in a Ray cluster."""

import functools
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from paddle_infer.cluster.engines import for_cluster, load_reserved, reserve_engines
from paddle_infer.cluster.session import check_ray, ray_session
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.task import NumberedRow, Task
from paddle_infer.jobs.throughput import Throughput
from paddle_infer.validation import check_integer


@dataclass(frozen=True)
class Workers:
    count: int
    address: str | None = None  # Without one, a cluster is started on this machine.
    batch_rows: int | None = None

    def __post_init__(self) -> None:
        check_integer("--workers", self.count, 1)
        if self.batch_rows is not None:
            check_integer("--batch-rows", self.batch_rows, 1)
        check_ray(self.address)

    def outcomes(
        self, task: Task[Any], factory: EngineFactory, rows: Iterable[NumberedRow], throughput: Throughput
    ) -> Generator[tuple[Row, Any], None, None]:
        """Yields each row with its outcome, in order."""
        factory = for_cluster(factory, self.address)
        with ray_session(self.address):
            from paddle_infer.cluster.pool import map_on_workers

            reservation = reserve_engines(factory, self.count, may_grow=self.address is not None)
            start = functools.partial(_start_worker, task, factory, self.count)
            pairs = ((row, (number, task.for_worker(row))) for number, row in rows)
            with closing(map_on_workers(start, pairs, reservation, self.batch_rows or task.batch_rows)) as results:
                for place, (row, (outcome, batch_seconds)) in enumerate(results):
                    if place == 0:  # Only a worker knows when its model was loaded and the work began.
                        throughput.start(batch_seconds)
                    yield row, outcome


def _start_worker(task: Task[Any], factory: EngineFactory, engines: int) -> Callable[[list[NumberedRow]], list[Any]]:
    engine = load_reserved(factory, engines)
    task.prepare(engine)

    def work(batch: list[NumberedRow]) -> list[tuple[Any, float]]:
        started = time.perf_counter()
        outcomes = list(task.outcomes(engine, batch))
        seconds = time.perf_counter() - started
        return [(outcome, seconds) for outcome in outcomes]

    return work
