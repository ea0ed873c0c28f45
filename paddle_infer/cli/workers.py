"""`--workers`: a command's rows, computed by engines on Ray."""

import functools
import os
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

from paddle_infer.cli.options import EngineFlags
from paddle_infer.cluster.dealing import Kept
from paddle_infer.cluster.reservations import Demand, Reservation, cluster_machines, granted, reserve
from paddle_infer.cluster.session import check_ray, ray_session
from paddle_infer.errors import RequestError
from paddle_infer.validation import check_integer

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine

Flags = TypeVar("Flags", bound=EngineFlags)

RayAddress = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Use this Ray cluster, or `auto`, rather than start one here.")
]


@dataclass(frozen=True)
class WorkerFlags:
    workers: Annotated[int | None, Option(help="Run this many engines on Ray.")] = None
    ray_address: RayAddress = None
    batch_rows: Annotated[
        int | None, Option(help="With --workers: the rows sent at once. By default, 128 prompts or 16 images.")
    ] = None

    def __post_init__(self) -> None:
        if self.workers is None:
            for flag, value in (("--ray-address", self.ray_address), ("--batch-rows", self.batch_rows)):
                if value is not None:
                    raise RequestError(f"{flag} is for a job on Ray. Give --workers too.")
            return
        check_integer("--workers", self.workers, 1)
        if self.batch_rows is not None:
            check_integer("--batch-rows", self.batch_rows, 1)
        check_ray(self.ray_address)

    def map(
        self,
        flags: EngineFlags,
        check: Callable[["Engine"], None],
        work: Callable[["Engine", list[Any]], list[Any]],
        items: Iterable[tuple[Kept, Any]],
        batch_rows: int,
    ) -> Generator[tuple[Kept, Any], None, None]:
        """Each worker checks its engine once, and then does batches of the pairs' second halves."""
        flags = for_cluster(flags, self.ray_address)
        with ray_session(self.ray_address):
            from paddle_infer.cluster.pool import map_on_workers

            reservation = share_for(flags, self.workers or 1, may_grow=self.ray_address is not None)
            load = functools.partial(_start_worker, flags, reservation.engines, check, work)
            yield from map_on_workers(load, items, reservation, self.batch_rows or batch_rows)


def for_cluster(flags: Flags, address: str | None) -> Flags:
    if address is None:
        flags.folder()  # One download, with its progress bar, rather than one for each engine.
        return flags
    return with_absolute_model(flags)


def with_absolute_model(flags: Flags) -> Flags:
    """A cluster's processes have another working folder."""
    return replace(flags, model=os.path.abspath(flags.model)) if os.path.exists(flags.model) else flags


def demand_of(flags: EngineFlags, engines: int) -> Demand:
    device = {"cpu": "cpu", "cuda": "gpu"}.get(flags.backend, "auto") if flags.device == "auto" else flags.device
    threads = None if flags.threads is None else check_integer("threads", flags.threads, 1)
    ranks = 1 if flags.tensor_parallel is None else check_integer("tensor_parallel", flags.tensor_parallel, 1)
    return Demand(engines, threads, ranks, device, flags.cache_bytes is not None)


def share_for(flags: EngineFlags, engines: int, may_grow: bool) -> Reservation:
    return reserve(demand_of(flags, engines), cluster_machines(), may_grow)


def load_share(flags: EngineFlags, engines: int) -> "Engine":
    """In a worker or a replica."""
    reservation, machine = granted(engines)
    if flags.device == "auto" and not reservation.gpus:
        flags = replace(flags, device="cpu")  # The machine's GPUs are another's.
    if flags.cache_bytes is None and (cache_bytes := reservation.cache_bytes(machine)):
        flags = replace(flags, cache_bytes=str(cache_bytes))
    return replace(flags, threads=flags.threads or reservation.threads(machine)).load()


def _start_worker(
    flags: EngineFlags,
    engines: int,
    check: Callable[["Engine"], None],
    work: Callable[["Engine", list[Any]], list[Any]],
) -> Callable[[list[Any]], list[Any]]:
    engine = load_share(flags, engines)
    check(engine)
    return functools.partial(work, engine)
