"""Starts or joins a cluster, and serves a model from replicas on it."""

import functools

from paddle_infer.cluster.engines import for_cluster, load_reserved, reserve_engines
from paddle_infer.cluster.session import check_ray, ray_session
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.serving.listener import announce, bound_socket
from paddle_infer.serving.settings import ServerSettings
from paddle_infer.validation import check_integer


def serve_replicas(
    factory: EngineFactory, settings: ServerSettings, host: str, port: int, replicas: int, address: str | None
) -> None:
    check_integer("--replicas", replicas, 1)
    check_ray(address)
    if address is None:
        with bound_socket(host, port) as trial:
            host, port = trial.getsockname()[:2]
    check_integer("With --ray-address, --port", port, 1, 65535)
    factory = for_cluster(factory, address)
    with ray_session(address, with_replicas=True):
        from paddle_infer.cluster.replicas import application, run_replicas

        reservation = reserve_engines(factory, replicas, may_grow=address is not None)
        app = application(functools.partial(load_reserved, factory, replicas), settings, reservation)
        run_replicas(app, host, port, lambda: announce(host, port, settings))
