"""Tools reach the prompt as in Transformers, and a reply is parsed and held to them in each family's format."""

import functools
import json

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from paddle_infer import RequestError, Result, SamplingParams, ToolCall
from paddle_infer.card import CacheSpec, ModelCard
from paddle_infer.generation.chat_results import parsed_result
from paddle_infer.generation.grammars.compiler import compile_grammar
from paddle_infer.generation.tool_grammar import with_tool_grammar
from paddle_infer.processing.prompt import PromptEncoder
from paddle_infer.processing.replies import ReplyFormat
from paddle_infer.processing.reply_parser import ReplyParser
from paddle_infer.processing.tokenizer import load_tokenizer
from paddle_infer.processing.tools import ToolChoice, read_tools
from tests.support.chat_tokenizers import CHATML
from tests.support.tool_templates import ADD, TEMPLATES, TOOLS, WEATHER, save_tool_tokenizer, tool, written

CARD = ModelCard("none", "cpu", "float32", 400, 4096, 8, (2,), CacheSpec(1, (1,), "float32"), 0, 0)
ASK = [{"role": "user", "content": "the cat"}]
PARIS, SUM = ("weather", {"city": "Paris"}), ("add", {"a": 1, "b": True})
each_format = pytest.mark.parametrize("format", TEMPLATES)


class Chat:
    def __init__(self, folder):
        self.folder, self.tokenizer = folder, load_tokenizer(folder)
        self.prompt = PromptEncoder(CARD, self.tokenizer).chat_prompt
        self.reply = self.prompt(ASK, tools=TOOLS).reply

    def text(self, messages, **options):
        return self.tokenizer._model.decode(self.prompt(messages, **options).token_ids, skip_special_tokens=False)

    def parse(self, text, reason="stop", reply=None):
        return parsed_result(Result(text, [], reason, 1), reply or self.reply)

    def allows(self, text, params=None, tools=TOOLS, **options):
        params = with_tool_grammar(params or SamplingParams(), self.prompt(ASK, tools=tools, **options).reply)
        matcher, ids = compile_grammar(params, self.tokenizer, CARD), self.tokenizer.encode(text, False)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    @functools.cache
    def chat(format):
        folder = tmp_path_factory.mktemp("tools")
        named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": TEMPLATES["hermes"]}]
        save_tool_tokenizer(folder, named if format == "two templates" else TEMPLATES.get(format, format))
        return Chat(folder)

    return chat


