"""Grammars, `logit_bias` and special tokens in every way to generate. The oracle is a partial regex match."""

import itertools
import json
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import regex
import scipy
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import Engine, RequestError, SamplingParams
from paddle_infer.generation.constraint import Constraint
from tests.support.chat_model import save_chat_model
from tests.support.chat_tokenizers import CHATML
from tests.support.oracle import reference_logits

PROMPT = "the cat said: a cat said: a"
WORDS = r"[a-z]{1,4}([ ,][a-z]{1,4}){0,3}"
SCHEMA = {
    "type": "object",
    "properties": {"said the cat": {"enum": ["日本", "é"]}, "n": {"type": "integer", "minimum": 3, "maximum": 40}},
    "required": ["said the cat", "n"],
    "additionalProperties": False,
}
MODES = [
    {},
    {"temperature": 1.3, "seed": 1, "n": 3},
    {"temperature": 1e30, "seed": 2, "top_k": 200, "top_p": 0.99},
    {"temperature": 0.8, "seed": 3, "min_p": 0.1, "n": 2, "best_of": 3, "top_logprobs": 2},
    {"num_beams": 3, "n": 2, "repetition_penalty": 1.3},
    {"speculate": True, "frequency_penalty": -0.5},
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return folder, *save_chat_model(folder, template="{# <think> #}" + CHATML)


@pytest.fixture(scope="module")
def engine(saved):
    return Engine.from_pretrained(saved[0], "float32")


@pytest.fixture(scope="module")
def tokenizer(saved):
    return saved[2]


@pytest.fixture(scope="module")
def id_of(tokenizer):
    return tokenizer.token_to_id


def answer(engine, prompt=PROMPT, **params):
    return engine.generate([prompt], SamplingParams(**params))[0]


def each_candidate(results):
    return [candidate for result in results for candidate in result.candidates or [result]]


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("pattern", [WORDS, r"[0-9]+[.,][0-9]{2}", r"[A-Z]{0,2}[a-z]{3}"])
def test_greedy_takes_the_likeliest_token_that_can_still_match(saved, load, id_of, backend, pattern):
    folder, model, tokenizer = saved
    result = answer(load(source=folder, backend=backend), regex=pattern, max_new_tokens=20)
    prompt = tokenizer.encode(PROMPT).ids
    logits = reference_logits(model, prompt + result.token_ids[:-1])[len(prompt) - 1 :]
    for place, scores in enumerate(logits):
        text = tokenizer.decode(result.token_ids[:place])
        pieces = ((token, tokenizer.decode([token])) for token in range(tokenizer.get_vocab_size()))
        allowed = [token for token, piece in pieces if piece and regex.fullmatch(pattern, text + piece, partial=True)]
        allowed += [id_of("</s>")] if regex.fullmatch(pattern, text) else []
        assert result.token_ids[place] == max(allowed, key=scores.item)


def test_all_modes_give_valid_answers_alone_and_in_a_crowded_batch(saved, engine, load):
    constraints = [{"json_schema": SCHEMA}, {"regex": WORDS}, {}]
    params = [SamplingParams(max_new_tokens=150 if one else 9, **one, **mode) for one in constraints for mode in MODES]
    alone = [engine.generate([PROMPT], one)[0] for one in params]
    crowded = load(source=saved[0], blocks=9, step_tokens=16)
    assert crowded.generate([PROMPT] * len(params), params) == alone
    assert crowded.info.preemptions
    for result in each_candidate(alone[: len(MODES)]):
        assert result.finish_reason == "stop"
        jsonschema.validate(json.loads(result.text), SCHEMA)
    for result in each_candidate(alone[len(MODES) : 2 * len(MODES)]):
        assert result.finish_reason == "stop" and regex.fullmatch(WORDS, result.text)


def test_an_export_gives_the_same_answers(engine, tmp_path):
    engine.export(tmp_path / "export")
    params = [SamplingParams(json_schema=SCHEMA, logit_bias={70: 2}, **mode) for mode in MODES]
    prompts = [PROMPT] * len(params)
    assert Engine.from_pretrained(tmp_path / "export").generate(prompts, params) == engine.generate(prompts, params)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 1000),
    limit=st.integers(1, 16),
    shortest=st.integers(0, 5),
    stop=st.lists(st.sampled_from([" ", ",", "a", "e,"]), max_size=2),
    stop_letters=st.lists(st.sampled_from("abcdefgh,"), max_size=6),
    ignore_eos=st.booleans(),
)
def test_stop_means_valid_whatever_else_may_stop_it(
    engine, id_of, seed, limit, shortest, stop, stop_letters, ignore_eos
):
    pattern = r"[a-h]{2,3}(,[a-h ]{2}){1,3}"
    params = SamplingParams(
        regex=pattern,
        temperature=1.3,
        seed=seed,
        max_new_tokens=limit,
        min_new_tokens=min(shortest, limit),
        stop=stop,
        stop_token_ids=[*map(id_of, stop_letters)],
        ignore_eos=ignore_eos,
    )
    (result,) = engine.generate([PROMPT], params)
    assert regex.fullmatch(pattern, result.text, partial=result.finish_reason == "length")
    assert result.finish_reason == "stop" or len(result.token_ids) == limit
    assert not (ignore_eos and id_of("</s>") in result.token_ids)
    chunks = list(engine.stream(PROMPT, replace(params, speculate=True)))
    assert "".join(chunks) == result.text and chunks[-1].result == result


