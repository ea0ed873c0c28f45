"""The server as replicas on Ray Serve."""

import gc
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ray
from ray import serve

from paddle_infer.cluster.ray_internals import keep_replica_on_loopback
from paddle_infer.cluster.reservations import Reservation
from paddle_infer.cluster.session import Notes, keep_off_the_terminal, ray_failure
from paddle_infer.errors import BackendError, PaddleInferError, RequestError
from paddle_infer.serving.settings import ServerSettings

if TYPE_CHECKING:
    from fastapi import FastAPI

    from paddle_infer.engine.engine import Engine

_NAME = "paddle-infer"
_PATIENCE_SECONDS = 20
_LOGGING = {"enable_access_log": False}


class Replica:
    def __init__(self, load_engine: Callable[[], "Engine"], settings: ServerSettings) -> None:
        if ray.util.get_node_ip_address() == "127.0.0.1":
            keep_replica_on_loopback()  # Ray Serve opens its port once this constructor returns.
        notes = Notes()
        engine = load_engine()
        self._notes = notes.stop()
        from paddle_infer.serving.app import create_app  # It imports Paddle.

        self._app = create_app(engine, settings)
        gc.freeze()  # Or each full collection would stall all streams while it visits Paddle's modules.

    def __serve_build_asgi_app__(self) -> "FastAPI":
        return self._app

    async def check_health(self) -> None:
        """Ray Serve replaces a replica whose engine is dead."""
        self._app.state.service.check_health()

    async def notes(self) -> set[str]:
        return self._notes


def application(
    load_engine: Callable[[], "Engine"], settings: ServerSettings, reservation: Reservation
) -> serve.Application:
    deployment: Any = serve.deployment(
        serve.ingress()(Replica),
        name="PaddleInfer",
        num_replicas=reservation.engines,
        ray_actor_options={"num_cpus": reservation.cpus, "num_gpus": reservation.gpus},
        # Above the server's own limit, so that overload gets its 429 rather than a place in Ray's endless queue.
        max_ongoing_requests=max(1024, 4 * settings.max_queue),
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
        max_constructor_retry_count=1,
        logging_config=_LOGGING,
    )
    return deployment.bind(load_engine, settings)


def run_replicas(app: serve.Application, host: str, port: int, on_ready: Callable[[], None]) -> None:
    """Returns when the requests in flight at a signal have ended."""
    keep_off_the_terminal("ray.serve")
    if serve.status().proxies or serve.status().applications:
        raise RequestError(
            "Ray Serve already runs on this cluster, with its own address. Add paddle_infer.ray_serve:build_app to "
            "its config instead."
        )
    try:
        _deploy(app, host, port)
        stop = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop.set())
        on_ready()
        stop.wait()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        serve.delete(_NAME, _blocking=False)  # Blocking, it gives up after a minute.
        while _NAME in serve.status().applications:
            time.sleep(0.2)
    finally:
        serve.shutdown()


def _deploy(app: serve.Application, host: str, port: int) -> None:
    waiting = threading.Timer(
        _PATIENCE_SECONDS, lambda: print("Waiting for Ray to place the replicas, or for them to load.", file=sys.stderr)
    )
    waiting.start()
    try:
        serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port}, logging_config=_LOGGING)
        keep_off_the_terminal("ray.serve")
        handle = serve.run(app, name=_NAME)
        for note in handle.notes.remote().result():
            print(note, file=sys.stderr)
    except Exception as error:  # Ray Serve's errors share no base class.
        raise _explained(error) from None
    finally:
        waiting.cancel()


def _explained(error: Exception) -> PaddleInferError:
    """A replica's error survives only as the end of a traceback, in its deployment's status."""
    status = serve.status().applications.get(_NAME)
    messages = "\n".join(deployment.message for deployment in status.deployments.values()) if status else ""
    if ours := re.findall(r"^paddle_infer\.errors\.\w+: (.*)", messages, re.MULTILINE):
        return BackendError(ours[-1])
    return ray_failure("Cannot start the replicas", RuntimeError(messages) if messages else error)
