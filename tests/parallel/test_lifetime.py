"""Ranks start only when they can work, a dead one is an error, and none outlives its engine."""

import gc
import json
import os
import select
import signal
from pathlib import Path
from unittest import mock

import pytest

from paddle_infer import BackendError, Engine, RankError, RequestError
from paddle_infer.ops import gpu, paddle_internals
from paddle_infer.runtime.parallel import commands, group, launch, runner
from paddle_infer.runtime.parallel.process import Rank
from tests.support import rank_faults
from tests.support.command import ROOT, assert_refused, run_command, run_python
from tests.support.vision import build

_PATIENCE_SECONDS = 60


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """The processes of the test's ranks, all of which must have ended with it."""
    processes = []

    def start(*arguments):
        rank = launch.RankProcess(*arguments)
        processes.append(rank.process)
        return rank

    monkeypatch.setattr(group, "RankProcess", start)
    yield processes
    alive = [process for process in processes if process.poll() is None]
    for process in alive:
        process.kill()
    assert not alive


@pytest.mark.parametrize(("ranks", "words"), [(4, "heads"), (3, "heads"), (0, "tensor_parallel"), ("2", "integer")])
def test_ranks_that_cannot_work_are_never_started(tiny_folder, started, ranks, words):
    with pytest.raises(RequestError, match=words):
        Engine.from_pretrained(tiny_folder, tensor_parallel=ranks)
    assert not started


def test_each_rank_needs_a_gpu(monkeypatch):
    backend = mock.Mock(**{"place.get_device_id.return_value": 1})
    monkeypatch.setattr(gpu, "is_gpu", lambda place: True)
    monkeypatch.setattr(gpu, "gpu_count", lambda: 3)
    assert runner.first_rank_gpu(backend, 2) == 1
    with pytest.raises(BackendError, match="from gpu:1 up, but Paddle sees 3"):
        runner.first_rank_gpu(backend, 3)


@pytest.mark.parametrize("first_gpu", [None, 0])
def test_only_gpu_ranks_register_the_communicator_that_programs_look_up(monkeypatch, first_gpu):
    paddle, ranks = mock.Mock(), mock.Mock()
    paddle.ones.return_value.item.return_value = 3
    ranks.call.side_effect = lambda function, *arguments, collective: function(Rank(2, 3), *arguments)
    monkeypatch.setattr(commands, "paddle", paddle)
    monkeypatch.setattr(paddle_internals, "core", core := mock.Mock())
    monkeypatch.setattr(runner, "RankGroup", lambda *_: ranks)
    with mock.patch.dict(os.environ):
        runner.start_group(3, first_gpu)
    registered = [call.args[:4] for call in core.CommContextManager.create_nccl_comm_context.call_args_list]
    assert registered == ([] if first_gpu is None else [(core.create_or_get_global_tcp_store(), "0", 2, 3)])


def test_a_rank_that_dies_at_start_up(tiny_folder, monkeypatch):
    program = "import sys, time; sys.exit('No Paddle here') if sys.argv[1] == '1' else time.sleep(600)"
    monkeypatch.setattr(launch, "_PROGRAM", program)
    outcome = run_command("info", "--model", tiny_folder, "--tensor-parallel", 2)
    assert_refused(outcome, "Rank 1 of 2", "exited with code 1", "No Paddle here")