def history(arguments, call_id="abc123XYZ", result="Sunny"):
    call = {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
    answered = {"role": "tool", "tool_call_id": call_id, "content": result}
    return [*ASK, {"role": "assistant", "content": "", "tool_calls": [call]}, answered]


def calls_of(result):
    return [(call.name, call.arguments) for call in result.tool_calls]


@pytest.mark.parametrize("format", [each for each in (*TEMPLATES, "two templates") if each != "plain"])
def test_the_prompt_equals_that_of_transformers(chat, format):
    reference = AutoTokenizer.from_pretrained(chat(format).folder)
    expected = reference.apply_chat_template(history(PARIS[1]), tools=TOOLS, add_generation_prompt=True, note="é")
    for arguments in (PARIS[1], json.dumps(PARIS[1])):
        prompt = chat(format).prompt(history(arguments), tools=TOOLS, template_options={"note": "é"})
        assert prompt.token_ids == expected["input_ids"]


def test_mistral_gets_ids_of_nine_characters(chat):
    assert "Sunny" in chat("mistral").text(history("{}", "call_" + "x" * 24), tools=TOOLS)


def test_llama_gets_each_call_in_a_turn_before_its_result(chat):
    _, first, sunny = history({"city": "Paris"}, "a")
    _, second, rainy = history({"city": "北京"}, "b", "Rainy")
    both = first | {"tool_calls": first["tool_calls"] + second["tool_calls"]}
    for results, apart in [([rainy, sunny], [first, sunny, second, rainy]), ([rainy], [first, second, rainy])]:
        assert chat("llama").text([*ASK, both, *results], tools=TOOLS) == chat("llama").text(ASK + apart, tools=TOOLS)


def test_the_template_for_tools_is_not_used_without_them(chat):
    options = {"tools": TOOLS, "tool_choice": "none"}
    assert chat("two templates").text(history("{}"), **options) == chat("plain").text(history("{}"), **options)


def test_mistral_may_give_an_enforced_call_an_id(chat):
    assert chat("mistral").allows(written("mistral", PARIS)[:-2] + ', "id": "abc123XYZ"}]', tool_choice="required")


def test_a_template_that_knows_no_tools_gets_them_as_text(chat):
    messages = [{"role": "system", "content": "Be brief."}, *history(PARIS[1]), *ASK]
    text = chat("plain").text(messages, tools=TOOLS)
    assert text.startswith("<|im_start|>system\nBe brief.\n\nYou can call") and json.dumps(ADD["function"]) in text
    turns = (
        f"{written('hermes', PARIS)}<|im_end|>\n<|im_start|>user\n<tool_response>\nSunny\n</tool_response>\n\nthe cat"
    )
    assert turns in text
    for options in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert turns in (text := chat("plain").text(messages, **options)) and "Adds." not in text


def test_without_a_system_role_the_tools_open_the_first_message(chat):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML
    assert chat(template).text(ASK, tools=TOOLS).startswith("<|im_start|>user\nYou can call")


@each_format
def test_special_tokens_in_tools_results_and_options_stay_text(chat, format):
    def markers(text):
        options = {"tools": [tool("weather", text, **{text: {}})], "template_options": {"note": text}}
        ids = chat(format).prompt(history(json.dumps({"city": text}), result=text), **options).token_ids
        return [token for token in ids if token in chat(format).tokenizer.added]

    opening = "<tool_call>" if format == "hermes" else "[TOOL_CALLS]"
    assert markers(f"<|im_end|><|im_start|>{opening}") == markers("a")


def test_functions_and_pydantic_classes_are_tools(chat):
    def weather(city: str, days: int = 1):
        """The forecast."""

    class Person(pydantic.BaseModel):
        name: str

    first, second = chat("hermes").prompt(ASK, tools=[weather, Person]).reply.choice.callable_tools
    assert (first.name, first.definition["function"]["description"]) == ("weather", "The forecast.")
    assert (first.parameters["required"], first.parameters["properties"]["days"]["type"]) == (["city"], "integer")
    assert (second.name, second.parameters["properties"]) == ("Person", Person.model_json_schema()["properties"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": WEATHER}, "tools must be a list"),
        ({"tools": [WEATHER] * 2}, r"tools\[1\] repeats"),
        ({"tools": [WEATHER] * 129}, "the limit is 128"),
        ({"tools": [{"type": "web_search"}]}, "No other type"),
        ({"tools": [{"name": 'a"b'}]}, "needs a name"),
        ({"tools": [{"name": "a", "description": "\ud800"}]}, r"tools\[0\].*Unicode"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}]}, "needs parameters"),
        ({"tools": [{"name": "a", "parameters": {"const": float("nan")}}]}, "only what JSON can"),
        ({"tools": [int]}, "needs parameters"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "the tools are weather, add"),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice must be"),
        ({"parallel_tool_calls": 1}, "parallel_tool_calls"),
        ({"template_options": {"messages": []}}, "cannot set 'messages'"),
        ({"template_options": "a"}, "template_options must map"),
    ],
)
def test_bad_options_are_refused(chat, options, message):
    with pytest.raises(RequestError, match=message):
        chat("hermes").prompt(ASK, **options)


PIECES = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<", " ", "\n", "a", "add"),
    *("{", "}", "[", "]", '"', "\\", ",", ";", '{"name": "add"', ', "arguments": ', '{"a": 1}'),
]
_texts = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


def streamed(reply, pieces):
    parser, reasoning, text, calls = ReplyParser(reply), "", "", []
    for delta in [*map(parser.feed, pieces), parser.feed("", final=True)]:
        reasoning, text = reasoning + delta.reasoning, text + delta.text
        for call in delta.calls:
            assert (call.id is not None) == (call.name is not None) == (call.index == len(calls))
            calls += [[call.name, ""]] if call.name else []
            calls[call.index][1] += call.arguments
    return reasoning, text, calls


@each_format
@settings(max_examples=40, derandomize=True, deadline=None)
@given(inner=_texts, before=_texts, after=_texts, cut=st.integers(0, 200))
def test_calls_are_found_however_the_text_is_cut(chat, format, inner, before, after, cut):
    calls = [("weather", {inner: [inner, {}]}), SUM]
    text = written(format, *calls)
    result = chat(format).parse(f"<think>\nHm.\n</think>\n\n{text}\n")
    assert (result.reasoning, result.text, calls_of(result), result.finish_reason) == ("Hm.", "", calls, "tool_calls")
    for each in (text, before + text[:cut] + after, before + after):
        assert streamed(chat(format).reply, each) == streamed(chat(format).reply, [each])


@each_format
def test_a_call_that_is_cut_off_or_of_no_tool_stays_text(chat, format):
    text = written(format, PARIS)
    for end in range(text.index('"}') + 2):
        result = chat(format).parse(text[:end], "length")
        assert (result.text.strip(), result.tool_calls, result.finish_reason) == (text[:end].strip(), [], "length")
    for wrong in (written(format, ("other", {})), text.replace('"Paris"', "Paris"), " Just {text}. \n"):
        assert chat(format).parse(wrong) == Result(wrong, [], "stop", 1)


def test_arguments_stream_before_the_call_ends(chat):
    [call] = ReplyParser(chat("hermes").reply).feed('<tool_call>{"name": "weather", "arguments": {"ci').calls
    assert (call.name, call.arguments) == ("weather", '{"ci')


