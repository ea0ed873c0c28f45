import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer.generation.continuation import Continuation
from paddle_infer.processing.detokenizer import Detokenizer
from tests.generation.byte_tokenizers import ALPHABET, TOKENIZERS, VOCAB_SIZE
from tests.generation.goals import goal_of

each_tokenizer = pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)


def feed(tokenizer, ids, streamed=True, **params):
    """The result, and the settled text after each token."""
    prompt = tokenizer.encode("ab")
    goal = goal_of(VOCAB_SIZE, [2], prompt, streamed, max_new_tokens=len(ids), **params)
    continuation, settled = Continuation(goal, Detokenizer(tokenizer, prompt)), []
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
