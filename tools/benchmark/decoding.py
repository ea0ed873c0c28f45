"""Times each decoding feature against plain decoding: `python -m tools.benchmark.decoding`."""

import random
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import typer

from paddle_infer import Engine, Prompt, Result, SamplingParams
from paddle_infer.verification.passage import built_in_prose

from .measuring import Repeats, TableFile, Threads, markdown_table, medians_of_turns, publish, yes_or_no
from .models import MODELS
from .workloads import WORKLOADS, Workload

WEIGHTS = ("bfloat16", "int8")
QUESTION = Workload("question", (16,), 1)
PASSAGE = "\n\n".join(built_in_prose().split("\n\n")[:2])
COPYING_TASK = f"Repeat the following text exactly, word for word.\n\n{PASSAGE}"
OPEN_TASK = "Give me some advice for my first job interview."
PERSON_TASK = "Describe a person in JSON, with a name, an age, a city, hobbies and a story."
PERSON = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "city": {"type": "string"},
    "hobbies": {"type": "array", "items": {"type": "string"}, "minItems": 3},
    "story": {"type": "string"},
}


@dataclass(frozen=True)
class Pair:
    """Two ways to do one job. Each returns the seconds that it took."""

    name: str
    plain: Callable[[], float]
    feature: Callable[[], float]
    target: float  # the most that the feature's time may be, over the plain time


def _timed(engine: Engine, prompts: list[list[int]] | Prompt, params: SamplingParams) -> tuple[float, list[Result]]:
    start = time.perf_counter()
    results = engine.generate(prompts, params)
    return time.perf_counter() - start, results


def _against_greedy(name: str, engine: Engine, workload: Workload, target: float, **feature: Any) -> Pair:
    prompts = workload.draw_prompts(random.Random(0))
    greedy = SamplingParams(max_new_tokens=workload.new_tokens, ignore_eos=True)
    other = replace(greedy, **feature)
    return Pair(name, lambda: _timed(engine, prompts, greedy)[0], lambda: _timed(engine, prompts, other)[0], target)


def _repeated_prefix(engine: Engine) -> Pair:
    rng = random.Random(0)
    prefix: list[int] = []

    def ask(new_prefix: bool) -> float:
        if new_prefix:
            (prefix[:],) = WORKLOADS["prefill"].draw_prompts(rng)
        return _timed(engine, [prefix + QUESTION.draw_prompts(rng)[0]], SamplingParams(max_new_tokens=1))[0]

    return Pair("First token after a repeated 512-token prefix", lambda: ask(True), lambda: ask(False), 1 / 5)


def _speculation(name: str, engine: Engine, task: str, target: float) -> Pair:
    prompt = engine.chat_prompt([{"role": "user", "content": task}])
    # In a longer answer this small model repeats itself, which would flatter speculation.
    plain = SamplingParams(max_new_tokens=128)
    expected = engine.generate(prompt, plain)

    def answer(speculate: bool) -> float:
        seconds, results = _timed(engine, prompt, replace(plain, speculate=speculate))
        if results != expected:
            raise RuntimeError(f"the answer changed, with speculate={speculate}")
        return seconds

    return Pair(name, lambda: answer(False), lambda: answer(True), target)


def _schema(name: str, engine: Engine, **sampling: Any) -> Pair:
    prompt = engine.chat_prompt([{"role": "user", "content": PERSON_TASK}])
    schema = {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False}
    held = replace(SamplingParams(json_schema=schema), **sampling)
    tokens = len(engine.generate(prompt, held)[0].token_ids)
    free = replace(held, json_schema=None, max_new_tokens=tokens, ignore_eos=True)
    return Pair(name, lambda: _timed(engine, prompt, free)[0], lambda: _timed(engine, prompt, held)[0], 1.05)


def _pairs(weights: str, threads: int) -> Iterator[Pair]:
    folder = MODELS["smollm2"].checkpoint()
    # With the prefix cache on, each run would save the next one its prompts.
    engine = Engine.from_pretrained(folder, weights, threads=threads, device="cpu", prefix_caching=False)
    sampling = {"temperature": 0.8, "top_p": 0.9, "seed": 0}
    yield _against_greedy("Top-p sampling, batch workload", engine, WORKLOADS["batch"], 1.1, **sampling)
    yield _against_greedy("4 beams, decode workload", engine, WORKLOADS["decode"], 1.6, num_beams=4)
    yield _speculation("Speculation, copying a passage", engine, COPYING_TASK, 1 / 1.5)
    yield _speculation("Speculation, open question", engine, OPEN_TASK, 1.05)
    yield _schema("JSON schema, greedy", engine)
    yield _schema("JSON schema, top-p sampling", engine, **sampling)
    yield _repeated_prefix(Engine.from_pretrained(folder, weights, threads=threads, device="cpu"))


def _row(pair: Pair, weights: str, repeats: int) -> list[str]:
    print(f"{weights}: {pair.name}", file=sys.stderr)
    plain, feature = medians_of_turns(lambda: (pair.plain(), pair.feature()), repeats)
    ratio = feature / plain
    cells = (f"{plain * 1e3:.1f}", f"{feature * 1e3:.1f}", f"{ratio:.2f}", f"{pair.target:.2f}")
    return [pair.name, weights, *cells, yes_or_no(ratio <= pair.target)]


def main(repeats: Repeats = 5, threads: Threads = 2, output: TableFile = Path("build/benchmark/decoding.md")) -> None:
    """Time sampling, beam search, speculation, a schema and prefix reuse against greedy decoding, on SmolLM2."""
    headings = ["Feature", "Weights", "Without (ms)", "With (ms)", "Time ratio", "Target, at most", "Met"]
    rows = [_row(pair, weights, repeats) for weights in WEIGHTS for pair in _pairs(weights, threads)]
    publish(output, markdown_table(headings, rows, text_columns=(0, 1, -1)))


if __name__ == "__main__":
    typer.run(main)
