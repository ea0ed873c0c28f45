"""Lets a stepping thread pause for an event loop, which would otherwise trade the GIL with it at each system call."""

import asyncio
import contextlib
import threading
from collections.abc import Callable

# Enough passes of the loop to take a request from a new connection to the engine, or for a timer to wake its task.
FULL_TURN = 10
_LONGEST_TURN = 0.05  # Seconds. A busy event loop slows the steps, but cannot stop them.


def give_loop_a_turn(
    loop: asyncio.AbstractEventLoop,
    wake: Callable[[], None],
    passes: int,
    count_arrivals: Callable[[], int] = lambda: 0,
) -> None:
    """Has the loop call `wake`, and waits for so many more of its passes. With none, it does not wait.

    Each arrival of a request starts a full turn again, as more may be on their way.
    """
    turn_ended = threading.Event()

    def begin() -> None:
        wake()
        if passes:
            loop.call_soon(count_down, passes, count_arrivals())

    def count_down(left: int, arrivals: int) -> None:
        if count_arrivals() > arrivals:
            left = FULL_TURN
        if left > 1:
            loop.call_soon(count_down, left - 1, count_arrivals())
        else:
            turn_ended.set()

    with contextlib.suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(begin)
        if passes:
            turn_ended.wait(_LONGEST_TURN)
