"""SmolLM2's answers under schemas, at a temperature at which it would otherwise ramble."""

import json

import jsonschema

from paddle_infer import SamplingParams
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


def test_a_grammar_that_allows_everything_changes_no_token(smollm2):
    constraints = [{}, {"regex": "(?s:.*)"}, {"grammar": "start: /(.|\\n)*/"}]
    params = [SamplingParams(temperature=1.3, seed=1, max_new_tokens=16, **each) for each in constraints]
    free, *constrained = smollm2.generate(["Once upon a time"] * len(params), params)
    assert [result.token_ids for result in constrained] == [free.token_ids] * 2