def test_stops_count_only_where_the_answer_is_complete(engine, id_of):
    params = {"regex": r"[0-9](,[0-9]){2,9}", "logit_bias": {id_of(","): 100}}
    assert len(answer(engine, **params).text) == 19
    for stop in ({"stop": ","}, {"stop_token_ids": [id_of(",")]}):
        result = answer(engine, **params, **stop)
        assert (len(result.text), result.finish_reason) == (5, "stop")


def test_the_minimum_length_holds_while_the_grammar_can_go_on(engine, id_of):
    params = {"regex": "[0-9]{1,5}", "logit_bias": {id_of("</s>"): 100}}
    assert [len(answer(engine, min_new_tokens=count, **params).text) for count in (0, 3, 9)] == [1, 3, 5]


def test_an_answer_that_ends_with_the_last_token_is_not_cut_off(engine):
    reasons = [answer(engine, regex="[0-9]{4}", max_new_tokens=limit).finish_reason for limit in (3, 4)]
    assert reasons == ["length", "stop"]


def test_wide_beams_rank_every_answer(saved, engine, id_of):
    _, model, tokenizer = saved
    prompt, scores = tokenizer.encode(PROMPT).ids, {}
    for digits in itertools.product("123", repeat=2):
        tokens = [*map(id_of, digits)]
        logprobs = scipy.special.log_softmax(reference_logits(model, prompt + tokens[:1])[-2:], -1)
        scores["".join(digits)] = logprobs[[0, 1], tokens].sum()
    found = answer(engine, regex="[1-3]{2}", num_beams=12, n=12, logprobs=True).candidates
    assert [each.text for each in found] == sorted(scores, key=scores.get, reverse=True)
    assert [sum(each.logprobs) for each in found] == pytest.approx(sorted(scores.values(), reverse=True), abs=1e-4)


def test_beams_give_each_text_once_however_it_is_spelt(engine):
    choices = ["the", "the cat", "the cat said"]
    found = answer(engine, choices=choices, num_beams=16, n=8).candidates
    assert sorted(each.text for each in found) == choices


def test_forced_tokens_are_drafted(engine):
    pattern = "[0-9]" + "xyzw" * 5 + "[0-9]"
    plain, before = answer(engine, regex=pattern), engine.info.steps
    assert answer(engine, regex=pattern, speculate=True) == plain
    assert engine.info.steps - before < len(plain.token_ids) / 3


def test_a_grammar_that_fails_in_mid_answer_ends_only_its_own_request(engine, monkeypatch):
    advance = Constraint.advance
    # A barred token leaves the matcher in error, as a work limit does.
    monkeypatch.setattr(Constraint, "advance", lambda self, token: advance(self, token if self._tokens < 2 else 1))
    free = SamplingParams(max_new_tokens=9)
    failed, result = engine.generate_iter([PROMPT] * 2, [SamplingParams(regex="[0-9]{9}"), free])
    assert isinstance(failed, RequestError) and result == engine.generate([PROMPT], free)[0]
    assert not engine.info.cache_blocks_held


