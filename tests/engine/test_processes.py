"""An engine in a forked child, and under the limits of a batch scheduler."""

import os
import resource
import signal
import threading
from contextlib import contextmanager

import pytest

from paddle_infer import BackendError, Engine, PaddleInferError, RequestError, SamplingParams, forking, machine
from paddle_infer.ops.host import lazy_zeros
from tests.support.oracle import reference_greedy

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
PROMPT, PARAMS = [5, 17, 9], SamplingParams(max_new_tokens=6, ignore_eos=True)


def holds_in_a_child(check):
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_a_child_forked_in_the_middle_of_a_step_generates(load, watch, tiny_reference, monkeypatch, backend):
    engine, expected = load(backend=backend), reference_greedy(tiny_reference, PROMPT, 6)
    in_step, fork_started, acquire = threading.Event(), threading.Event(), forking._acquire
    monkeypatch.setattr(forking, "_acquire", lambda lock: (fork_started.set(), acquire(lock)))
    steps = watch(engine, lambda number: number == 2 and (in_step.set(), fork_started.wait(60)))
    results = []
    parent = threading.Thread(target=lambda: results.extend(engine.generate([PROMPT] * 3, PARAMS)))
    parent.start()
    in_step.wait()

    def generates_alone():
        steps.clear()
        right = engine.generate([PROMPT], PARAMS)[0].token_ids == expected
        return right and {len(step) for step in steps} == {1} and engine.info.cache_blocks_held == 0

    assert holds_in_a_child(generates_alone)
    parent.join()
    assert [result.token_ids for result in results] == [expected] * 3


def test_a_stream_that_was_open_at_the_fork_stays_the_parent_s(engine, tiny_reference):
    stream = engine.stream(PROMPT, PARAMS)
    chunks = [next(stream)]

    def is_refused():
        with pytest.raises(PaddleInferError, match="belongs to the process that was forked"):
            list(stream)
        return True

    assert holds_in_a_child(is_refused)
    chunks += stream
    assert [token for chunk in chunks for token in chunk.token_ids] == reference_greedy(tiny_reference, PROMPT, 6)


@contextmanager
def room_to_map(kind, field, room):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (machine._kilobyte_fields("proc/self/status")[field] + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.parametrize(("kind", "field"), [(resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")])
def test_the_cache_keeps_within_a_ulimit(tiny_folder, tiny_reference, kind, field):
    room, expected = 150 << 20, reference_greedy(tiny_reference, PROMPT, 6)
    unlimited = Engine.from_pretrained(tiny_folder)
    assert unlimited._core.stepper._cache.tensor.numel() * 4 > room
    with room_to_map(kind, field, room):
        assert Engine.from_pretrained(tiny_folder).generate([PROMPT], PARAMS)[0].token_ids == expected
        with pytest.raises(RequestError, match=r"cache_bytes is \d+, but this process may map only .*ulimit"):
            Engine.from_pretrained(tiny_folder, cache_bytes=4 * room)
        with pytest.raises(BackendError, match=r"Cannot map \d+ bytes.*ulimit -v"):
            lazy_zeros((4 * room,), "uint8")