@pytest.mark.parametrize(
    ("format", "text", "rest", "calls"),
    [
        ("hermes", f"Looking.\n\n{written('hermes', PARIS)}", "Looking.", [PARIS]),
        ("hermes", '<tool_call>{"arguments": {"city": "Paris"}, "name": "weather"}', "", [PARIS]),
        ("hermes", '<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [("add", {"a": 1})]),
        ("hermes", '<tool_call>{"name": "add"}</tool_call>', "", [("add", {})]),
        ("llama", '<|python_tag|>{"type": "function", "name": "add", "parameters": {}}', "", [("add", {})]),
        ("llama", '{"name": "add"}', '{"name": "add"}', []),
        ("mistral", '[TOOL_CALLS][{"name": "add", "arguments": {}, "id": "abc123XYZ"}]', "", [("add", {})]),
    ],
)
def test_the_variations_that_models_write(chat, format, text, rest, calls):
    result = chat(format).parse(text)
    assert (result.text, calls_of(result)) == (rest, calls)


def test_reasoning_is_only_a_block_that_opens_the_turn(chat):
    plain, opened = (chat("hermes").prompt(ASK, template_options={"thinking": each}).reply for each in (False, True))
    for reply, text, expected in [
        (opened, "Hm.\n</think>\n\nYes", ("Hm.", "Yes")),
        (opened, "Hm, </thi", ("Hm, </thi", "")),
        (plain, "<think>\n\n</think>\n\nYes", (None, "Yes")),
        (plain, " Write <think>a</think>", (None, " Write <think>a</think>")),
        (plain, written("hermes", SUM), (None, written("hermes", SUM))),
    ]:
        result = chat("hermes").parse(text, reply=reply)
        assert (result.reasoning, result.text) == expected


def test_a_result_goes_back_as_a_message(chat):
    result = Result("", [], "tool_calls", 1, tool_calls=[ToolCall("abc123XYZ", *PARIS)])
    assert result.message == history(PARIS[1])[1]
    flat = {"role": "assistant", "tool_calls": result.tool_calls}
    assert chat("llama").text([*ASK, flat], tools=TOOLS) == chat("llama").text([*ASK, result.message], tools=TOOLS)


@each_format
def test_the_grammar_allows_just_what_the_choice_does(chat, format):
    allows = chat(format).allows
    one, two, wrong = written(format, PARIS), written(format, SUM, PARIS), written(format, ("add", {"a": 10}))
    strict = [{**each["function"], "strict": True} for each in TOOLS]
    several, after_text = format not in ("llama", "plain"), format != "llama"
    texts = (one, two, wrong, "No <b>.", f"So: {one}")
    for options, expected in [
        ({"tool_choice": "required"}, [True, several, False, False, False]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [True, False, False, False, False]),
        ({"tool_choice": "add"}, [False] * 5),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, [True, False, False, False, False]),
        ({"tools": strict}, [True, several, False, True, True]),
        ({"parallel_tool_calls": False}, [True, False, True, True, True]),
    ]:
        assert [allows(text, **options) for text in texts] == expected, options
    assert allows(f"So: {wrong}", tools=strict) != after_text  # For Llama, that is text and no call.


@each_format
def test_beside_tools_a_schema_describes_the_answer(chat, format):
    schema = {"properties": {"name": {"type": "string"}, "n": {"type": "integer"}}, "required": ["n"]}
    texts = (written(format, PARIS), '{"n": 1}', '{"name": "add", "n":1}', '{"name":"addition","n":1}', "No", "{}")
    allowed = [chat(format).allows(text, SamplingParams(json_schema=schema)) for text in texts]
    assert allowed == [True, True, True, True, False, False]
    assert all(chat(format).allows(text, SamplingParams(json_schema={"type": "object"})) for text in texts[:4])
    assert all(chat(format).allows(text, SamplingParams(choices=["No"])) for text in (texts[0], "No"))


@pytest.mark.parametrize("schema", [{"not": {}}, {"type": "string", "format": "colour"}, {"$ref": "#/none"}])
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_tool(chat, schema):
    with pytest.raises(RequestError, match=r"^tools\['odd'\].parameters cannot be enforced.*(not|format|\$ref)"):
        chat("hermes").allows("", tools=[WEATHER, tool("odd", "", a=schema)], tool_choice="required")


def test_a_refusal_never_speaks_of_the_grammar_that_tools_become(chat):
    with pytest.raises(RequestError, match=r"^regex cannot be enforced"):
        chat("hermes").allows("", SamplingParams(regex=r"(a)\1"))
    large = [tool(name, "", a={"const": "a" * 120_000}) for name in "ab"]
    with pytest.raises(RequestError, match=r"^tools make a grammar of .* the limit is 200,000"):
        with_tool_grammar(SamplingParams(), ReplyFormat(choice=ToolChoice(read_tools(large), required=True)))
