"""Calls and reasoning on the wire, from a tiny model that is made to say what each family's models would."""

import contextlib
import json

import jsonschema
import pytest

from paddle_infer import Engine
from tests.support.chat_tokenizers import save_tokenizer, trained
from tests.support.oracle import TINY_LLAMA, random_model
from tests.support.server import CHAT, MODEL, LocalServer, events_of, user

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "北京"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
WEATHER, TIME = ("weather", {"city": "北京"}), ("time", {"city": "Paris"})


def template(call):
    """ChatML, with this way to write the calls of a message."""
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
        "{% if m.tool_calls %}{% for c in m.tool_calls %}" + call + "{% endfor %}{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% if think %}<think>\n{% endif %}{% endif %}"
    )


def spelt(call, key="arguments"):
    return json.dumps({"name": call[0], key: call[1]}, ensure_ascii=False)


NAME, ARGUMENTS = '"name": "{{ c.function.name }}"', "{{ c.function.arguments | tojson }}"
# For each family: its template, an answer, and the content and calls that the answer means.
FAMILIES = {
    "hermes": (
        template(f'<tool_call>\n{{{NAME}, "arguments": {ARGUMENTS}}}\n</tool_call>'),
        f"One moment.\n<tool_call>\n{spelt(WEATHER)}\n</tool_call>\n<tool_call>\n{spelt(TIME)}\n</tool_call>",
        ("One moment.", [WEATHER, TIME]),
    ),
    "llama": (
        template(f'<|end_header_id|>{{{NAME}, "parameters": {ARGUMENTS}}}'),
        spelt(WEATHER, "parameters"),
        (None, [WEATHER]),
    ),
    "mistral": (
        template(f'[TOOL_CALLS][{{{NAME}, "arguments": {ARGUMENTS}}}]'),
        f"[TOOL_CALLS][{spelt(WEATHER)}, {spelt(TIME)}]",
        (None, [WEATHER, TIME]),
    ),
}
each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    tokenizer = trained("byte_level")
    tokenizer.add_special_tokens(["[TOOL_CALLS]"])
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 2048}
    model = random_model("llama", **TINY_LLAMA | sizes | {"eos_token_id": tokenizer.token_to_id("</s>")})
    with contextlib.ExitStack() as stack:
        running = {}
        for family, (source, *_) in FAMILIES.items():
            model.save_pretrained(folder := tmp_path_factory.mktemp(family))
            save_tokenizer(folder, tokenizer, chat_template=source)
            running[family] = stack.enter_context(LocalServer(Engine.from_pretrained(folder, "float32", "cpu")))
        yield running


@contextlib.contextmanager
def saying(server, text):
    """Makes the next answer start with this text."""
    runner, script = server.engine._runner, iter(server.service.core.tokenizer.encode(text, False))
    answer = runner.answer

    def scripted(*arguments):
        answers = answer(*arguments)
        drawn = [next(script, token) for token in answers.drawn]
        for found in answers.logprobs.values():
            found.of.update(dict.fromkeys(drawn, -1.0))
        return answers._replace(drawn=drawn)

    runner.answer = scripted
    try:
        yield
    finally:
        del runner.answer


def ask(server, text, **options):
    """The whole answer's choice, once the client has put the same one together from a stream."""
    options = {"model": MODEL, "messages": user("a"), "seed": 1, "max_tokens": 300} | options
    with server.client() as client:
        with saying(server, text):
            whole = client.chat.completions.create(**options).choices[0]
        with saying(server, text), client.chat.completions.stream(**options) as stream:
            streamed = stream.until_done().current_completion_snapshot.choices[0]
    assert meaning(streamed) == meaning(whole)
    return whole


