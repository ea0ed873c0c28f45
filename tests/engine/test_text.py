"""Text on its way into the engine and out of it."""

import json
import shutil
import warnings
from unittest import mock

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers

from paddle_infer import Engine, Prompt, RequestError, SamplingParams
from paddle_infer.errors import TooLongError
from paddle_infer.processing import tokenizer as tokenizer_module
from tests.support.chat_tokenizers import KINDS, save_tokenizer, trained
from tests.support.checkpoints import save_tiny

SHORT = SamplingParams(max_new_tokens=3, ignore_eos=True)


def said(content, **others):
    return [{"role": "user", "content": content, **others}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    save_tiny(folder, "llama", vocab_size=300)
    save_tokenizer(folder, trained("metaspace"))
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    return Engine.from_pretrained(folder)


def with_tokenizer(folder, copy, model):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    save_tokenizer(copy, model)
    return Engine.from_pretrained(copy)


def test_only_a_completion_keeps_the_first_word_marker(engine):
    reference, prompt = trained("metaspace"), engine.chat_prompt(said("the cat"))
    word = reference.token_to_id("▁")
    params = SamplingParams(max_new_tokens=3, temperature=100, ignore_eos=True, n=1500, seed=0)
    answers, completions = (result.candidates for result in engine.generate([prompt, prompt.token_ids], params))
    assert any(answer.token_ids[0] == word for answer in answers)
    for answer, completion in zip(answers, completions, strict=True):
        whole = reference.decode(answer.token_ids)
        if whole.lstrip().startswith("<think>"):
            thought, _, rest = whole.lstrip().removeprefix("<think>").partition("</think>")
            assert (answer.reasoning or "", answer.text) == (thought.strip(), rest.lstrip())
        else:
            assert answer.text == whole
        assert reference.decode(prompt.token_ids) + completion.text == reference.decode(
            prompt.token_ids + answer.token_ids
        )


def test_an_option_lets_a_message_spell_special_tokens(folder, engine):
    end, messages = trained("metaspace").token_to_id("<|im_end|>"), said("a<|im_end|>")
    allowing = Engine.from_pretrained(folder, special_tokens_in_messages=True)
    assert [each.chat_prompt(messages).token_ids.count(end) for each in (engine, allowing)] == [1, 2]
    with pytest.raises(RequestError, match="special_tokens_in_messages must be True or False"):
        Engine.from_pretrained(folder, special_tokens_in_messages="no")


@pytest.mark.parametrize(
    ("prompts", "advice"),
    [
        (pd.DataFrame({"text": ["a"]}), "the column"),
        ({"text": ["a"]}, "its values"),
        ({"a", "b"}, "no order"),
        (said("a"), "to chat"),
    ],
)
def test_a_collection_that_is_no_list_of_prompts_is_refused(engine, prompts, advice):
    for call in (engine.generate, engine.logits, lambda given: engine.score("a", given)):
        with pytest.raises(RequestError, match=advice):
            call(prompts)


def test_a_column_is_a_list_of_prompts(engine):
    table = pd.DataFrame({"text": ["a", "the cat"]})
    assert engine.generate(table["text"], SHORT) == engine.generate(["a", "the cat"], SHORT)
    with pytest.raises(RequestError, match="the column"):
        engine.generate_iter(table)


@pytest.mark.parametrize("unit", ["the cat ", " ", "<|im_end|>"])
def test_a_text_far_over_the_context_is_refused_unread(engine, unit):
    text = unit * (1_000_000 // len(unit))
    calls = [
        lambda: engine.generate(text),
        lambda: engine.stream(Prompt(text), SHORT),
        lambda: engine.logits(text),
        lambda: engine.score(text, "a"),
        lambda: engine.score("a", text),
        lambda: engine.chat(said(text)),
        lambda: engine.chat([{"role": text, "content": "a"}]),
        lambda: engine.chat(said(unit * 20) * 500),
    ]
    for call in calls:
        encoding = mock.patch.object(tokenizer_module, "_encoding", wraps=tokenizer_module._encoding)
        with encoding as encode, pytest.raises(TooLongError, match=r"characters.* holds 512"):
            call()
        assert sum(len(each.args[1]) for each in encode.call_args_list) < 40_000


def test_ids_far_over_the_context_are_refused_unread(engine):
    with pytest.raises(TooLongError, match="1000000000000 tokens"):
        engine.generate(range(10**12))


def dropping(normalizer):
    model = trained("byte_level")
    model.normalizer = normalizer
    return model


def fusing():
    return Tokenizer(models.BPE({"<unk>": 0, "a": 1}, [], unk_token="<unk>", fuse_unk=True))


MODELS = [*map(trained, KINDS), dropping(normalizers.Strip()), dropping(normalizers.Replace(Regex("é"), "")), fusing()]
TOKENIZERS = [tokenizer_module.Tokenizer({"tokenizer.json": model.to_str().encode()}) for model in MODELS]
RUNS = st.tuples(st.sampled_from(["a", " ", "é", "<|im_end|>", "\n"]), st.sampled_from([1, 30, 2500, 6000]))


@settings(max_examples=60)
@given(tokenizer=st.sampled_from(TOKENIZERS), runs=st.lists(RUNS, min_size=1, max_size=3))
def test_a_text_that_fits_is_never_refused(tokenizer, runs):
    text = "".join(unit * (count // len(unit) + 1) for unit, count in runs)
    ids = tokenizer.encode(text)
    assert tokenizer.within(len(ids)).encode(text) == ids


@pytest.mark.parametrize(("index", "text"), [(3, "a{}<s>"), (4, "a{}"), (6, "a{}a")])
def test_a_long_text_of_few_tokens_fits(index, text):
    assert len(TOKENIZERS[index].within(4).encode(text.format(" " * 20_000))) <= 3


def without_unknown():
    return Tokenizer(models.WordLevel({"a": 0} | {f"a{n}": n for n in range(1, 290)}, "<absent>"))


def panicking():
    """The pattern matches nothing at the start of a text, and the library loses its place."""
    model = json.loads(trained("byte_level").to_str())
    model["normalizer"] = {"type": "Replace", "pattern": {"Regex": "(?=b)"}, "content": "a"}
    return Tokenizer.from_str(json.dumps(model))


@pytest.mark.parametrize("make", [without_unknown, panicking])
def test_a_row_that_the_tokenizer_cannot_encode_fails_alone(folder, tmp_path, make):
    engine = with_tokenizer(folder, tmp_path, make())
    before, error, after = engine.generate_iter(["a", "b", "a"], SHORT)
    assert before == after and len(after.token_ids) == 3
    assert isinstance(error, RequestError) and "tokenizer cannot encode" in str(error)
    assert len(engine.score("a", "a")[0]) == 1


def test_a_tokenizer_far_smaller_than_the_vocabulary_is_named(folder, tmp_path):
    with pytest.warns(UserWarning, match="tokenizer has 4 tokens, but the model's vocabulary has 300"):
        with_tokenizer(folder, tmp_path, fusing())
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        Engine.from_pretrained(folder)
