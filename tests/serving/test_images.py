"""Images in chats: only as data URLs."""

import json
import socket
import threading
from functools import partial
from unittest import mock

import pytest
from PIL import Image
from scipy.special import log_softmax

from paddle_infer import Engine
from tests.support.server import CHAT, MODEL, PATIENCE, LocalServer, assert_error, data_url, user, wait_for
from tests.support.vision import build, random_image, reference_image_logits, reference_inputs


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    model, processor = build("idefics3", folder)
    with LocalServer(Engine.from_pretrained(folder, "float32"), max_images=2, max_image_pixels=600_000) as server:
        yield server, model, processor


def image_part(url, **others):
    return {"type": "image_url", "image_url": {"url": url, **others}}


def test_answers_about_images_are_the_oracles(vision):
    server, model, processor = vision
    images, question = [random_image(0), random_image(1, 20, 70)], {"type": "text", "text": "What is in the two?"}
    with server.client() as client:
        ask = partial(
            client.chat.completions.create,
            model=MODEL,
            messages=user([image_part(data_url(images[0])), question, image_part(data_url(images[1], "BMP"))]),
            temperature=0,
            max_tokens=6,
            logprobs=True,
            extra_body={"return_token_ids": True, "ignore_eos": True},
        )
        answer, events = ask(), list(ask(stream=True))
    text = processor.apply_chat_template(
        user([{"type": "image"}, question, {"type": "image"}]), add_generation_prompt=True
    )
    inputs = dict(processor(text=text, images=[images], return_tensors="pt", add_special_tokens=False))
    (choice,), length = answer.choices, inputs["input_ids"].shape[1]
    rows = log_softmax(reference_image_logits(model, inputs, choice.token_ids[:-1])[length - 1 :], -1)
    assert (answer.usage.prompt_tokens, choice.token_ids) == (length, rows.argmax(-1).tolist())
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(rows.max(-1), abs=1e-4)
    assert "".join(event.choices[0].delta.content or "" for event in events) == choice.message.content


@pytest.mark.parametrize(
    ("family", "prompt"),
    [
        ("paligemma", "{}"),
        ("blip-2", "Question: {} Answer:"),
        ("idefics", "User:<image>{}<end_of_utterance>\nAssistant:"),
    ],
)
def test_a_model_with_no_template_answers_one_question_about_one_image(tmp_path, family, prompt):
    model, processor = build(family, tmp_path)
    image, question = random_image(0), "what is it?"
    messages = user([image_part(data_url(image)), {"type": "text", "text": question}])
    body = {"messages": messages, "temperature": 0, "max_tokens": 4, "return_token_ids": True, "logprobs": True}
    with LocalServer(Engine.from_pretrained(tmp_path, "float32")) as server:
        answer = json.loads(server.ask(CHAT, body | {"ignore_eos": True})[1])
        for others in (user(question), [{"role": "system", "content": "a"}, *messages]):
            assert_error(server.ask(CHAT, {"messages": others}), 400, "one user message", param="messages")
    inputs, (choice,) = reference_inputs(processor, prompt.format(question), [image]), answer["choices"]
    rows = log_softmax(reference_image_logits(model, inputs, choice["token_ids"][:-1])[-4:], -1)
    assert choice["token_ids"] == rows.argmax(-1).tolist()
    assert [each["logprob"] for each in choice["logprobs"]["content"]] == pytest.approx(rows.max(-1), abs=1e-4)


def test_low_detail_is_a_smaller_image(vision):
    large, small = random_image(2, 1024, 512), random_image(2, 1024, 512)
    small.thumbnail((512, 512))
    parts = image_part(data_url(large, "BMP"), detail="low"), image_part(data_url(small, "BMP"), detail="high")
    with vision[0].client() as client:
        ask = partial(client.chat.completions.create, model=MODEL, max_tokens=2, seed=1, logprobs=True)
        low, scaled = (ask(messages=user([part])).choices for part in parts)
    assert low == scaled


def test_a_client_that_leaves_stops_the_encoding_of_its_images(tmp_path):
    build("idefics3", tmp_path)
    engine, left, tiles = Engine.from_pretrained(tmp_path, "float32", max_tiles=1), threading.Event(), []
    encode_tile = engine._runner.encode_tile

    def held(tile):
        tiles.append(tile)
        assert left.wait(PATIENCE)
        return encode_tile(tile)

    parts = [image_part(data_url(random_image(seed))) for seed in range(10, 17)]
    with LocalServer(engine) as server, mock.patch.object(engine._runner, "encode_tile", held):
        leaving = server.start(CHAT, {"messages": user(parts), "max_tokens": 1})
        wait_for(lambda: tiles)
        leaving.close()
        wait_for(lambda: server.service.thread._departures)
        left.set()
        server.wait_until_idle()
        assert len(tiles) == 1
        assert server.ask(CHAT, {"messages": user(parts[:1]), "max_tokens": 1})[0] == 200


def test_no_url_is_fetched_and_no_file_opened(vision, tmp_path):
    server, file = vision[0], tmp_path / "private.png"
    random_image(3).save(file)
    tiles = server.engine.info.tiles_encoded
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for place in (str(file), file.as_uri(), f"http://127.0.0.1:{bait.getsockname()[1]}/a.png", f"data:,{file}"):
            for part in (
                image_part(place),
                {"type": "image_url", "image_url": place},
                {"type": "image_url", "image": place},
                *({"type": "image", key: place} for key in ("image", "url", "path")),
            ):
                assert_error(server.ask(CHAT, {"messages": user([part])}), 400, "messages[0].content[0]")
            assert_error(server.ask(CHAT, {"messages": [user("a")[0] | {"images": [place]}]}), 400, "images")
            smuggled = {"type": "text", "text": "<image>", "image": place}
            assert server.ask(CHAT, {"messages": user([smuggled]), "max_tokens": 1})[0] == 200
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
    assert server.engine.info.tiles_encoded == tiles


def test_bad_images_and_too_many_are_refused(vision, server):
    good = data_url(random_image(4))
    for parts, words in (
        ([image_part(good)] * 3, "--max-images"),
        ([image_part(data_url(Image.new("1", (1000, 601))))], "--max-image-pixels"),
        ([image_part(good + "é")], "base64"),
        ([image_part(good.replace(",", ",b'") + "'")], "not valid base64"),
        ([image_part(good.replace(";base64", ""))], "data:image/png;base64,"),
        ([image_part("data:image/png;base64,")], "damaged"),
        ([image_part(good, detail="fine")], "detail"),
    ):
        assert_error(vision[0].ask(CHAT, {"messages": user(parts)}), 400, words)
    behind_its_header = [image_part(good[: good.index(",") + 201])]
    assert_error(vision[0].ask(CHAT, {"messages": user(behind_its_header)}), 400, "cut off", code="invalid_image")
    assert_error(server.ask(CHAT, {"messages": user([image_part(good)])}), 400, "takes no images")
