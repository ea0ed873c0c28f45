import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_infer.processing.detokenizer import Detokenizer
from tests.generation.byte_tokenizers import ALPHABET, TOKENIZERS, VOCAB_SIZE

each_tokenizer = pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
texts = st.text(ALPHABET, max_size=12)
any_ids = st.lists(st.integers(0, VOCAB_SIZE + 2), max_size=4)


def one_by_one(tokenizer, prompt, token_ids):
    detokenizer = Detokenizer(tokenizer, prompt)
    return "".join(detokenizer.push([token]) for token in token_ids)


@each_tokenizer
@given(prompt=texts, text=texts, data=st.data())
def test_a_text_cut_anywhere_gives_its_whole_characters(tokenizer, prompt, text, data):
    prompt_ids, ids = tokenizer.encode("a" + prompt), tokenizer.encode_continuation(text)
    for _ in range(data.draw(st.integers(0, 2))):
        ids.insert(data.draw(st.integers(0, len(ids))), 1)  # A special token, even inside a character.
    assert one_by_one(tokenizer, prompt_ids, ids) == text
    for cut in range(len(ids) + 1):
        decodings = [tokenizer.decode(prompt_ids + ids[:end])[len(prompt) + 1 :] for end in range(cut + 1)]
        expected = max((each for each in (d.rstrip("\ufffd") for d in decodings) if text.startswith(each)), key=len)
        assert one_by_one(tokenizer, prompt_ids, ids[:cut]) == expected
        assert Detokenizer(tokenizer, prompt_ids).push(ids[:cut]) == expected


@each_tokenizer
@given(prompt=any_ids, parts=st.lists(any_ids | texts, max_size=6))
def test_grouping_does_not_change_the_text_of_any_tokens(tokenizer, prompt, parts):
    groups = [tokenizer.encode_continuation(part) if isinstance(part, str) else part for part in parts]
    ids = [token for group in groups for token in group]
    detokenizer = Detokenizer(tokenizer, prompt)
    expected = one_by_one(tokenizer, prompt, ids)
    assert "".join(detokenizer.push(group) for group in groups) == expected
    assert Detokenizer(tokenizer, prompt).push(ids) == expected


@given(ids=st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=30))
def test_bad_bytes_are_replaced_as_the_tokenizer_replaces_them(ids):
    tokenizer = TOKENIZERS["byte_level"]
    assert one_by_one(tokenizer, [], ids) == tokenizer.decode(ids).rstrip("\ufffd")


def test_a_bad_byte_spares_the_characters_before_it():
    tokenizer = TOKENIZERS["byte_fallback"]
    ids = [*tokenizer.encode_continuation("é日"), 3 + 0xFF, *tokenizer.encode_continuation("b")]
    assert Detokenizer(tokenizer, tokenizer.encode("a")).push(ids) == "é日\ufffdb"


@pytest.mark.parametrize("prompt", ["a", "a🙂", "a\ufffd", "a ", "a</s><s>"])
def test_the_first_space_is_kept_after_any_text(prompt):
    tokenizer = TOKENIZERS["byte_fallback"]
    assert one_by_one(tokenizer, [-1, *tokenizer.encode(prompt)], tokenizer.encode_continuation(" ab")) == " ab"


def test_a_copy_goes_its_own_way():
    tokenizer = TOKENIZERS["byte_fallback"]
    first, second = (tokenizer.encode_continuation(text) for text in "🙂🙃")
    original = Detokenizer(tokenizer, tokenizer.encode("a"))
    original.push(first[:-1])
    twin = copy.copy(original)
    assert (original.push(first[-1:]), twin.push(second[-1:])) == ("🙂", "🙃")
