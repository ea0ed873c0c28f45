"""The option to sample as generation_config.json says."""

import json
import pickle
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import GenerationConfig

from paddle_infer import CheckpointError, Engine, SamplingParams
from paddle_infer.generation.params import merged_params

PROMPT = [5, 6, 7, 8]
SAYS = {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3}
SHORT = {"max_new_tokens": 16, "ignore_eos": True, "seed": 3}


@pytest.fixture
def saying(tiny_folder, tmp_path):
    def saying(**values):
        folder = shutil.copytree(tiny_folder, tmp_path / "model", dirs_exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps(values))
        return folder

    return saying


def test_the_file_counts_only_when_asked_for_and_given_values_win(saying, load, tmp_path):
    folder = saying(do_sample=True, **SAYS)
    plain, obeying = load(source=folder), load(source=folder, generation_config=True)
    sampled, greedy = plain.generate(PROMPT, **SAYS, **SHORT), plain.generate(PROMPT, **SHORT)
    assert sampled != greedy == load().generate(PROMPT, **SHORT)
    assert obeying.generate(PROMPT, **SHORT) == sampled == list(obeying.generate_iter(PROMPT, SamplingParams(**SHORT)))
    assert [*obeying.stream(PROMPT, **SHORT)][-1].result == sampled[0]
    assert obeying.generate(PROMPT, SamplingParams(temperature=0, repetition_penalty=1, **SHORT)) == greedy
    assert obeying.generate(PROMPT, "greedy", repetition_penalty=1, **SHORT) == greedy
    assert obeying.generate(PROMPT, n=2, **SHORT) == plain.generate(PROMPT, n=2, **SAYS, **SHORT)
    beams = {"num_beams": 2, **SHORT}
    assert obeying.generate(PROMPT, **beams) == plain.generate(PROMPT, repetition_penalty=1.3, **beams)

    plain.export(tmp_path / "export")
    assert load(source=tmp_path / "export", generation_config=True).generate(PROMPT, **SHORT) == sampled
    assert load(source=tmp_path / "export").generate(PROMPT, **SHORT) == greedy


@pytest.mark.parametrize(
    "values",
    [{"do_sample": True, "temperature": 50.0}, {"do_sample": True, "top_k": 4}, {"temperature": 2.0, "top_k": None}],
)
def test_the_tokens_drawn_are_those_that_transformers_can_draw(saying, load, tiny_reference, values):
    folder = saying(**values)
    scores = tiny_reference.generate(
        torch.tensor([PROMPT]),
        GenerationConfig(**values, max_new_tokens=1, output_scores=True, return_dict_in_generate=True),
    ).scores[0][0]
    possible = scores.isfinite().nonzero().flatten().tolist() if "do_sample" in values else [scores.argmax().item()]
    params = [SamplingParams(seed=seed, max_new_tokens=1) for seed in range(500)]
    results = load(source=folder, generation_config=True).generate([PROMPT] * 500, params)
    assert {result.token_ids[0] for result in results} == set(possible)


def test_a_file_that_cannot_be_followed_is_reported(saying):
    with pytest.raises(CheckpointError, match=r"generation_config\.json: top_p must be"):
        Engine.from_pretrained(saying(do_sample=True, top_p=7), generation_config=True)
    with pytest.warns(UserWarning, match="also sets no_repeat_ngram_size, so"):
        Engine.from_pretrained(folder := saying(no_repeat_ngram_size=3, num_beams=1), generation_config=True)
    (folder / "generation_config.json").unlink()
    with pytest.warns(UserWarning, match=r"no generation_config\.json"):
        Engine.from_pretrained(folder, generation_config=True)


SOME_FIELDS = st.fixed_dictionaries(
    {}, optional={name: st.sampled_from([getattr(SamplingParams(), name) + 0, 1]) for name in SAYS}
)


@given(SOME_FIELDS, SOME_FIELDS)
def test_keywords_win_over_params_and_params_over_the_file(in_params, keywords):
    sent = pickle.loads(pickle.dumps(replace(SamplingParams(**in_params), seed=1)))
    assert merged_params(sent, keywords, SAYS) == SamplingParams(**SAYS | in_params | keywords, seed=1)
