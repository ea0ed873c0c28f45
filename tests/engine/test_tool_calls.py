"""Even a random model makes valid calls when it must, through every way of generating."""

from dataclasses import replace

import jsonschema
import pytest

from paddle_infer import Engine, SamplingParams
from tests.support.oracle import TINY_LLAMA, random_model
from tests.support.tool_templates import TEMPLATES, TOOLS, WEATHER, save_tool_tokenizer

ASK = [{"role": "user", "content": "the cat"}]
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}


def tiny_engine(folder, template):
    random_model("llama", **TINY_LLAMA | {"vocab_size": 320, "max_position_embeddings": 2048}).save_pretrained(folder)
    save_tool_tokenizer(folder, template)
    return Engine.from_pretrained(folder)


@pytest.mark.parametrize("format", ["plain", "llama", "mistral", "mistral ids"])
def test_required_calls_are_valid(tmp_path, format):
    engine = tiny_engine(tmp_path, TEMPLATES[format])
    prompt = engine.chat_prompt(ASK, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    # A random model that began to reason would not stop.
    greedy = SamplingParams(max_new_tokens=200, logit_bias={engine._core.tokenizer.added_id("<think>"): -100})
    hot = replace(greedy, temperature=1.3, seed=0)
    [sampled] = engine.generate(prompt, replace(hot, n=4))
    [searched] = engine.generate(prompt, replace(greedy, num_beams=2))
    for result in (*sampled.candidates, searched):
        [call] = result.tool_calls
        jsonschema.validate(call.arguments, SCHEMAS[call.name])
        assert (result.text, result.finish_reason) == ("", "tool_calls")
    chunks = list(engine.stream(prompt, hot))
    assert "".join(chunks) == "" and [chunks[-1].result] == list(engine.generate_iter(prompt, hot))
    assert chunks[-1].result.tool_calls == sampled.tool_calls

    short = list(engine.stream(prompt, replace(greedy, max_new_tokens=12)))
    assert (short[-1].finish_reason, short[-1].result.tool_calls) == ("length", [])
    assert "".join(short) == short[-1].result.text != ""


def test_smollm2_calls_a_tool_and_reads_its_result(smollm2):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    result = smollm2.chat(messages, tools=[WEATHER], tool_choice="required")
    [call] = result.tool_calls
    assert (call.name, call.arguments, result.finish_reason) == ("weather", {"city": "Paris"}, "tool_calls")
    messages += [result.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 21 degrees."}]
    assert "21" in smollm2.chat(messages, SamplingParams(max_new_tokens=24), tools=[WEATHER], tool_choice="none").text


def test_a_call_starts_after_the_reasoning(tmp_path):
    engine = tiny_engine(tmp_path, TEMPLATES["hermes"])
    prompt = engine.chat_prompt(ASK, tools=TOOLS, tool_choice="add", template_options={"thinking": True})
    end = engine._core.tokenizer.added_id("</think>")
    params = SamplingParams(temperature=1.3, seed=0, max_new_tokens=300, logit_bias={end: 5, 2: -100})
    chunks = list(engine.stream(prompt, params))
    result = chunks[-1].result
    thought = engine._core.tokenizer.decode(result.token_ids[: result.token_ids.index(end)]).strip()
    assert "".join(chunk.reasoning for chunk in chunks) == result.reasoning == thought
    assert (result.text, [call.name for call in result.tool_calls]) == ("", ["add"])
