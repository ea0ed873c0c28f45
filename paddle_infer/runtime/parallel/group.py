"""The ranks as one: a call goes to all of them, and the loss of one ends them all."""

import itertools
import logging
import os
import pickle
import signal
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import wait
from queue import SimpleQueue
from typing import Any, TypeVar

from paddle_infer.errors import BackendError, RankError
from paddle_infer.runtime.parallel.launch import RankProcess, rank_environment
from paddle_infer.runtime.parallel.process import Failure
from paddle_infer.runtime.parallel.rendezvous import Rendezvous

T = TypeVar("T")
_Call = tuple[bytes, bool, SimpleQueue[list[Any] | None]]

_EXIT_GRACE_SECONDS = 1.0  # A rank may report a broken connection before the death that broke it shows.
_EXIT_SECONDS = 10.0
_groups: "weakref.WeakSet[RankGroup]" = weakref.WeakSet()


class RankGroup:
    """One thread sends every call, so calls take turns, and Ctrl-C in a caller cannot cut a message in two."""

    def __init__(self, size: int, first_gpu: int | None) -> None:
        self.size = size
        self.ranks: list[RankProcess] = []
        self._end_message: str | None = None
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._keys = itertools.count()
        self._dropped: list[int] = []
        self._relayed: set[str] = set()
        try:
            self._rendezvous = Rendezvous()
        except OSError as error:
            raise BackendError(f"The ranks cannot meet on 127.0.0.1: {error}. Bring loopback up.") from None
        _groups.add(self)
        threading.Thread(target=self._dispatch_calls, name="paddle-infer-ranks", daemon=True).start()
        try:
            for index in range(size):
                gpu = None if first_gpu is None else first_gpu + index
                self.ranks.append(RankProcess(index, size, rank_environment(size, self._rendezvous.address, gpu)))
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise RankError(f"Rank {len(self.ranks)} of {size} cannot start: {error}. Use fewer ranks.") from None
            raise

    def call(self, function: Callable[..., T], *arguments: object, collective: bool = False) -> list[T]:
        """Each rank's `function(rank, *arguments)`.

        If a `collective` function fails on a rank, the others are out of step with it, and so the group ends.
        """
        self._check_open()
        dropped = []
        with suppress(IndexError):
            while True:
                dropped.append(self._dropped.pop())
        answers: SimpleQueue[list[Any] | None] = SimpleQueue()
        self._calls.put((pickle.dumps((dropped, function, arguments), pickle.HIGHEST_PROTOCOL), collective, answers))
        self._check_open()  # If it closed meanwhile, no one may be left to answer.
        replies = answers.get()
        if replies is None:
            raise RankError(self._end_message)
        for rank, reply in zip(self.ranks, replies, strict=True):
            if isinstance(reply, Failure):
                raise _rebuilt(rank, reply) from _RankTraceback(reply.trace)
        return replies

    def new_key(self, owner: object) -> int:
        """The ranks hold what is stored under it for as long as `owner` lives."""
        key = next(self._keys)
        weakref.finalize(owner, self.drop, key)
        return key

    def drop(self, key: int) -> None:
        """Takes effect with the next call."""
        self._dropped.append(key)

    def end_rendezvous(self) -> None:
        self._rendezvous.stop_listening()
        for rank in self.ranks:
            rank.clear_log()

    def check_alive(self) -> None:
        if self._end_message is None and (cause := self._exit_cause()):
            self._end(cause)
        self._check_open()

    def close(self) -> None:
        self._end("The ranks were stopped")

    def _check_open(self) -> None:
        if self._end_message is not None:
            raise RankError(self._end_message)

    def _end(self, cause: str) -> None:
        """Takes no lock, as the collector may call it on any thread."""
        if self._end_message is not None:
            return
        self._end_message = f"{cause}. This engine cannot go on: load the model again."
        for rank in self.ranks:
            rank.process.kill()
        for rank in self.ranks:
            rank.wait(_EXIT_SECONDS)
        self._rendezvous.close()
        self._calls.put(None)

    def _exit_cause(self) -> str | None:
        dead = [rank for rank in self.ranks if rank.process.poll() is not None]
        # A rank may abort because another has gone.
        return min(dead, key=lambda rank: rank.process.returncode == -signal.SIGABRT).exit_message() if dead else None

    def _failure_cause(self, reporter: RankProcess, failure: Failure, awaited: Iterable[RankProcess]) -> str:
        """The rank that reports may only have lost another, or have waited for it in vain."""
        for rank in self.ranks:
            rank.wait(_EXIT_GRACE_SECONDS / self.size)
        silent = "".join(f"; {rank.name.lower()} gave no answer" for rank in awaited if not rank.connection.poll())
        return self._exit_cause() or f"{reporter.name} failed ({failure.summary}){silent}"

    def _dispatch_calls(self) -> None:
        while call := self._calls.get():
            message, collective, answers = call
            try:
                answers.put(self._exchange(message, collective) if self._end_message is None else None)
            except Exception as error:  # Such as no memory for an answer.
                self._end(f"The ranks' answers could not be read ({error!r})")
                answers.put(None)
            del call, message, answers
        for rank in self.ranks:
            rank.close_files()

    def _relay_warnings(self) -> None:
        """A rank's output goes to a private log, where no one would see its warnings. Each text is logged once."""
        for rank in self.ranks:
            for warning in rank.new_warnings():
                if warning not in self._relayed:
                    self._relayed.add(warning)
                    logging.getLogger("paddle_infer").warning("%s: %s", rank.name, warning)

    def _exchange(self, message: bytes, collective: bool) -> list[Any] | None:
        replies: dict[RankProcess, Any] = {}
        awaited: dict[Any, RankProcess] = {rank.connection: rank for rank in self.ranks}
        try:
            for rank in self.ranks:
                rank.connection.send_bytes(message)
            while awaited:
                for connection in wait(list(awaited)):
                    rank = awaited.pop(connection)
                    replies[rank] = reply = pickle.loads(rank.connection.recv_bytes())
                    if collective and isinstance(reply, Failure):
                        self._end(self._failure_cause(rank, reply, awaited.values()))
                        return None
        except (EOFError, OSError):
            rank.wait(_EXIT_SECONDS)
            self._end(self._exit_cause() or f"{rank.name} has stopped answering")
            return None
        finally:
            self._relay_warnings()
        return [replies[rank] for rank in self.ranks]

    def _detach_after_fork(self) -> None:
        """A forked process must neither talk to its parent's ranks, nor keep them alive, nor end them."""
        self._end_message = "The ranks belong to the process that was forked. Load the model in this one."
        for rank in self.ranks:
            rank.close_files()


class _RankTraceback(Exception):
    pass


def _rebuilt(rank: RankProcess, failure: Failure) -> Exception:
    if failure.kind is None:
        return BackendError(f"{rank.name} failed ({failure.summary}). Try one rank, and please report this.")
    # Not its constructor, which may add to a message that is whole already.
    return failure.kind.__new__(failure.kind, *failure.arguments)


def _detach_groups() -> None:
    for group in _groups:
        group._detach_after_fork()


os.register_at_fork(after_in_child=_detach_groups)
