"""An encoder-decoder behind the server."""

import pytest

from paddle_infer import Engine, SamplingParams
from tests.support.server import COMPLETIONS, MODEL, LocalServer, assert_error, data_url, user
from tests.support.vision import random_image

TEXT = "is the cat on a mat?"
SHORT = SamplingParams(max_new_tokens=6)
ASKED = {"model": MODEL, "temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def engine(tiny_t5):
    return Engine.from_pretrained(tiny_t5[0], "float32", "cpu")


def test_completions_and_chats(engine, client):
    (expected,) = engine.generate(TEXT, SHORT)
    answer = client.completions.create(prompt=TEXT, **ASKED)
    assert (answer.choices[0].text, answer.usage.prompt_tokens) == (expected.text, expected.prompt_tokens)
    chunks = client.chat.completions.create(messages=user(TEXT), stream=True, **ASKED)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text


def test_offsets_leave_out_the_space_that_opens_an_answer(client, tiny_t5):
    bias = {tiny_t5[2].convert_tokens_to_ids("▁yes"): 100}
    (choice,) = client.completions.create(prompt=TEXT, logprobs=0, logit_bias=bias, **ASKED).choices
    assert choice.text == " ".join(["yes"] * 6)
    assert [offset - len(TEXT) for offset in choice.logprobs.text_offset] == [0, 3, 7, 11, 15, 19]


def test_the_prompt_takes_none_of_the_answers_context(server):
    body = {"prompt": [5] * 100, "temperature": 0, "logit_bias": {"1": 100}}
    assert server.ask(COMPLETIONS, body | {"max_tokens": 2048})[0] == 200
    assert_error(server.ask(COMPLETIONS, body | {"max_tokens": 2049}), 400, code="context_length_exceeded")
    assert_error(server.ask(COMPLETIONS, body | {"echo": True, "logprobs": 1}), 400, "encoder", param="echo")


def test_blip2_answers_about_an_image(tiny_blip2_t5):
    engine, image = Engine.from_pretrained(tiny_blip2_t5[0], "float32", "cpu"), random_image(0)
    (expected,) = engine.generate([engine.caption_prompt(image, TEXT)], SHORT)
    parts = [{"type": "image_url", "image_url": {"url": data_url(image)}}, {"type": "text", "text": TEXT}]
    with LocalServer(engine) as server, server.client() as client:
        assert client.chat.completions.create(messages=user(parts), **ASKED).choices[0].message.content == expected.text
