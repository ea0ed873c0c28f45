"""The server as the `vllm-server` backend of PaddleOCR's pipeline."""

import base64
import io
import json
import re
import threading
from unittest import mock

import pytest
from PIL import Image

from paddle_infer import Engine
from paddle_infer.errors import NumericalError
from paddle_infer.processing.patching import PatchImage
from paddle_infer.serving.paddleocr import model_names
from tests.support.paddleocr import reference_inputs
from tests.support.paddleocr_wire import HEADERS, NAMES, TASKS, region, region_request, save_brief_reader
from tests.support.server import CHAT, COMPLETIONS, MODEL, Brake, LocalServer, assert_error, reply_on, user

CACHE_BYTES = 16_384 * 512  # One context, which is four requests at their full length.


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    return folder, *save_brief_reader(folder)


@pytest.fixture(scope="module")
def ocr(reader):
    with LocalServer(Engine.from_pretrained(reader[0], "float32", cache_bytes=CACHE_BYTES)) as server:
        yield server


def image_url(body):
    return body["messages"][0]["content"][0]["image_url"]


def file_of(body):
    return base64.b64decode(image_url(body)["url"].partition(",")[2])


def answer_of(reply):
    """Its text, and the length of its prompt."""
    assert reply[0] == 200, reply
    answer = json.loads(reply[1])
    assert answer["choices"][0]["finish_reason"] == "stop"
    return answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]


def expected_answer(reader, body):
    _, model, processor = reader
    messages = user([{"type": "image"}, body["messages"][0]["content"][1]])
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    limits = body["mm_processor_kwargs"]
    size = {"shortest_edge": limits["min_pixels"], "longest_edge": limits["max_pixels"]}
    inputs = reference_inputs(processor, prompt, [Image.open(io.BytesIO(file_of(body)))], size=size)
    length = inputs["input_ids"].shape[1]
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=4)[0, length:]
    return processor.tokenizer.decode(tokens, skip_special_tokens=body["skip_special_tokens"]), length


