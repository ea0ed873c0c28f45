import dataclasses
import math

import numpy as np
import pytest

from paddle_infer import RequestError, SamplingParams

INVALID = {
    "max_new_tokens": [0, -1, 2.0, True, None],
    "min_new_tokens": [-1, 0.5],
    "temperature": [-0.1, math.nan, math.inf, True, None],
    "top_k": [-2, 1.5],
    "top_p": [0, 1.01, math.nan],
    "min_p": [-0.1, 1.1],
    "repetition_penalty": [0, -1, math.inf],
    "frequency_penalty": [math.nan, -math.inf],
    "presence_penalty": [math.nan, 10**400],
    "stop": ["", [""], [1], b"x", 5],
    "stop_token_ids": [3, [-1], [1.0], ["a"]],
    "ignore_eos": [1, None],
    "seed": [1.5, 2**64, True],
    "logprobs": [5],
    "top_logprobs": [-1, True],
    "n": [0, 10**6],
    "best_of": [0, 2.0],
    "num_beams": [0, 10**6],
    "length_penalty": [math.nan, 1000],
    "speculate": [1],
    "json_schema": ["", "{", "[]", [], True, int, {"const": math.nan}, {"enum": {1}}, {"const": "\ud800"}, "[" * 9999],
    "regex": ["", 1, b"a", "\ud800"],
    "choices": [[], [""], ["a", 1], "ab"],
    "grammar": ["", {}],
    "logit_bias": [[1], {-1: 1}, {"a": 1}, {1.5: 1}, {1: 101}, {1: math.nan}, {1: "1"}, {True: 1}],
    "skip_special_tokens": [0, None],
}


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(SamplingParams)])
def test_an_invalid_value_is_refused_by_name(name):
    for value in [*INVALID[name], object(), *([] if name in ("stop", "regex", "grammar") else ["1"])]:
        with pytest.raises(RequestError, match=rf"\b{name} must be"):
            SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ({"min_new_tokens": 5, "max_new_tokens": 4}, "min_new_tokens max_new_tokens"),
        ({"n": 3, "best_of": 2, "temperature": 1}, "n best_of"),
        ({"num_beams": 2, "temperature": 1}, "num_beams temperature"),
        ({"num_beams": 2, "best_of": 2}, "num_beams best_of"),
        ({"num_beams": 2, "n": 3}, "num_beams n"),
        ({"num_beams": 2, "speculate": True}, "num_beams speculate"),
        ({"length_penalty": 1}, "length_penalty num_beams"),
        ({"json_schema": {}, "regex": "a"}, "json_schema regex"),
        ({"choices": ["a"], "grammar": "a"}, "choices grammar"),
        ({"n": 2}, "n temperature"),
        ({"best_of": 2}, "best_of temperature"),
    ],
)
def test_a_contradiction_is_refused_with_both_names(values, names):
    with pytest.raises(RequestError) as refusal:
        SamplingParams(**values)
    assert set(names.split()) <= set(str(refusal.value).replace(",", " ").replace(".", " ").split())


def test_values_are_copied_into_plain_types():
    stops = ["x"]
    params = SamplingParams(stop=stops, stop_token_ids=[np.int64(3)], top_k=np.int32(4), temperature=np.float32(0.5))
    stops.append("y")
    assert {params} == {SamplingParams(stop="x", stop_token_ids=(3,), top_k=4, temperature=0.5)}


@pytest.mark.parametrize(
    ("sampler", "fields"),
    [
        ("greedy", {}),
        (" greedy() ", {}),
        ("temperature(0.7)", {"temperature": 0.7}),
        ("temperature(t=7e-1)", {"temperature": 0.7}),
        ("nucleus(0.9, t=0.8)", {"top_p": 0.9, "temperature": 0.8}),
        ("nucleus(t=2, p=.5)", {"top_p": 0.5, "temperature": 2}),
        ("top_p(0.9)", {"top_p": 0.9, "temperature": 1}),
        ("top_k(40, 0.5)", {"top_k": 40, "temperature": 0.5}),
        ("min_p(p=0.05)", {"min_p": 0.05, "temperature": 1}),
    ],
)
def test_a_sampler_string_sets_its_fields(sampler, fields):
    assert SamplingParams.from_sampler(sampler, seed=1) == SamplingParams(seed=1, **fields)


@pytest.mark.parametrize(
    "sampler",
    [
        *("", "beam(4)", "greedy(1)", "nucleus", "nucleus(t=1)", "nucleus(0.9", "nucleus(0.9,)", "nucleus(0.9, k=3)"),
        *("nucleus(0.9, p=0.8)", "nucleus(0.9, 1, 2)", "temperature(1/2)", "temperature(nan)", "print(1)", None),
    ],
)
def test_a_malformed_sampler_string_is_refused(sampler):
    with pytest.raises(RequestError, match=r"^sampler"):
        SamplingParams.from_sampler(sampler)


@pytest.mark.parametrize(
    ("sampler", "others", "name"),
    [
        ("nucleus(2)", {}, "top_p"),
        ("top_k(1.5)", {}, "top_k"),
        ("temperature(1e999)", {}, "temperature"),
        ("greedy", {"temperature": 1}, "temperature"),
    ],
)
def test_a_sampler_string_is_checked_like_any_value(sampler, others, name):
    with pytest.raises(RequestError, match=name):
        SamplingParams.from_sampler(sampler, **others)
