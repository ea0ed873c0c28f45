"""Fits an engine's options to a cluster: what to reserve for it, and how to load it in what was reserved."""

from typing import TYPE_CHECKING

from paddle_infer.cluster.reservations import Demand, Reservation, cluster_machines, granted, reserve
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.options import EngineOptions

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine


def for_cluster(factory: EngineFactory, address: str | None) -> EngineFactory:
    if address is None:
        factory.source()  # One download, with its progress bar, rather than one for each engine.
        return factory
    return factory.pinned()


def demand_of(options: EngineOptions, engines: int) -> Demand:
    device = {"cpu": "cpu", "cuda": "gpu"}.get(options.backend, "auto") if options.device == "auto" else options.device
    return Demand(engines, options.threads, options.tensor_parallel or 1, device, options.cache_bytes is not None)


def reserve_engines(factory: EngineFactory, engines: int, may_grow: bool) -> Reservation:
    return reserve(demand_of(factory.options, engines), cluster_machines(), may_grow)


def load_reserved(factory: EngineFactory, engines: int) -> "Engine":
    """Runs in a worker or a replica. Options that were left to their defaults follow what Ray gave it."""
    reservation, machine = granted(engines)
    options = factory.options
    engine = factory.with_options(
        device="cpu" if options.device == "auto" and not reservation.gpus else options.device,
        cache_bytes=options.cache_bytes or reservation.cache_bytes(machine),
        threads=options.threads or reservation.threads(machine),
    ).load()
    if options.cache_bytes is None:  # A share of the machine is only a limit. A replica's server lifts this again.
        from paddle_infer.engine.engine import core_of

        core_of(engine).keep_all_prefixes(False)
    return engine