def test_200_regions_at_once_are_all_answered_and_each_is_decoded_near_its_turn(reader, ocr):
    sizes = [(300, 20), (90, 130), (500, 240), (31, 400), (700, 60), (12, 9), (336, 336)]
    bodies = [region_request(region(at, *sizes[at % 7]), TASKS[at % 6], NAMES[at // 70]) for at in range(200)]
    decode, threads, open_at_decode = PatchImage.decode, set(), []

    def noting_decode(image):
        threads.add(threading.current_thread().name)
        open_at_decode.append(ocr.service._in_flight)
        return decode(image)

    assert ocr.service.core.cache_tokens < 5 * 4096
    with mock.patch.object(PatchImage, "decode", noting_decode), Brake(ocr.engine) as brake:
        connections = [ocr.start(CHAT, body, headers=HEADERS) for body in bodies]
        ocr.wait_for_submissions(200)
        brake.allow()
        answers = [answer_of(reply_on(connection)) for connection in connections]
    assert len(open_at_decode) == 200 and threads == {"decode_0"}
    assert open_at_decode[-1] < 64  # The last image waited as a file until most requests had their answers.
    for body, (text, _) in zip(bodies, answers, strict=True):
        location = "" if body["skip_special_tokens"] else r"<\|LOC_\w+\|>"
        assert re.fullmatch(rf"<(.cel|nl)>[a-z]{location}[a-z]", text)
    assert len({text for text, _ in answers[::19]}) > 5
    assert answers[::19] == [expected_answer(reader, body) for body in bodies[::19]]


def test_a_request_sets_its_own_pixel_limits(reader, ocr):
    body = region_request(region(0, 400, 300))
    lengths = set()
    for low, high in [(784, 20_000), (784, 1_003_520), (200_000, 1_003_520)]:
        body["mm_processor_kwargs"] = {"min_pixels": low, "max_pixels": high}
        as_floats = {"mm_processor_kwargs": {"min_pixels": float(low), "max_pixels": float(high)}}
        answer = answer_of(ocr.ask(CHAT, body | as_floats))
        assert answer == expected_answer(reader, body)
        lengths.add(answer[1])
    assert len(lengths) == 3


@pytest.mark.parametrize("nothing", [None, {}, [], {"min_pixels": None}])
def test_without_limits_the_checkpoints_apply(reader, ocr, nothing):
    body = region_request(region(1, 400, 300))
    size = reader[2].image_processor.size
    body["mm_processor_kwargs"] = {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
    assert answer_of(ocr.ask(CHAT, body | {"mm_processor_kwargs": nothing})) == expected_answer(reader, body)


@pytest.mark.parametrize(
    ("limits", "key"),
    [
        ({"max_pixels": 10**12}, "max_pixels"),
        ({"max_pixels": 0}, "max_pixels"),
        ({"max_pixels": "1003520"}, "max_pixels"),
        ({"min_pixels": True}, "min_pixels"),
        ({"min_pixels": 20_000, "max_pixels": 10_000}, "min_pixels"),
        ({"fps": 2}, "fps"),
    ],
)
def test_a_bad_limit_is_refused_by_name(ocr, limits, key):
    body = region_request(region(0, 60, 60)) | {"mm_processor_kwargs": limits}
    assert_error(ocr.ask(CHAT, body), 400, key, param=f"mm_processor_kwargs.{key}")


def test_another_model_refuses_the_limits_and_the_names(server):
    limits = {"mm_processor_kwargs": {"max_pixels": 1_003_520}}
    assert_error(server.ask(CHAT, {"messages": user("Hi")} | limits), 400, "any size", param="mm_processor_kwargs")
    assert_error(server.ask(COMPLETIONS, {"prompt": "Hi"} | limits), 400, "chat", param="mm_processor_kwargs")
    assert_error(server.ask(CHAT, {"messages": user("Hi"), "model": NAMES[0]}), 404, code="model_not_found")


def test_the_pipelines_names_are_listed_unless_the_server_has_one_of_them(ocr):
    with ocr.client() as client:
        assert [model.id for model in client.models.list()] == [MODEL, *NAMES]
        assert client.models.retrieve(NAMES[1]).id == NAMES[1]
    assert_error(ocr.ask(CHAT, region_request(region(0, 60, 60), model="PP-DocBee-2B")), 404, MODEL)
    assert model_names(NAMES[1]) == (NAMES[1],)


def test_bad_pixels_behind_a_good_header_cost_only_their_own_request(reader, ocr):
    good, bad = (region_request(region(seed, 600, 200)) for seed in (300, 301))
    image_url(bad)["url"] = "data:image/jpeg;base64," + base64.b64encode(file_of(bad)[:-900]).decode()
    refused, answered = ocr.start(CHAT, bad), ocr.start(CHAT, good)
    assert_error(reply_on(refused), 400, "cut off or damaged", code="invalid_image")
    assert answer_of(reply_on(answered)) == expected_answer(reader, good)


@pytest.mark.parametrize("fails", [False, True])
def test_a_long_wait_is_bridged_with_spaces(reader, ocr, monkeypatch, fails):
    assert ocr.service.heartbeat_seconds < 600
    monkeypatch.setattr(ocr.service, "heartbeat_seconds", 0.01)
    if fails:
        monkeypatch.setattr("paddle_infer.serving.answers.Answer.whole", mock.Mock(side_effect=NumericalError("NaN.")))
    body, failures = region_request(region(2, 60, 60)), ocr.metric("requests_total", status="500")
    with Brake(ocr.engine) as brake:
        connection = ocr.start(CHAT, body)
        response = connection.getresponse()
        assert response.read(3) == b"   "
        brake.allow()
        reply = response.status, response.read()
        connection.close()
    if fails:
        assert_error(reply, 200, code="non_finite_logits")
    else:
        assert answer_of(reply) == expected_answer(reader, body)
    ocr.wait_until_idle()
    assert ocr.metric("requests_total", status="500") == failures + fails