def test_a_grammar_needs_a_tokenizer(load):
    with pytest.raises(RequestError, match="regex"):
        answer(load(), [1, 2], regex="a")


def test_a_leading_space_is_kept(tmp_path, load):
    save_chat_model(tmp_path, "metaspace")
    result = load(source=tmp_path).chat([{"role": "user", "content": "a"}], SamplingParams(regex=" [a-c]{3}"))
    assert regex.fullmatch(" [a-c]{3}", result.text)


class TestReasoning:
    @pytest.mark.parametrize("mode", [{}, {"speculate": True}, {"num_beams": 2}])
    def test_the_grammar_waits_for_the_end_of_what_the_prompt_opened(self, engine, id_of, mode):
        # EOS would win if it were allowed. The penalty lets "x" come once, before the closing tag.
        bias = {id_of("</s>"): 100, id_of("x"): 90, id_of("</think>"): 60, id_of("Ċ"): 30}
        params = {"regex": "[0-9]{3}", "logit_bias": bias, "frequency_penalty": 200, "max_new_tokens": 6}
        result = answer(engine, "a<think>\n", **params, **mode)
        # Beams rank by the sum of the biases, which is the same in any order.
        reasoning = r"[x\n]+</think>\n?" if "num_beams" in mode else r"x</think>\n"
        assert regex.fullmatch(reasoning + "[0-9]{3}", result.text) and result.finish_reason == "stop"

    def test_a_turn_may_open_it_but_no_other_text(self, engine, tokenizer, id_of):
        bias = {id_of("<think>"): 100, id_of("</think>"): 82, id_of("Ċ"): 65}
        params = {"regex": "[0-9]{3}", "logit_bias": bias, "presence_penalty": 40}
        turn = engine.chat_prompt([{"role": "user", "content": "a"}])
        assert regex.fullmatch(
            r"<think></think>\n\n[0-9]{3}", tokenizer.decode(answer(engine, turn, **params).token_ids)
        )
        assert regex.fullmatch("[0-9]{3}", answer(engine, PROMPT, **params).text)

    def test_reasoning_that_never_ends_is_cut_off(self, engine, id_of):
        bias = {id_of("</s>"): 100, id_of("x"): 50}
        result = answer(engine, "<think>", regex="x*", stop="x", logit_bias=bias, max_new_tokens=4)
        assert (result.text, result.finish_reason) == ("xxxx", "length")

    def test_the_closing_tag_may_be_spelt_out(self, engine, id_of):
        bias = {id_of(letter): 100 - 8 * place for place, letter in enumerate("</think>")}
        result = answer(engine, "<think>", regex="[0-9]{3}", logit_bias=bias, presence_penalty=200)
        assert regex.fullmatch(r"</think>\n*[0-9]{3}", result.text)


@settings(max_examples=20)
@given(bias=st.dictionaries(st.integers(0, 290), st.floats(-8, 8), max_size=40), penalty=st.sampled_from([0, 1.5]))
def test_logit_bias_adds_to_the_penalties(saved, engine, bias, penalty):
    prompt = [5, 6, 7]
    tokens = answer(engine, prompt, logit_bias=bias, frequency_penalty=penalty, max_new_tokens=8).token_ids
    for place, scores in enumerate(reference_logits(saved[1], prompt + tokens[:-1])[2:]):
        scores[list(bias)] += np.array(list(bias.values()))
        scores -= penalty * np.bincount(np.array(tokens[:place], int), minlength=len(scores))
        assert scores[tokens[place]] > scores.max() - 1e-4


def test_logit_bias_outside_the_vocabulary_is_refused(engine):
    with pytest.raises(RequestError, match="logit_bias has 5000, but the ids run from 0 to"):
        answer(engine, logit_bias={5000: 1})


def test_special_tokens_can_be_shown(engine, id_of):
    bias = {id_of("a"): 100, id_of("<s>"): 80, id_of("b"): 60, id_of("</s>"): 40}
    params = {"logit_bias": bias, "presence_penalty": 200}
    assert answer(engine, "<s>", **params).text == "ab"
    assert answer(engine, "<s>", skip_special_tokens=False, **params).text == "a<s>b"
    assert answer(engine, "<s>", skip_special_tokens=False, stop="s>", **params).text == "a<"