def meaning(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", None), message.content, calls, choice.finish_reason


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


@each_family
def test_calls_are_read_and_can_be_sent_back(servers, family):
    server, (_, text, expected) = servers[family], FAMILIES[family]
    choice = ask(server, f"{text}</s>", tools=TOOLS)
    assert (choice.message.content, calls_of(choice), choice.finish_reason) == (*expected, "tool_calls")
    ids = [call.id for call in choice.message.tool_calls]
    assert len(set(ids)) == len(ids)
    results = [{"role": "tool", "tool_call_id": each, "content": "Sunny."} for each in ids]
    later = ask(server, "It is sunny.</s>", tools=TOOLS, messages=[*user("a"), choice.message, *results])
    assert meaning(later) == (None, "It is sunny.", [], "stop")


def test_a_stream_of_calls_has_openais_shape(servers):
    server = servers["mistral"]
    body = {"messages": user("a"), "tools": TOOLS, "stream": True, "return_token_ids": True, "logprobs": True}
    with saying(server, text := FAMILIES["mistral"][1] + "</s>"):
        *choices, last = [event["choices"][0] for event in events_of(server.ask(CHAT, body)[1])[:-1]]
    assert (choices[0]["delta"]["role"], last["delta"], last["finish_reason"]) == ("assistant", {}, "tool_calls")
    assert not any("content" in each["delta"] or each["finish_reason"] for each in choices)
    pieces = [each["delta"]["tool_calls"] for each in choices if "tool_calls" in each["delta"]]
    for index, (name, arguments) in enumerate((WEATHER, TIME)):
        first, *others = (piece for (piece,) in pieces if piece["index"] == index)
        opening = {"index": index, "id": first["id"], "type": "function", "function": {"name": name, "arguments": ""}}
        assert first == opening and all(each.keys() == {"index", "function"} for each in others)
        assert json.loads("".join(each["function"]["arguments"] for each in others)) == arguments
    tokens = server.service.core.tokenizer.encode(text, False)
    assert [token for each in choices for token in each.get("token_ids", ())] == tokens
    assert sum(len(each["logprobs"]["content"]) for each in choices if each["logprobs"]) == len(tokens) - 1


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "tool_choice": "none"}], ids=["no tools", "none"])
def test_a_call_that_was_not_invited_stays_text(servers, options):
    text = FAMILIES["hermes"][1]
    assert meaning(ask(servers["hermes"], f"{text}</s>", **options)) == (None, text, [], "stop")


def test_a_call_that_is_cut_off_says_length(servers):
    text = f"<tool_call>\n{spelt(TIME)}".removesuffix('is"}}')
    tokens = len(servers["hermes"].service.core.tokenizer.encode(text, False))
    choice = ask(servers["hermes"], text, tools=TOOLS, max_tokens=tokens)
    assert meaning(choice) == (None, None, [("time", '{"city": "Par')], "length")


@each_family
def test_a_required_or_named_call_is_made_even_by_a_random_model(servers, family):
    named = ask(servers[family], "", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "time"}})
    assert ([name for name, _ in calls_of(named)], named.finish_reason) == (["time"], "tool_calls")
    with servers[family].client() as client:
        options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "n": 4, "seed": 1}
        for choice in client.chat.completions.create(model=MODEL, messages=user("a"), **options).choices:
            ((name, arguments),) = calls_of(choice)
            assert name in ("weather", "time") and choice.finish_reason == "tool_calls"
            jsonschema.validate(arguments, CITY)


def test_only_one_call_is_given_if_parallel_calls_are_off(servers):
    text = f"<tool_call>\n{spelt(WEATHER)}\n</tool_call>\n<tool_call>\n{spelt(TIME)}\n</tool_call></s>"
    assert calls_of(ask(servers["hermes"], text, tools=TOOLS, parallel_tool_calls=False)) == [WEATHER]


@pytest.mark.parametrize("opened", [False, True], ids=["opened by the model", "opened by the template"])
def test_reasoning_comes_apart_and_a_grammar_starts_after_it(servers, opened):
    server, options = servers["hermes"], {"extra_body": {"chat_template_kwargs": {"think": opened}}}
    thought = ("" if opened else "<think>\n") + "Hm, {a}.\n</think>\n\n"
    assert meaning(ask(server, f"{thought}Yes.</s>", **options)) == ("Hm, {a}.", "Yes.", [], "stop")

    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reasoning, content, *_ = meaning(ask(server, thought, response_format=schema, **options))
    assert reasoning == "Hm, {a}."
    jsonschema.validate(json.loads(content), CITY)

    choice = ask(server, thought, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, **options)
    assert (*meaning(choice)[:2], len(calls_of(choice))) == ("Hm, {a}.", None, 1)


def test_an_answer_that_is_cut_off_while_reasoning_has_no_content(servers):
    choice = ask(servers["hermes"], "<think>Hm", max_tokens=3)
    assert meaning(choice) == ("Hm", "", [], "length")


def test_a_schema_beside_tools_allows_a_call_or_an_answer_that_fits(servers):
    tools = [{"type": "function", "function": {"name": "time", "parameters": CITY, "strict": True}}]
    options = {"tools": tools, "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}}
    assert json.loads(ask(servers["hermes"], "{", **options).message.content)["city"] in ("Paris", "北京")
    calls = calls_of(ask(servers["hermes"], "<tool_call>", parallel_tool_calls=False, **options))
    assert calls in ([TIME], [("time", {"city": "北京"})])
