"""The job runner knows nothing of generation, and a task works the same from a pickled copy."""

import json
import pickle
from contextlib import closing

import pytest

from paddle_infer import SamplingParams
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.job import Job
from paddle_infer.jobs.task import Task
from paddle_infer.jobs.tasks.predict import PredictTask
from paddle_infer.jobs.worklists.prompts import PromptWorklist

TEXTS = ["one", "two words", "and three words", "four"]
ROWS = [Row({"prompt": text}, text) for text in TEXTS]


class CountTask(Task):
    activity = "Counting"
    answer_field = "positions"

    def settings(self):
        return {}

    def prepare(self, engine):
        self.numbers = []

    def outcomes(self, engine, rows):
        for number, row in rows:
            self.numbers.append(number)
            yield len(engine.logits([row.prompt])[0])

    def record(self, row, outcome):
        return row.fields | {"positions": str(outcome)}


def run(job, output=None, stop_after=None):
    worklist, records = PromptWorklist(ROWS, None, output), []
    with worklist.opened(job), closing(job.run(worklist)) as results:
        for _, record in results:
            records.append(record)
            if worklist.done == stop_after:
                raise KeyboardInterrupt
    return records


def test_a_task_that_generates_nothing_is_run_and_resumed(model, tmp_path):
    job, output = Job(CountTask(), EngineFactory(str(model))), tmp_path / "out.jsonl"
    with pytest.raises(KeyboardInterrupt):
        run(job, output, stop_after=2)
    assert not output.exists()
    run(job, output)
    assert job.task.numbers == [2, 3]
    expected = [{"prompt": text, "positions": str(len(text.split()))} for text in TEXTS]
    assert [json.loads(line) for line in output.read_text().splitlines()] == expected


def test_the_predictors_task_gives_the_same_records_from_a_workers_copy(model):
    factory = EngineFactory(str(model))
    task = PredictTask(SamplingParams(max_new_tokens=2, temperature=1, seed=3), factory, None, 100, 3)
    sent = [(number, task.for_worker(row)) for number, row in enumerate(ROWS)]
    copy, batch = pickle.loads(pickle.dumps((task, sent)))
    copy.prepare(engine := factory.load())
    records = [task.record(row, outcome) for row, outcome in zip(ROWS, copy.outcomes(engine, batch), strict=True)]
    assert all("output" in record for record in records) and records == run(Job(task, factory))
