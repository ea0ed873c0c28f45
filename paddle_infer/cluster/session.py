"""Joins a Ray cluster, or starts a private one. Ray reads its settings on import, so nothing imports it before this."""

import contextlib
import importlib.util
import logging
import os
import re
import secrets
import signal
import socket
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from paddle_infer.cluster import ray_internals
from paddle_infer.errors import BackendError, PaddleInferError, RequestError

_SETTINGS = {
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_DISABLE_DOCKER_CPU_WARNING": "1",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Or a late call from one of Ray's threads would start another cluster.
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# Despite its name it holds on Linux too: Ray then takes 127.0.0.1, rather than the address that routes to the internet.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_CONNECT_SECONDS = 10


def check_ray(address: str | None) -> None:
    """What can be refused at once. Ray itself would try a wrong address for minutes."""
    if importlib.util.find_spec("ray") is None:
        raise BackendError('Ray is not installed. Run `pip install "paddle-infer[ray]"`.')
    if address in (None, "auto"):
        return
    host, _, port = str(address).rpartition(":")
    if "://" in host or not host or not port.isdecimal() or int(port) > 65535:
        raise RequestError(
            f"--ray-address must be HOST:PORT of the cluster's head, or auto, not {address!r}. "
            "Run the command on one of the cluster's machines."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise BackendError(f"No Ray cluster answers at {address} ({error}). Check --ray-address.") from None


@contextlib.contextmanager
def ray_session(address: str | None, *, with_replicas: bool = False) -> Iterator[None]:
    """With no address, the cluster is this machine, and it ends with the block."""
    check_ray(address)
    os.environ.update(_SETTINGS)
    # Its C++ prints errors that are none, such as one for each pool of actors.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if address is None or address.startswith(("127.0.0.1:", "localhost:")):
        os.environ.update(_LOOPBACK)
    if address is None and "RAY_AUTH_MODE" not in os.environ:
        # Whoever reaches Ray's ports can run code, so they need a token that only our processes have.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    warnings.filterwarnings("ignore", module=r"ray\.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(ray_internals.without_printed_errors())
        if address is None:
            ray_internals.check_loopback(with_replicas)
            stack.enter_context(ray_internals.without_api_server())
        stack.enter_context(_shutdown_at_end())
        with _muted():
            _connect(address)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        yield


def keep_off_the_terminal(logger: str) -> None:
    """Ray's log files still get everything."""
    for handler in logging.getLogger(logger).handlers:
        if isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler):
            handler.setLevel(logging.CRITICAL + 1)


class Notes(logging.Handler):
    """In an actor, whose output nobody sees: keeps our own warnings, such as of a slower backend."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: set[str] = set()
        logging.getLogger("paddle_infer").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines = self.lines | {record.getMessage()}

    def stop(self) -> set[str]:
        logging.getLogger("paddle_infer").removeHandler(self)
        return self.lines


def ray_failure(what: str, error: BaseException) -> PaddleInferError:
    """One line in place of Ray's chain of tracebacks. Ray Data may put advice of its own after the cause."""
    import ray

    lines = str(error).strip().splitlines() or [type(error).__name__]
    cause = next((line for line in reversed(lines) if re.match(r"[\w.]+(Error|Exception): ", line)), lines[-1])
    logs = f" See the logs in {ray_internals.logs_folder()}." if ray.is_initialized() else ""
    return BackendError(f"{what}: {cause.strip().rstrip('.')[:400]}.{logs}")


def _connect(address: str | None) -> None:
    import ray

    quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
    try:
        if address is not None:
            ray.init(address, **quiet)
        else:  # Detecting a TPU would ask a cloud's metadata service.
            ray.init("local", include_dashboard=False, resources={"TPU": 0}, **quiet)
    except Exception as error:  # Ray's errors at start share no base class.
        raise ray_failure(f"Cannot join Ray at {address}" if address else "Cannot start Ray", error) from None


@contextlib.contextmanager
def _shutdown_at_end() -> Iterator[None]:
    """Also ends the processes that were started in the block, and restores the signal handlers."""
    import ray

    # Ray brings its own psutil.
    this_process = importlib.import_module("psutil").Process()
    others = set(this_process.children(recursive=True))
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        on_sigint = signal.signal(signal.SIGINT, signal.SIG_IGN)
        started = set(this_process.children(recursive=True)) - others
        ray.shutdown()
        _kill(started)
        signal.signal(signal.SIGINT, on_sigint)
        signal.signal(signal.SIGTERM, on_sigterm)


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Ray's C++ announces even that it was told to be quiet."""
    sys.stdout.flush()
    saved = {number: os.dup(number) for number in (1, 2)}
    try:
        with open(os.devnull, "w") as nowhere:
            for number in saved:
                os.dup2(nowhere.fileno(), number)
        yield
    finally:
        for number, original in saved.items():
            os.dup2(original, number)
            os.close(original)


def _kill(processes: set[Any]) -> None:
    """Ray leaves its workers and agents to notice by themselves that the cluster is gone."""
    psutil = importlib.import_module("psutil")
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                with contextlib.suppress(psutil.TimeoutExpired):
                    process.wait(0.02)
