"""What clients add to a request without meaning anything by it gives the answer of the plain request."""

import base64
import codecs
import json
from urllib.parse import quote
from urllib.request import DataHandler, Request

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_infer.serving.data_urls import read_data_url
from tests.support.server import CHAT, COMPLETIONS, MODEL, user

PLAIN = {COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": user("a")}}
SAMPLING = {"max_tokens": 4, "seed": 1, "top_k": 40, "return_token_ids": True}

ADDITIONS = {
    "OpenAI's defaults": {"tools": [], "tool_choice": "none", "logit_bias": {}, "response_format": {"type": "text"}}
    | {"suffix": "", "user": "me", "store": False, "echo": False, "logprobs": False, "top_logprobs": 0, "best_of": 1},
    "nulls": dict.fromkeys(["n", "stop", "stream_options", "tools", "logprobs", "guided_json", "temperature"]),
    "nulls within": {"response_format": {"type": "text", "json_schema": None}, "stream_options": {"other": None}},
    "whole numbers with a point": {"max_tokens": 4.0, "seed": 1.0, "top_k": 40.0, "n": 1.0},
    "the other empty container": {"logit_bias": [], "tools": {}, "modalities": []},
    "an empty stop string": {"stop": ""},
    "one in a list": {"stop": ["", "never said"]},
    "vLLM's defaults": {"length_penalty": 1.0, "use_beam_search": False, "skip_special_tokens": True, "priority": 0}
    | {"include_stop_str_in_output": False, "add_generation_prompt": True, "continue_final_message": False}
    | {"chat_template_kwargs": {}, "bad_words": [], "request_id": "7", "spaces_between_special_tokens": True},
    "llama.cpp's defaults": {"cache_prompt": True, "typical_p": 1.0, "mirostat": 0, "repeat_penalty": 1.0},
    "a front end's notes": {"chat_id": "c", "session_id": "s", "keep_alive": "5m"},
}


def choices(server, path, body):
    status, reply = server.ask(path, SAMPLING | body if isinstance(body, dict) else body)
    assert status == 200, reply
    return json.loads(reply)["choices"]


@pytest.mark.parametrize("name", ADDITIONS)
def test_fields_that_ask_for_nothing(server, name):
    for path, body in PLAIN.items():
        assert choices(server, path, body | ADDITIONS[name]) == choices(server, path, body)


def test_fields_whose_meaning_depends_on_the_endpoint(server):
    for path, more, same in (
        (COMPLETIONS, {"add_special_tokens": True}, {}),
        (CHAT, {"add_special_tokens": False}, {}),
        (COMPLETIONS, {"logprobs": True}, {"logprobs": 1}),
    ):
        assert choices(server, path, PLAIN[path] | more) == choices(server, path, PLAIN[path] | same)


def test_a_body_from_a_file_with_a_byte_order_mark(server):
    body = json.dumps({"model": MODEL} | SAMPLING | PLAIN[CHAT]).encode()
    assert choices(server, CHAT, codecs.BOM_UTF8 + body) == choices(server, CHAT, body)


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("b", dict.fromkeys(["refusal", "annotations", "audio", "function_call", "tool_calls", "parsed", "name"])),
        ("b", {"tool_calls": [], "reasoning_content": "", "function_call": {}, "prefix": False}),
        ("b", {"provider_specific_fields": {"refusal": None}}),  # LiteLLM's.
        ("b", {"annotations": [{"type": "url_citation"}], "id": "m1", "type": "text"}),
        ("b", {"content": [{"type": "text", "text": "b", "cache_control": {"type": "ephemeral"}}]}),
        ("", {"content": None}),
        ("", {"content": []}),
    ],
    ids=str,
)
def test_an_answer_that_is_sent_back(server, content, keys):
    plain = {"role": "assistant", "content": content}
    bodies = [{"messages": [*user("a"), each, *user("c")], "logprobs": True} for each in (plain, plain | keys)]
    assert choices(server, CHAT, bodies[1]) == choices(server, CHAT, bodies[0])


BASE64_SPELLINGS = [
    lambda text: text.rstrip("="),
    lambda text: f" {text}\n",
    lambda text: "\r\n".join(text[start : start + 7] for start in range(0, len(text), 7)),
    lambda text: quote(text, safe=""),
    lambda text: text.replace("+", "-").replace("/", "_"),
    lambda text: text + "#fragment",
]
HEADERS = ["data:;base64,", " DATA:image/png; BASE64 ,", f"data:image/jpg;name={'a' * 300}.jpg;charset=utf-8;base64,"]


@given(st.binary(max_size=60), st.sampled_from(HEADERS), st.sampled_from(BASE64_SPELLINGS))
def test_every_spelling_of_a_data_url_is_the_same_file(file, header, spell):
    assert read_data_url(header + spell(base64.b64encode(file).decode()), "url") == file


@pytest.mark.parametrize("shift", range(3))
def test_a_long_data_url_of_escapes_is_read_as_urllib_reads_it(shift):
    url = "data:image/png," + "a" * shift + quote(bytes(range(128, 256)) * 400)
    assert read_data_url(url, "url") == DataHandler().data_open(Request(url)).read()
