"""Runs one step: schedule, ask, compute, deliver."""

from paddle_infer.batch import Run
from paddle_infer.engine.scheduler import Scheduled, Scheduler
from paddle_infer.engine.sequence import Sequence
from paddle_infer.errors import NumericalError, PaddleInferError, RequestError
from paddle_infer.query import Query
from paddle_infer.runtime.interface import RunnerLike


class Stepper:
    def __init__(self, runner: RunnerLike, scheduler: Scheduler) -> None:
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
        requests = [owner for scheduled in step if (owner := scheduled.sequence.owner)]
        delivering = False
        try:
            if self._runner.card.encoder:
                self._encode_sources(step)
            runs = [scheduled.run() for scheduled in step]
            query, askers = _gather_query(step)
            answers = self._runner.answer(runs, self._cache, query)
            self.steps += 1
            self.tokens_computed += sum(len(run.token_ids) for run in runs)
            delivering = True
            self.scheduler.commit(step)
            for sequence, rows, draws in askers:
                if owner := sequence.owner:
                    try:
                        owner.advance(sequence, rows, answers.drawn[draws], answers, self.scheduler)
                    except (NumericalError, RequestError) as error:
                        owner.finish(error, self.scheduler)
        except Exception as error:
            for request in requests:
                request.finish(error, self.scheduler)
        except BaseException:
            # A step that was cut short is simply run again, but lost answers would be waited for forever.
            for request in requests if delivering else ():
                request.finish(PaddleInferError("The request's step was interrupted. Send it again."), self.scheduler)
            raise

    def _encode_sources(self, step: list[Scheduled]) -> None:
        """Runs the encoder on the prompts that are new to the cache, as one pack."""
        sources = dict.fromkeys(source for each in step if (source := each.sequence.source) and not source.is_encoded)
        if sources:
            self._runner.encode([Run(each.tokens, 0, each.blocks, 0, each.inputs) for each in sources], self._cache)
        for source in sources:
            source.is_encoded = True
            self.tokens_computed += len(source.tokens)


def _gather_query(step: list[Scheduled]) -> tuple[Query, list[tuple[Sequence, range, slice]]]:
    """What the step's requests want to know, and each sequence that asks, with its rows and its draws."""
    query, askers, end = Query([], {}, {}, []), [], 0
    for sequence, _, logit_rows in step:
        start, end = end, end + logit_rows + len(sequence.draft)
        if logit_rows and sequence.owner:
            rows, first_draw = range(start, end), len(query.draws)
            sequence.owner.ask(sequence, rows, query)
            askers.append((sequence, rows, slice(first_draw, len(query.draws))))
    return query, askers
