"""Shares a cluster's cores, GPUs and memory among engines."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from paddle_infer.errors import RequestError
from paddle_infer.machine import default_threads, memory_bytes

Machine = Mapping[str, float]  # Ray's resources, by name.


@dataclass(frozen=True)
class Demand:
    engines: int
    threads: int | None = None
    ranks: int = 1
    device: str = "auto"
    has_cache_budget: bool = False


@dataclass(frozen=True)
class Reservation:
    """What Ray reserves for each engine."""

    engines: int
    cpus: int
    gpus: float

    def threads(self, machine: Machine) -> int:
        """On that machine. Ray counts hyperthreads, from which the engine gains nothing."""
        return max(1, min(self.cpus, default_threads() * self.cpus // max(1, int(machine.get("CPU", 0)))))

    def cache_bytes(self, machine: Machine) -> int | None:
        """On that machine. Its engines together take the quarter of the memory that one alone would."""
        together = min(self.engines, self.fitting(machine))
        return None if self.gpus or together <= 1 else memory_bytes() // 4 // together

    def fitting(self, machine: Machine) -> int:
        by_cpus = int(machine.get("CPU", 0)) // self.cpus
        if not self.gpus:
            return by_cpus
        gpus = int(machine.get("GPU", 0))
        return min(by_cpus, gpus * round(1 / self.gpus) if self.gpus < 1 else gpus // int(self.gpus))


def reserve(demand: Demand, machines: Sequence[Machine], may_grow: bool) -> Reservation:
    """A cluster that may grow is waited for, if the demand says how large an engine is."""
    waits = may_grow and demand.threads is not None
    gpus = _gpus_each(demand, sum(int(machine.get("GPU", 0)) for machine in machines), waits)
    least = max(demand.threads or 1, demand.ranks)
    # An engine on a GPU hardly uses the CPU.
    most = least if demand.threads or gpus else max([least, *(int(machine.get("CPU", 0)) for machine in machines)])
    for cpus in range(most, least - 1, -1):
        reservation = Reservation(demand.engines, cpus, gpus)
        if (room := sum(map(reservation.fitting, machines))) >= demand.engines:
            return reservation
    if waits:
        return reservation
    cpus, all_gpus = (sum(int(machine.get(name, 0)) for machine in machines) for name in ("CPU", "GPU"))
    raise RequestError(
        f"There is room for {room} of the {demand.engines} engines: each takes {least} of the {cpus} CPUs"
        f"{f' and {gpus:g} of the {all_gpus} GPUs' if gpus else ''}. Ask for fewer"
        f"{', or lower --threads' if (demand.threads or 1) > 1 else ''}"
        f"{', or give --threads to wait for more machines' if may_grow else ''}."
    )


def cluster_machines() -> list[Machine]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def granted(engines: int) -> tuple[Reservation, Machine]:
    """In an actor: what it was given, which a Serve config may have changed, and where."""
    import ray

    context = ray.get_runtime_context()
    resources = context.get_assigned_resources()
    reservation = Reservation(engines, max(1, int(resources.get("CPU", 0))), resources.get("GPU", 0))
    return reservation, next(node["Resources"] for node in ray.nodes() if node["NodeID"] == context.get_node_id())


def _gpus_each(demand: Demand, gpus: int, waits: bool) -> float:
    if demand.device.startswith("gpu:"):
        raise RequestError(
            f"Ray deals out the GPUs, so the device cannot be {demand.device!r}. Use 'gpu', and choose among them "
            "with CUDA_VISIBLE_DEVICES."
        )
    if demand.device not in ("auto", "gpu") or (demand.device == "auto" and not gpus):
        return 0
    if not gpus and not waits:
        raise RequestError("Ray sees no GPU. Use the device 'cpu'.")
    if demand.ranks > 1 or not 0 < gpus < demand.engines:
        return demand.ranks
    if not demand.has_cache_budget:
        raise RequestError(
            f"{demand.engines} engines would share {gpus} GPUs, and each would take half of the free memory. "
            "Give --cache-bytes, or ask for fewer."
        )
    # A whole number of Ray's units, 1/10000, so that they add up.
    return 10000 // math.ceil(demand.engines / gpus) / 10000
