"""Each limit and each error, and bodies made at random."""

import copy
import json
import random

import openai
import pytest

from paddle_infer import Engine
from tests.support.server import CHAT, COMPLETIONS, MODEL, Brake, LocalServer, assert_error, events_of, reply_on, user

GOOD = {COMPLETIONS: {"prompt": "a", "max_tokens": 2}, CHAT: {"messages": user("a"), "max_tokens": 2}}
TOOL = {"type": "function", "function": {"name": "f"}}

BAD_FIELDS = [
    (COMPLETIONS, {"model": None}, "model"),
    *((COMPLETIONS, {"prompt": bad}, "prompt") for bad in (None, "", [], [[]], 5, [275], [-1], [1, "a"], [True], {})),
    (COMPLETIONS, {"prompt": ["a"] * 65}, "prompt"),
    (COMPLETIONS, {"prompt": [[[1]]]}, "prompt"),
    *((COMPLETIONS, {"max_tokens": bad}, "max_tokens") for bad in (-1, 1.5, "2", True)),
    *((COMPLETIONS, {name: 17}, name) for name in ("n", "best_of", "num_beams")),
    *((COMPLETIONS, {name: 2.1}, name) for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty")),
    (COMPLETIONS, {"n": 3, "best_of": 2}, "best_of"),
    (COMPLETIONS, {"best_of": 2, "stream": True}, "best_of"),
    (COMPLETIONS, {"num_beams": 2, "stream": True}, "num_beams"),
    (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    (COMPLETIONS, {"logprobs": 20, "n": 16, "prompt": ["a"] * 30, "max_tokens": 500}, "logprobs"),
    (COMPLETIONS, {"seed": 2**64}, "seed"),
    (COMPLETIONS, {"min_tokens": 3}, "min_tokens"),
    (COMPLETIONS, {"stop": ["a"] * 17}, "stop"),
    (COMPLETIONS, {"stop": "a" * 129}, "stop.0"),
    (COMPLETIONS, {"stream_options": {"usage": True}}, "stream_options.usage"),
    (COMPLETIONS, {"suffix": "z"}, "suffix"),
    (COMPLETIONS, {"logit_bias": {"5": 101}}, "logit_bias.5"),
    (COMPLETIONS, {"logit_bias": {"a": 1}}, "logit_bias.a.[key]"),
    (COMPLETIONS, {"logit_bias": {"275": 1}}, "logit_bias"),
    (COMPLETIONS, {"guided_regex": "("}, "guided_regex"),
    (COMPLETIONS, {"choices": []}, "choices"),
    (COMPLETIONS, {"grammar": "start: missing"}, "grammar"),
    (COMPLETIONS, {"json_schema": "{"}, "json_schema"),
    (COMPLETIONS, {"regex": "a", "response_format": {"type": "json_object"}}, "response_format"),
    (COMPLETIONS, {"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
    (COMPLETIONS, {"tools": [TOOL]}, "tools"),
    (COMPLETIONS, {"add_special_tokens": False}, "add_special_tokens"),
    (COMPLETIONS, {"repeat_penalty": 1.1}, "repeat_penalty"),
    (CHAT, {"add_special_tokens": True}, "add_special_tokens"),
    (CHAT, {"continue_final_message": True}, "continue_final_message"),
    *((CHAT, {"chat_template_kwargs": bad}, "chat_template_kwargs") for bad in (5, {"messages": []})),
    (CHAT, {"web_search_options": {}}, "web_search_options"),
    (CHAT, {"messages": [{"role": "assistant", "content": None, "refusal": "No."}]}, "messages[0].refusal"),
    (CHAT, {"messages": [{"role": "assistant", "content": "a", "prefix": True}]}, "messages[0].prefix"),
    (CHAT, {"echo": True}, "echo"),
    *((CHAT, {"tools": bad}, "tools") for bad in (5, [5], [TOOL] * 2, [TOOL] * 129, [{"type": "custom"}])),
    (CHAT, {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
    (CHAT, {"functions": [TOOL["function"]]}, "functions"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"response_format": "json"}, "response_format"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    (CHAT, {"response_format": {"type": "text", "json_schema": {}}}, "response_format.json_schema"),
    (  # The schema itself where its wrapper belongs.
        CHAT,
        {"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}},
        "response_format.json_schema.type",
    ),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_completion_tokens": 3}, "max_tokens"),
    *((CHAT, {"messages": bad}, "messages") for bad in (None, [], "a")),
    (CHAT, {"messages": ["a"]}, "messages[0]"),
    (CHAT, {"messages": [{"role": "function", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user", "content": "a", "tool_calls": [TOOL]}]}, "messages[0].tool_calls"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "messages[0].tool_calls[0]"),
    *((CHAT, {"messages": user(bad)}, "messages[0].content") for bad in (None, [], 5)),
    (CHAT, {"messages": user([{"type": "input_audio"}])}, "messages[0].content[0]"),
]


def test_a_bad_field_is_refused_by_name(server):
    for path, fields, param in BAD_FIELDS:
        assert_error(server.ask(path, GOOD[path] | fields), 400, param=param, type="invalid_request_error")


def test_what_does_not_fit_the_context_is_not_cut_short(server):
    assert server.ask(COMPLETIONS, {"prompt": [5] * 510, "max_tokens": 2})[0] == 200
    for fields, words in (
        ({"prompt": [5] * 510, "max_tokens": 3}, "510 tokens and 3 more"),
        ({"prompt": [5] * 512}, "holds 512"),
        ({"prompt": ["a", [5] * 513]}, "Prompt 1: The prompt has 513"),
        ({"prompt": "?" * 600}, "600 tokens"),
        ({"prompt": "?" * 40_000}, "40000 characters"),
    ):
        assert_error(server.ask(COMPLETIONS, fields), 400, words, code="context_length_exceeded")
    assert_error(server.ask(CHAT, {"messages": user("?") * 9000}), 400, "holds 512", code="context_length_exceeded")


def test_a_small_cache_limits_a_request_as_the_context_does(folder, engine):
    with LocalServer(Engine.from_pretrained(folder, "float32", cache_bytes=2 * engine._runner.block_bytes)) as server:
        assert_error(server.ask(COMPLETIONS, {"prompt": "a", "max_tokens": 64}), 400, "cache holds 64")
        reply = server.ask(CHAT, {"messages": user("a"), "ignore_eos": True})
        assert json.loads(reply[1])["usage"]["total_tokens"] == 64


def test_a_body_must_be_plain_json(server):
    values = (b"NaN", b"-Infinity", b'"\\ud800"', b'"\xff"', b"[" * 50_000, b"[" * 500 + b"]" * 500, b"9" * 5000)
    for body in (b"", b"{", b"[]", b"null", b"{} {}", *(b'{"prompt": %s}' % value for value in values)):
        assert_error(server.ask(COMPLETIONS, body), 400, code="invalid_json")
    assert_error(server.ask(COMPLETIONS, b'{"model": "x", "prompt": "a", "temperature": 1e999}'), 400)
    assert_error(server.ask(COMPLETIONS, b"[" + b"[]," * 600_000), 413, "commas")
    assert_error(server.ask(COMPLETIONS, b"x", headers={"Content-Encoding": "gzip"}), 415)
    assert len(server.ask(COMPLETIONS, {"x" * 100_000: 1})[1]) < 2000


def test_unknown_models_paths_and_methods(server, client):
    with pytest.raises(openai.NotFoundError, match=MODEL) as refused:
        client.completions.create(model="other", prompt="a")
    assert refused.value.code == "model_not_found"
    for path in ("/v1/models/other", "/docs", "/redoc", "/openapi.json", "/v1/moderations", "/%ff%00"):
        assert_error(server.ask(path), 404)
    assert_error(server.ask(COMPLETIONS), 405)
    assert_error(server.ask("/health", b"{}"), 405)


@pytest.fixture(scope="module")
def strict(engine):
    with LocalServer(engine, api_key="sesame", max_body_bytes=200, max_queue=2, max_n=2, max_prompts=2) as server:
        yield server


def test_all_but_health_needs_the_key(strict):
    for key in (None, "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", "sesame", "Bearer sésame"):
        for path, body in (*GOOD.items(), ("/v1/models", None), ("/metrics", None), ("/health/../metrics", None)):
            reply = strict.ask(path, body, headers={"Authorization": key} if key else {})
            assert_error(reply, 401, code="invalid_api_key")
    assert strict.ask("/health", headers={})[0] == 200
    with strict.client() as client, strict.client(api_key="wrong") as stranger:
        assert client.completions.create(model=MODEL, prompt="a").choices
        with pytest.raises(openai.AuthenticationError):
            stranger.models.list()


def test_limits_are_the_settings(strict):
    assert strict.ask(COMPLETIONS, {"prompt": ["a", "b"], "n": 2})[0] == 200
    assert_error(strict.ask(COMPLETIONS, {"prompt": ["a"] * 3}), 400, "--max-prompts")
    assert_error(strict.ask(COMPLETIONS, {"prompt": "a", "n": 3}), 400, "--max-n")
    body = json.dumps({"model": MODEL, "prompt": "a"}).encode().ljust(200)
    for sent in (lambda body: body, lambda body: iter([body[:90], body[90:]])):  # With a length, and in chunks.
        assert strict.ask(COMPLETIONS, sent(body))[0] == 200
        assert_error(strict.ask(COMPLETIONS, sent(body + b" ")), 413, "--max-body-bytes")
    unsent = strict.start(COMPLETIONS, b"", headers=strict.headers | {"Content-Length": str(10**12)})
    assert_error(reply_on(unsent), 413)


def test_a_full_queue_refuses_until_there_is_room(strict, engine):
    with Brake(engine), strict.client() as client:
        waiting = [strict.start(path, body) for path, body in GOOD.items()]
        strict.wait_for_submissions(2)
        with pytest.raises(openai.RateLimitError, match="--max-queue") as refused:
            client.completions.create(model=MODEL, prompt="a")
        assert refused.value.response.headers["Retry-After"] == "1"
        assert (strict.ask("/health")[0], strict.metric("requests_in_flight")) == (200, 2)
    assert [reply_on(each)[0] for each in waiting] == [200, 200]
    strict.wait_until_idle()
    assert strict.ask(CHAT, GOOD[CHAT])[0] == 200


ODD_VALUES = [None, True, False, 0, 1, -1, 2, 3, 16, 274, 275, 2**63, 10**400, 0.5, 1e-320, 1e308, -0.0, "", "a", "\0"]
ODD_VALUES += ["<s>", "{{ 1 }}", "data:;base64,", "image_url", "text", "user", [], [0], [[]], [[3]], ["a"], [None], {}]
ODD_VALUES += [{"type": "text"}, {"url": 1}, user("a"), [{"type": "image_url", "image_url": "data:;base64,AAAA"}]]
SAMPLING = {"model": MODEL, "max_tokens": 3, "min_tokens": 0, "n": 1, "best_of": None, "num_beams": 1, "seed": 1}
SAMPLING |= {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "stop": ["a"], "stop_token_ids": [7]}
SAMPLING |= {"repetition_penalty": 1, "frequency_penalty": 0, "length_penalty": 0, "speculate": False}
SAMPLING |= {"stream": False, "stream_options": {"include_usage": True}, "tools": [], "return_token_ids": True}
FULL = {
    COMPLETIONS: SAMPLING | {"prompt": ["a", [4, 5]], "echo": True, "logprobs": 1},
    CHAT: SAMPLING | {"messages": user([{"type": "text", "text": "a"}]), "logprobs": True, "top_logprobs": 1},
}
CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "minimum": 0}}, "required": ["a"]}
SHORT = {"model": MODEL, "max_tokens": 3, "logit_bias": {"5": 1}}
CONSTRAINED = {
    COMPLETIONS: SHORT | {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    CHAT: SHORT
    | {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}], "tool_choice": TOOL}
    | {"messages": [*user("a"), {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "b"}]}
    | {"parallel_tool_calls": False, "chat_template_kwargs": {"a": 1}},
}


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def mutated(body, chance):
    body = copy.deepcopy(body) | {"stream": chance.random() < 0.5}
    for _ in range(chance.choice((1, 1, 2))):
        holder, key = chance.choice(list(places_in(body)))
        holder[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    encoded = bytearray(json.dumps(body).encode())
    if chance.random() < 0.1:
        encoded[chance.randrange(len(encoded))] = chance.randrange(256)
    return bytes(encoded)


def test_no_body_fails_the_server_or_harms_a_neighbour(server):
    chance, statuses = random.Random(0), []
    neighbour = {"prompt": "ab", "seed": 1, "max_tokens": 60, "ignore_eos": True, "logprobs": 1}
    alone = json.loads(server.ask(COMPLETIONS, neighbour)[1])["choices"]
    for _ in range(15):
        running = server.start(COMPLETIONS, neighbour)
        bodies = [(path, mutated(body, chance)) for path, body in [*FULL.items()] * 15 + [*CONSTRAINED.items()] * 5]
        for body, connection in [(body, server.start(path, body)) for path, body in bodies]:
            status, content = reply = reply_on(connection)
            statuses.append(status)
            assert status in (200, 400, 404), body
            if status != 200:
                assert_error(reply, status)
            elif content.startswith(b"data: "):
                assert events_of(content)[-1] == "[DONE]", body
        assert json.loads(reply_on(running)[1])["choices"] == alone
    assert min(statuses.count(200), statuses.count(400)) > 50


@pytest.mark.parametrize(
    ("path", "body", "remedy"),
    [
        (COMPLETIONS, {"messages": user("Hi")}, "Send messages to /v1/chat/completions"),
        (CHAT, {"prompt": "Hi"}, "Send a prompt to /v1/completions"),
        (CHAT, {"max_new_tokens": 3, "messages": user("Hi")}, "Use max_tokens."),
        (COMPLETIONS, {"max_new_tokens": 3, "prompt": "Hi"}, "Use max_tokens."),
        (CHAT, {"system": "Be brief.", "messages": user("Hi")}, "first of the messages"),
        (CHAT, {"temprature": 1, "messages": user("Hi")}, "Did you mean temperature?"),
        (CHAT, {"colour": 1, "messages": user("Hi")}, "Leave it out."),
    ],
)
def test_a_field_in_the_wrong_place_gets_its_remedy(server, path, body, remedy):
    assert_error(server.ask(path, body), 400, remedy, param=next(iter(body)), code="unknown_parameter")