def test_a_rank_killed_in_mid_step_ends_the_command_and_keeps_its_rows(tmp_path, monkeypatch):
    build("paligemma", tmp_path / "model")
    start_group = runner.start_group

    def doomed(*arguments):
        ranks = start_group(*arguments)
        ranks.call(rank_faults.signal_in_step, 1, 12, signal.SIGKILL)
        return ranks

    monkeypatch.setattr(runner, "start_group", doomed)
    prompts = [f"Prompt {number}" for number in range(20)]
    command = ["generate", *prompts, "--model", tmp_path / "model", "--max-new-tokens", 2, "--step-tokens", 16]
    command += ["--weights", "float32", "--output"]
    outcome = run_command(*command, tmp_path / "rows.jsonl", "--tensor-parallel", 2)
    assert outcome.code == 2 and outcome.err.count("\n") == 1, outcome
    assert outcome.err.startswith("error: Rank 1 of 2") and "was killed" in outcome.err
    resumed = run_command(*command, tmp_path / "rows.jsonl")
    assert resumed.code == 0 and "Resuming after prompt" in resumed.err
    assert run_command(*command, tmp_path / "whole.jsonl").code == 0
    assert (tmp_path / "rows.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()


def test_a_rank_that_fails_in_a_step_ends_the_engine_for_good(tiny_folder, started):
    engine = Engine.from_pretrained(tiny_folder, tensor_parallel=2)
    engine.check_alive()
    engine._runner._group.call(rank_faults.fail_in_all_reduce, 1)
    for call in (lambda: engine.generate([[1, 2]]), lambda: engine.logits([[3]]), engine.check_alive):
        with pytest.raises(
            RankError, match=r"Rank 1 of 2 failed \(ArithmeticError: no sum\); rank 0 of 2 gave no answer"
        ):
            call()
    assert [process.poll() for process in started] == [-signal.SIGKILL] * 2


def test_a_death_shows_while_the_ranks_are_idle(started):
    ranks = group.RankGroup(3, None)
    ranks.check_alive()
    started[2].terminate()
    started[2].wait()
    with pytest.raises(RankError, match=rf"Rank 2 of 3 \(process {started[2].pid}\) was ended by signal 15"):
        ranks.check_alive()


def listening_ports():
    tables = (Path("/proc/thread-self/net", name) for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables if table.exists() for line in table.read_text().splitlines())
    return {row[1] for row in rows if row[3] == "0A"}


def test_the_ranks_end_with_a_with_block(tiny_folder, started):
    with Engine.from_pretrained(tiny_folder, tensor_parallel=2) as engine:
        assert [process.poll() for process in started] == [None, None]
    assert None not in [process.poll() for process in started]
    with pytest.raises(BackendError, match="closed"):
        engine.generate([1, 2])


def test_an_engine_opens_no_port_survives_a_fork_and_ends_when_dropped(tiny_folder, started, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "8")  # As inside a job of paddle.distributed.launch.
    monkeypatch.setenv("PADDLE_TRAINER_ID", "5")
    before = listening_ports()
    engine = Engine.from_pretrained(tiny_folder, tensor_parallel=2)
    assert listening_ports() == before
    if not (child := os.fork()):
        try:
            engine.check_alive()
        except RankError as error:
            engine._runner.close()
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert engine.generate([[1, 2]], "greedy")[0].token_ids
    gc.disable()
    try:
        del engine
        assert [process.poll() for process in started] == [-signal.SIGKILL] * 2
    finally:
        gc.enable()
    assert not any(tmp_path.iterdir())


SCRIPT = """
import json
from paddle_infer import Engine  # It imports Paddle quietly.
from paddle_infer.runtime.parallel.group import RankGroup
from tests.support.rank_faults import kill_the_engine_and_hang
ranks = RankGroup(2, None)
print(json.dumps([rank.process.pid for rank in ranks.ranks]), flush=True)
ranks.call(kill_the_engine_and_hang)
"""


def test_busy_ranks_end_when_the_engines_process_is_killed(tmp_path):
    """The script has no `__main__` guard, and would print again if a rank ran it."""
    (tmp_path / "script.py").write_text(SCRIPT)
    outcome = run_python(tmp_path / "script.py", PYTHONPATH=str(ROOT))
    assert (outcome.code, outcome.err) == (-signal.SIGKILL, "")
    for process in json.loads(outcome.out):
        try:
            handle = os.pidfd_open(process)
        except ProcessLookupError:
            continue
        ended = select.select([handle], [], [], _PATIENCE_SECONDS)[0]
        os.close(handle)
        if not ended:
            os.kill(process, signal.SIGKILL)
        assert ended
