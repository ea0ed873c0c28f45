import copy
from unittest import mock

import pytest
from hypothesis import example, given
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


def token_of(tokenizer, byte):
    if byte < 0x80:
        return tokenizer.encode_continuation(chr(byte))[0]
    return next(token for token in range(VOCAB_SIZE) if tokenizer.split_bytes(token) == bytes([byte]))


BYTES = st.lists(st.sampled_from(b"ab\x80\x9f\xa0\xbd\xbf\xc0\xc3\xe0\xed\xef\xf0\xf4\xff"), max_size=8).map(bytes)
ENDINGS = [bytes([first, *[0x80] * more]) for first in (0x80, 0x90, 0xA0) for more in range(3)]


@given(ids=st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=30))
def test_bad_bytes_are_replaced_as_the_tokenizer_replaces_them(ids):
    tokenizer = TOKENIZERS["byte_level"]
    detokenizer = Detokenizer(tokenizer, [])
    assert detokenizer.push(ids) + detokenizer.flush() == tokenizer.decode(ids)


@given(data=BYTES)
@example(data=b"a\xed\xa0")
@example(data=b"\xf0\x9f\xf0\x9f")
def test_only_what_can_still_become_a_character_is_held_back(data):
    tokenizer, text = TOKENIZERS["byte_level"], data.decode(errors="replace")
    unfinished = any(
        len((data + ending).decode(errors="ignore")) > len(data.decode(errors="ignore")) for ending in ENDINGS
    )
    assert one_by_one(tokenizer, [], [token_of(tokenizer, byte) for byte in data]) == (
        text[:-1] if unfinished else text
    )


@each_tokenizer
@pytest.mark.parametrize("text", ["\ufffd", "a\ufffd", "\ufffd\ufffd b\ufffd"])
def test_a_real_replacement_character_is_text(tokenizer, text):
    assert one_by_one(tokenizer, tokenizer.encode("a\ufffd"), tokenizer.encode_continuation(text)) == text


@each_tokenizer
@given(text=texts, data=st.data())
def test_a_prompt_may_end_within_a_character(tokenizer, text, data):
    ids = tokenizer.encode("b" + text)
    cut = data.draw(st.integers(1, len(ids)))
    assert one_by_one(tokenizer, [], ids[:cut]) + one_by_one(tokenizer, ids[:cut], ids[cut:]) == "b" + text


@each_tokenizer
def test_a_character_that_the_prompt_leaves_broken_shows_only_in_an_echo(tokenizer):
    prompt, ids = [*tokenizer.encode("a"), token_of(tokenizer, 0xF0)], tokenizer.encode_continuation(" ab")
    assert Detokenizer(tokenizer, prompt).push(ids) == " ab"
    assert "a" + Detokenizer(tokenizer, prompt, echoed=True).push(ids) == tokenizer.decode(prompt + ids)


@each_tokenizer
@pytest.mark.parametrize("byte", [0x80, 0xF0, None])
def test_a_run_of_tokens_without_text_takes_linear_work(tokenizer, byte):
    run = [1 if byte is None else token_of(tokenizer, byte)] * 2000
    with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        text = one_by_one(tokenizer, [], run + tokenizer.encode_continuation("b"))
    assert text == "\ufffd" * (2000 if byte else 0) + "b"
    assert sum(len(call.args[0]) for call in decode.call_args_list) < 2 * len(run)


def test_a_bad_byte_spares_the_characters_before_it():
    tokenizer = TOKENIZERS["byte_fallback"]
    ids = [*tokenizer.encode_continuation("é日"), 3 + 0xFF, *tokenizer.encode_continuation("b")]
    assert Detokenizer(tokenizer, tokenizer.encode("a")).push(ids) == "é日\ufffdb"


@pytest.mark.parametrize("prompt", ["a", "a🙂", "a\ufffd", "a ", "a</s><s>", "a" + "<s>" * 20])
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
