"""The only place for Ray's private names, which serve where Ray has no setting. A missing one is an error."""

import pkgutil
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from paddle_infer.errors import BackendError

_PRINT_ERRORS = "ray._private.worker.print_to_stdstream"
_START_API_SERVER = "ray._private.node.Node.start_api_server"
_IS_REACHABLE = "ray._private.ray_constants.ENABLE_RAY_CLUSTER"
_BIND_REPLICA_PORT = "ray.serve._private.replica.add_port_to_grpc_server"


def without_printed_errors() -> AbstractContextManager[Any]:
    """Whatever its settings, Ray reports a dead worker on stdout, among the results."""
    _require(_PRINT_ERRORS, "keep Ray's messages out of the results")
    return mock.patch(_PRINT_ERRORS, lambda *_, **__: None)


def without_api_server() -> AbstractContextManager[Any]:
    """Even without a dashboard or usage statistics, Ray's API server asks three clouds' metadata services."""
    _require(_START_API_SERVER, "keep Ray from asking cloud metadata services")
    return mock.patch(_START_API_SERVER)


def check_loopback(with_replicas: bool) -> None:
    """Call it before a private cluster starts: Ray would ignore a setting that it no longer knows, or got too late."""
    if _require(_IS_REACHABLE, "keep Ray's ports on loopback"):
        raise BackendError(
            "Ray would listen beyond loopback, as it has not taken RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0. Set that "
            'before Ray is imported, or run `pip install "paddle-infer[ray]"` for a version that is tested.'
        )
    if with_replicas:
        _replica_port_binder()


def keep_replica_on_loopback() -> None:
    """Ray Serve opens a replica's gRPC port on every interface, even in a cluster on loopback."""
    bind = _replica_port_binder()

    def bind_to_loopback(server: Any, address: str) -> Any:
        return bind(server, f"127.0.0.1:{address.rpartition(':')[2]}")

    mock.patch(_BIND_REPLICA_PORT, bind_to_loopback).start()


def logs_folder() -> str:
    import ray

    return str(ray.get_runtime_context().worker.node.get_logs_dir_path())


def _replica_port_binder() -> Any:
    return _require(_BIND_REPLICA_PORT, "keep the replicas' ports on loopback")


def _require(name: str, purpose: str) -> Any:
    import ray

    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise BackendError(
            f"Ray {ray.__version__} has no {name}, which paddle-infer needs to {purpose}. "
            'Run `pip install "paddle-infer[ray]"` for a version that is tested.'
        ) from None
