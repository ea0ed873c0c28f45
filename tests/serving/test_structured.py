"""Constraints and biases, on a random model that keeps to a format only if it is made to."""

import json
import re
import threading

import jsonschema
import openai
import pytest
from pydantic import BaseModel

from paddle_infer import SamplingParams
from tests.support.server import CHAT, COMPLETIONS, MODEL, PATIENCE, assert_error, events_of, reply_on, user

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["日本", "é"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
PROMPTS = {COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": user("a")}}


def wrapped(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "strict": False, "schema": schema}}}


def answers(server, path, fields):
    """The text and the finish reason of each choice."""
    status, body = server.ask(path, PROMPTS[path] | {"max_tokens": 200, "seed": 1} | fields)
    assert status == 200, body
    choices = json.loads(body)["choices"]
    return [(each["message"]["content"] if path == CHAT else each["text"], each["finish_reason"]) for each in choices]


@pytest.mark.parametrize("path", PROMPTS)
def test_every_choice_fits_the_schema_whole_or_streamed(server, path):
    whole = answers(server, path, wrapped(SCHEMA) | {"n": 3})
    for text, reason in whole:
        assert reason == "stop"
        jsonschema.validate(json.loads(text), SCHEMA)
    body = PROMPTS[path] | wrapped(SCHEMA) | {"max_tokens": 200, "seed": 1, "n": 3, "stream": True}
    streamed = [""] * 3
    for event in events_of(server.ask(path, body)[1])[:-1]:
        (choice,) = event["choices"]
        streamed[choice["index"]] += choice["delta"].get("content", "") if path == CHAT else choice["text"]
    assert streamed == [text for text, _ in whole]


@pytest.mark.parametrize(
    ("ours", "theirs", "value"),
    [
        ("json_schema", "json", SCHEMA),
        ("json_schema", "json", {"const": None}),  # A null within a schema is not an absent field.
        ("regex", "regex", "[ab]{3}-[0-9]"),
        ("choices", "choice", ["yes", "no", "日本"]),
        ("grammar", "grammar", 'start: "(" start ")" | "a"'),
    ],
)
def test_each_spelling_gives_the_engines_answer(server, engine, ours, theirs, value):
    expected = engine.generate(["a"], SamplingParams(max_new_tokens=200, temperature=1, seed=1, **{ours: value}))[0]
    spellings = [{ours: value}, {f"guided_{theirs}": value}, {"structured_outputs": {theirs: value, "other": None}}]
    if ours == "json_schema":
        spellings += [wrapped(value), {"response_format": {"type": "json_object", "schema": value}}]
    for fields in spellings:
        assert answers(server, COMPLETIONS, fields) == [(expected.text, "stop")], fields


def test_json_object_gives_an_object(server):
    closers = {
        str(server.service.core.tokenizer.encode(each)[-1]): 6 for each in '"}'
    }  # Or a random string hardly ends.
    found = answers(server, CHAT, {"response_format": {"type": "json_object"}, "logit_bias": closers, "n": 4})
    assert all(reason == "stop" and isinstance(json.loads(text), dict) for text, reason in found)


def test_beams_give_and_count_only_the_answers_that_the_constraint_allows(server):
    body = {"prompt": ["a", "b"], "choices": ["a", "b"], "num_beams": 3, "n": 3, "return_token_ids": True}
    answer = json.loads(server.ask(COMPLETIONS, body | {"logprobs": 1})[1])
    assert [each["index"] for each in answer["choices"]] == [0, 1, 3, 4]
    assert sorted((each["index"] // 3, each["text"]) for each in answer["choices"]) == [
        (prompt, text) for prompt in (0, 1) for text in "ab"
    ]
    assert answer["usage"]["completion_tokens"] == sum(len(each["token_ids"]) for each in answer["choices"])


def test_an_answer_that_is_cut_off_is_not_parsed(client):
    class Trip(BaseModel):
        days: int

    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(model=MODEL, messages=user("a"), response_format=Trip, max_tokens=3)


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_cannot_be_enforced_is_refused_before_any_work(server, engine, stream):
    unique, steps = {"type": "array", "uniqueItems": True}, engine.info.steps
    reply = server.ask(CHAT, PROMPTS[CHAT] | wrapped(unique) | {"stream": stream})
    assert_error(reply, 400, "uniqueItems", param="response_format.json_schema.schema")
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": unique}}}}
    reply = server.ask(CHAT, PROMPTS[CHAT] | {"tools": [tool], "tool_choice": "required", "stream": stream})
    assert_error(reply, 400, "uniqueItems", param="tools")
    assert engine.info.steps == steps


def test_grammars_that_are_slow_to_compile_hold_up_no_other_request(server, monkeypatch):
    requests, compiling, may_finish = server.service.core.requests, threading.Semaphore(0), threading.Event()
    generation = requests.generation

    def slow(prompt, params, *others):
        if params.regex:
            compiling.release()
            may_finish.wait(PATIENCE)
        return generation(prompt, params, *others)

    monkeypatch.setattr(requests, "generation", slow)
    waiting = [server.start(path, body | {"regex": "a"}) for path, body in PROMPTS.items()]
    try:
        assert all(compiling.acquire(timeout=PATIENCE) for _ in waiting)
        assert all(answers(server, path, {"max_tokens": 2}) for path in PROMPTS)
    finally:
        may_finish.set()
    assert [reply_on(each)[0] for each in waiting] == [200, 200]


def test_a_bias_forces_or_bars_a_token(client):
    def tokens(bias):
        options = {"max_tokens": 3, "temperature": 0, "logit_bias": bias, "extra_body": {"return_token_ids": True}}
        return client.completions.create(model=MODEL, prompt="a", **options).choices[0].token_ids

    assert tokens({"70": 100}) == [70] * 3
    likeliest = tokens({})[0]
    assert likeliest not in tokens({str(likeliest): -100})


def test_special_tokens_may_be_shown_and_then_have_offsets(client):
    options = {"model": MODEL, "prompt": "a", "max_tokens": 3, "logit_bias": {"1": 100}, "logprobs": 0}
    assert client.completions.create(**options).choices[0].text == ""
    shown = client.completions.create(**options, extra_body={"skip_special_tokens": False}).choices[0]
    assert shown.text == "<s>" * 3
    assert shown.logprobs.text_offset == [found.start() for found in re.finditer("<s>", "a" + shown.text)]


def test_a_stop_token_that_the_constraint_needs_is_scored_as_text(server, client):
    stop_id = server.service.core.tokenizer.encode("a-")[-1]
    options = {"model": MODEL, "seed": 1, "extra_body": {"regex": "a-b-", "stop_token_ids": [stop_id]}}
    chat = client.chat.completions.create(messages=user("a"), logprobs=True, **options).choices[0]
    assert chat.message.content == "".join(each.token for each in chat.logprobs.content) == "a-b-"
    text = client.completions.create(prompt="a", logprobs=0, **options).choices[0]
    assert (text.logprobs.tokens, text.logprobs.text_offset) == (list("a-b-"), [1, 2, 3, 4])
