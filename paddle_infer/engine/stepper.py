"""Runs one step: schedule, compute, draw, deliver."""

from typing import Any

from paddle_infer.batch import Array, Draw
from paddle_infer.engine.request import Request
from paddle_infer.engine.scheduler import Scheduled, Scheduler
from paddle_infer.engine.sequence import Sequence
from paddle_infer.errors import NumericalError, PaddleInferError
from paddle_infer.runtime.runner import Runner


class Stepper:
    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.steps = 0
        self.tokens_computed = 0
        self._runner = runner
        self._cache = runner.new_cache(scheduler.blocks.capacity)

    def step(self) -> None:
        """An error ends the requests that were in the step, and leaves the others as they are."""
        step = self.scheduler.schedule()
        copies = self.scheduler.blocks.copies
        while copies:
            self._cache.copy_block(*copies.pop(0))
        if not step:
            return
        requests: list[Request[Any]] = [scheduled.sequence.owner for scheduled in step]
        delivering = False
        try:
            runs = [scheduled.run() for scheduled in step]
            logits = self._runner.run(runs, self._cache)
            self.steps += 1
            self.tokens_computed += sum(len(run.token_ids) for run in runs)
            delivering = True
            self.scheduler.commit(step)
            self._deliver(step, logits)
        except Exception as error:
            for request in requests:
                request.finish(error, self.scheduler)
        except BaseException:
            # A step that was cut short is simply run again, but lost logits would be waited for forever.
            for request in requests if delivering else ():
                request.finish(PaddleInferError("The request's step was interrupted. Send it again."), self.scheduler)
            raise

    def _deliver(self, step: list[Scheduled], logits: Array) -> None:
        draws: list[Draw] = []
        deliveries: list[tuple[Sequence, Array, slice]] = []
        end = 0
        for sequence, _, wanted in step:
            start, end = end, end + wanted + len(sequence.draft)
            if wanted and sequence.owner:
                first_draw, rows = len(draws), logits[start:end]
                try:
                    draws += sequence.owner.draws(sequence, rows, start)
                    deliveries.append((sequence, rows, slice(first_draw, len(draws))))
                except NumericalError as error:
                    sequence.owner.finish(error, self.scheduler)
        drawn = self._runner.backend.sample(logits, draws) if draws else []
        for sequence, rows, own_draws in deliveries:
            if request := sequence.owner:
                try:
                    request.advance(sequence, rows, drawn[own_draws], self.scheduler)
                except NumericalError as error:
                    request.finish(error, self.scheduler)
