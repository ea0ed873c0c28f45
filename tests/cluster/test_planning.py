"""What is decided without a cluster: batches, their order, and each engine's reservation."""

import itertools
import socket
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_infer.cluster import reservations
from paddle_infer.cluster.dealing import in_batches, in_order
from paddle_infer.cluster.reservations import Demand, Reservation, reserve
from paddle_infer.cluster.session import ray_failure
from paddle_infer.errors import RequestError
from tests.support.command import assert_refused, run_command


class Negator:
    def __init__(self, random):
        self.random, self.held = random, {}

    def submit(self, number, batch):
        self.held[number] = batch

    def has_result(self, number):
        return self.random.random() < 0.2

    def result(self, number):
        return [-each for each in self.held.pop(number)]


@given(st.integers(0, 200), st.integers(1, 5), st.integers(1, 9), st.integers(1, 6), st.randoms())
def test_results_come_in_order_and_reading_stays_close_behind(count, workers, rows, ahead, random):
    read = []
    items = ((read.append(number) or str(number), number) for number in range(count))
    results = []
    for pair in in_order(Negator(random), in_batches(items, workers, rows), ahead):
        assert len(read) - len(results) <= (ahead + workers) * rows
        results.append(pair)
    assert results == [(str(number), -number) for number in range(count)]


@given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 9))
def test_no_batch_is_too_large_and_every_worker_gets_one(count, workers, rows):
    sizes = [len(batch) for batch in in_batches(iter(range(count)), workers, rows)]
    assert all(1 <= size <= rows for size in sizes) and len(sizes) >= min(count, workers)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=3), st.integers(1, 8))
def test_the_share_is_the_largest_that_can_be_placed(cpus, engines):
    def can_place(size):
        placements = itertools.combinations_with_replacement(range(len(cpus)), engines)
        return any(all(each.count(at) * size <= has for at, has in enumerate(cpus)) for each in placements)

    machines = [{"CPU": float(count)} for count in cpus]
    if sizes := [size for size in range(1, 7) if can_place(size)]:
        assert reserve(Demand(engines), machines, may_grow=False) == Reservation(engines, max(sizes), 0)
    else:
        with pytest.raises(RequestError, match=f"room for {sum(cpus)} of the {engines}"):
            reserve(Demand(engines), machines, may_grow=False)


@pytest.mark.parametrize(
    ("demand", "expected"),
    [
        (Demand(2), Reservation(2, 1, 1)),
        (Demand(2, device="cpu"), Reservation(2, 8, 0)),
        (Demand(1, ranks=2), Reservation(1, 2, 2)),
        (Demand(5, has_cache_budget=True), Reservation(5, 1, 0.3333)),
        (Demand(3), "Give --cache-bytes"),
        (Demand(2, ranks=2), "room for 1 of the 2"),
        (Demand(1, device="gpu:1"), "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_two_gpus_are_shared_out(demand, expected):
    machines = [{"CPU": 16.0, "GPU": 2.0}]
    if isinstance(expected, str):
        with pytest.raises(RequestError, match=expected):
            reserve(demand, machines, may_grow=False)
    else:
        assert reserve(demand, machines, may_grow=False) == expected


def test_only_a_cluster_that_may_grow_is_waited_for():
    demand, machines = Demand(3, threads=4), [{"CPU": 4.0}]
    assert reserve(demand, machines, may_grow=True) == Reservation(3, 4, 0)
    with pytest.raises(RequestError, match="lower --threads"):
        reserve(demand, machines, may_grow=False)


def test_engines_on_one_machine_share_its_physical_cores_and_its_memory():
    with mock.patch.multiple(reservations, default_threads=lambda: 8, memory_bytes=lambda: 1600):
        assert Reservation(10, 4, 0).threads({"CPU": 16.0}) == 2
        assert Reservation(10, 4, 0).cache_bytes({"CPU": 16.0}) == 100
        assert Reservation(1, 4, 0).cache_bytes({"CPU": 16.0}) is None


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--workers", 0], "--workers"),
        (["--workers", 2, "--batch-rows", 0], "--batch-rows"),
        (["--ray-address", "auto"], "Give --workers"),
        (["--workers", 2, "--ray-address", "ray://127.0.0.1:1"], "HOST:PORT"),
        (["--workers", 2, "--ray-address", "127.0.0.1"], "HOST:PORT"),
        (["--workers", 2, "--model", "./nowhere"], "nowhere"),
    ],
)
def test_bad_flags_are_refused_before_ray_starts(flags, words):
    assert_refused(run_command("generate", "Hi", *flags), words)


def test_an_address_that_does_not_answer_is_refused():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert_refused(run_command("generate", "Hi", "--workers", 1, "--ray-address", address), address)


def test_without_ray_the_error_names_the_extra():
    with mock.patch.dict("sys.modules", ray=None):
        assert_refused(run_command("generate", "Hi", "--workers", 2), "paddle-infer[ray]")


def test_a_failure_names_its_cause_rather_than_rays_advice():
    error = RuntimeError("Traceback:\n  File x\nImportError: no module\nTo change retry attempts, configure it.")
    assert str(ray_failure("It failed", error)) == "It failed: ImportError: no module."
