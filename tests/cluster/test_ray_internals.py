"""A Ray whose private names have changed is refused before anything listens. No cluster is started."""

import importlib
import os
from unittest import mock

import pytest

from paddle_infer.cluster import ray_internals
from paddle_infer.cluster.session import ray_session
from paddle_infer.errors import BackendError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's, on import.

IS_REACHABLE = "ray._private.ray_constants.ENABLE_RAY_CLUSTER"
BIND = "ray.serve._private.replica.add_port_to_grpc_server"


@pytest.fixture(autouse=True)
def init(monkeypatch):
    """Stands in for `ray.init`. Other tests may have imported Ray without our settings."""
    with mock.patch.dict(os.environ), mock.patch("ray.init") as init, mock.patch("ray.shutdown"):
        monkeypatch.setattr(IS_REACHABLE, False)
        monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
        yield init


def test_the_installed_ray_is_accepted(init):
    with ray_session(None, with_replicas=True):
        init.assert_called_once()


@pytest.mark.parametrize(
    "name", [BIND, IS_REACHABLE, "ray._private.node.Node.start_api_server", "ray._private.worker.print_to_stdstream"]
)
def test_a_renamed_name_stops_the_cluster_from_starting(init, monkeypatch, name):
    monkeypatch.delattr(name)
    with pytest.raises(BackendError, match=rf"has no {name}.*pip install"), ray_session(None, with_replicas=True):
        pass
    init.assert_not_called()


def test_an_ignored_loopback_setting_stops_the_cluster_from_starting(init, monkeypatch):
    monkeypatch.setattr(IS_REACHABLE, True)
    with pytest.raises(BackendError, match="beyond loopback"), ray_session(None):
        pass
    init.assert_not_called()


def test_a_replica_that_cannot_stay_on_loopback_fails_before_it_loads(monkeypatch):
    monkeypatch.delattr(BIND)
    load_engine = mock.Mock()
    with pytest.raises(BackendError, match="ports on loopback"):
        importlib.import_module("paddle_infer.cluster.replicas").Replica(load_engine, None)
    load_engine.assert_not_called()


@pytest.mark.parametrize("address", ["[::]:7", "0.0.0.0:7"])
def test_a_replica_binds_to_loopback_however_ray_spells_every_interface(monkeypatch, address):
    monkeypatch.setattr(BIND, bind := mock.Mock())
    ray_internals.keep_replica_on_loopback()
    importlib.import_module("ray.serve._private.replica").add_port_to_grpc_server("server", address)
    bind.assert_called_once_with("server", "127.0.0.1:7")
