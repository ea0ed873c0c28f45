"""SmolLM2's answers under schemas, at a temperature at which it would otherwise ramble."""

import json

import jsonschema
import pytest

from paddle_infer import RequestError, SamplingParams
from tests.support.schemas import SCHEMAS


def test_every_finished_answer_fits_its_schema(smollm2):
    params = [
        SamplingParams(json_schema=schema, temperature=1.3, seed=seed, max_new_tokens=32)
        for seed, schema in enumerate(SCHEMAS.values())
    ]
    results = smollm2.generate(["JSON:\n"] * len(params), params)
    finished = [each for each in zip(results, SCHEMAS.values(), strict=True) if each[0].finish_reason == "stop"]
    assert len(finished) >= 20
    for result, schema in finished:
        jsonschema.validate(json.loads(result.text), schema)


@pytest.mark.parametrize(
    ("constraint", "top_k"),
    [
        ({"grammar": "start: <[*]>*"}, 0),
        ({"regex": "(?s:.*)"}, 50),  # Any text is not any token: it bars broken UTF-8, which top_k drops anyway.
    ],
)
def test_a_grammar_that_allows_everything_changes_no_token(smollm2, constraint, top_k):
    params = [SamplingParams(temperature=1.3, top_k=top_k, seed=1, max_new_tokens=16, **x) for x in ({}, constraint)]
    free, constrained = smollm2.generate(["Once upon a time"] * 2, params)
    assert constrained.token_ids == free.token_ids


def test_a_grammar_past_its_work_limit_fails_alone(smollm2):
    branches = " | ".join(f'"b" "{number}"' for number in range(2500))  # More than one position may hold.
    params = [SamplingParams(grammar=f'start: "a" rest\nrest: {branches}'), SamplingParams(choices=["fine"])]
    failed, other = smollm2.generate_iter(["Hi"] * 2, params)
    assert isinstance(failed, RequestError) and other.text == "fine"
