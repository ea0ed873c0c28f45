"""Functions to send to rank processes, which is why this module imports neither pytest nor Torch."""

import itertools
import os
import signal
from unittest import mock

import paddle

from paddle_infer.errors import OutOfMemoryError
from paddle_infer.runtime.parallel import commands


def lose_a_traced_all_reduce(rank, which):
    """As happens to `dist.all_reduce`: it is computed in dynamic mode, and missing from a saved program."""
    real, traced = paddle._C_ops.all_reduce, itertools.count()

    def all_reduce(tensor, *arguments):
        return tensor if not paddle.in_dynamic_mode() and next(traced) == which else real(tensor, *arguments)

    mock.patch.object(paddle._C_ops, "all_reduce", all_reduce).start()


def signal_in_step(rank, victim, which, number, process=None):
    """Rank `victim` signals `process`, or itself, as it comes to the first all-reduce of its step `which`."""
    real_step, real_reduce, steps = commands.step, paddle.distributed.all_reduce, itertools.count()

    def all_reduce(*arguments):
        mock.patch.stopall()
        os.kill(process or os.getpid(), number)
        return real_reduce(*arguments)

    def step(*arguments):
        if next(steps) == which:
            mock.patch.object(paddle.distributed, "all_reduce", all_reduce).start()
        return real_step(*arguments)

    if rank.index == victim:
        mock.patch.object(commands, "step", step).start()


def signal_while_saving(rank, number, process):
    real = commands.save_programs

    def save_programs(*arguments):
        os.kill(process, number)
        real(*arguments)

    if rank.index == 0:
        mock.patch.object(commands, "save_programs", save_programs).start()


def fail_in_all_reduce(rank, victim):
    if rank.index == victim:
        mock.patch.object(paddle.distributed, "all_reduce", side_effect=ArithmeticError("no sum")).start()


def forbid_the_eager_op(rank):
    """Under paddlepaddle-gpu, the op casts a gloo communicator to NCCL's."""
    mock.patch.object(paddle._C_ops, "all_reduce", side_effect=TypeError("not NCCL's communicator")).start()


def write_to_stderr(rank, texts):
    os.write(2, texts[rank.index])


def run_out_of_memory(rank):
    raise OutOfMemoryError("too little memory")


def kill_the_engine_and_hang(rank):
    """Like an op that never returns: no Python code of this process runs again."""
    if rank.index == rank.size - 1:  # The last to be sent a call.
        os.kill(os.getppid(), signal.SIGKILL)
    sum(itertools.repeat(0))


def mend(rank):
    mock.patch.stopall()


def count_held(rank):
    return len(rank.held)
