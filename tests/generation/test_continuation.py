import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer.generation.continuation import Continuation
from paddle_infer.processing.detokenizer import Detokenizer
from tests.generation.byte_tokenizers import ALPHABET, TOKENIZERS, VOCAB_SIZE
from tests.generation.resolving import resolve

each_tokenizer = pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)


def feed(tokenizer, ids, streamed=True, **params):
    """The result, and the settled text after each token."""
    prompt = tokenizer.encode("ab")
    resolved = resolve(VOCAB_SIZE, [2], prompt, streamed, max_new_tokens=len(ids), **params)
    continuation, settled = Continuation(resolved, Detokenizer(tokenizer, prompt)), []
    while not continuation.finish_reason:
        continuation.append(ids[len(settled)], None)
        settled.append(continuation.settled_text())
    return continuation.result(), settled


@each_tokenizer
@settings(max_examples=250)
@given(text=st.text(ALPHABET, min_size=1, max_size=16), data=st.data())
def test_no_part_of_a_stop_string_or_a_character_is_ever_settled(tokenizer, text, data):
    inside = st.builds(lambda at, size: text[at : at + size], st.integers(0, len(text) - 1), st.integers(1, 4))
    stops = data.draw(st.lists(inside | inside.map(lambda part: part + "b"), max_size=3))
    ids = tokenizer.encode_continuation(text)
    result, settled = feed(tokenizer, ids, stop=stops)

    expected = (text, ids, "length")
    for count in range(len(ids), 0, -1):
        so_far = tokenizer.decode(tokenizer.encode("ab") + ids[:count])[2:]
        if starts := [so_far.index(stop) for stop in stops if stop in so_far]:
            expected = (text[: min(starts)], ids[:count], "stop")
    assert (result.text, result.token_ids, result.finish_reason) == expected
    assert all(later.startswith(earlier) for earlier, later in zip(settled, [*settled[1:], result.text], strict=True))
    assert settled[-1] == result.text
    assert feed(tokenizer, ids, streamed=False, stop=stops)[0] == result


@each_tokenizer
def test_held_text_is_released_once_it_cannot_be_a_stop_string(tokenizer):
    ids = [token for character in "b\n\nb\nb" for token in tokenizer.encode_continuation(character)]
    assert feed(tokenizer, ids, stop="\n\n\n")[1] == ["b", "b", "b", "b\n\nb", "b\n\nb", "b\n\nb\nb"]


@each_tokenizer
def test_a_stop_string_counts_from_the_minimum_length(tokenizer):
    ids = [token for character in "b\nb\nbb" for token in tokenizer.encode_continuation(character)]
    result, _ = feed(tokenizer, ids, stop="\n", min_new_tokens=4)
    assert (result.text, result.token_ids, result.finish_reason) == ("b\nb", ids[:4], "stop")


@each_tokenizer
@pytest.mark.parametrize("streamed", [False, True])
def test_a_stop_token_is_in_the_ids_but_not_in_the_text(tokenizer, streamed):
    (b,), (newline,) = map(tokenizer.encode_continuation, "b\n")
    result, _ = feed(tokenizer, [b, newline, b], streamed, stop_token_ids=[newline])
    assert (result.text, result.token_ids, result.finish_reason) == ("b", [b, newline], "stop")


@each_tokenizer
@given(data=st.data(), pieces=st.lists(st.sampled_from(["a", "b", "é", "<s>", "<unk>"]), min_size=1, max_size=8))
def test_a_stop_string_may_spell_special_tokens(tokenizer, data, pieces):
    start = data.draw(st.integers(0, len(pieces) - 1))
    stop = "".join(pieces[start : start + data.draw(st.integers(0, 2))]) + data.draw(st.sampled_from(["<s>", "<s>b"]))
    each_ids = [tokenizer.encode_continuation(piece) for piece in pieces]
    result, settled = feed(tokenizer, [token for ids in each_ids for token in ids], stop=stop)

    before, found, _ = "".join(pieces).partition(stop)
    count = next((n for n in range(len(pieces)) if stop in "".join(pieces[:n])), len(pieces))
    assert result.text == before.replace("<s>", "").replace("<unk>", "")
    assert (len(result.token_ids), result.finish_reason) == (
        sum(map(len, each_ids[:count])),
        "stop" if found else "length",
    )
    assert all(result.text.startswith(text) for text in settled)


@each_tokenizer
@pytest.mark.parametrize(("stop", "text", "tokens"), [("b</s>", "b", 4), ("bb", "", 3), ("s", "bb", 4), (">", "bb", 4)])
def test_stop_strings_beside_special_tokens(tokenizer, stop, text, tokens):
    (b,) = tokenizer.encode_continuation("b")
    result, settled = feed(tokenizer, [b, 1, b, 2, b], stop=stop)
    assert (result.text, len(result.token_ids)) == (text, tokens)
    assert all(text.startswith(each) for each in settled)


@each_tokenizer
def test_a_stop_string_may_end_in_a_replacement_character(tokenizer):
    ids = tokenizer.encode_continuation("b\ufffd")
    result, _ = feed(tokenizer, ids * 2, stop="\ufffd")
    assert (result.text, result.token_ids) == ("b", ids)
