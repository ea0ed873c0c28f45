"""The `openai` client and LangChain, as their users call them, on SmolLM2, whose template knows no tools."""

import json
from typing import Literal

import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langsmith import tracing_context
from pydantic import BaseModel

from tests.support.server import MODEL, user

QUESTION = "What is the weather in Paris?"
OPTIONS = {"model": MODEL, "temperature": 0, "max_tokens": 60}


class Weather(BaseModel):
    """Gives the weather in a city."""

    city: Literal["Paris", "北京"]
    tomorrow: bool


@pytest.fixture(scope="module")
def engine(smollm2):
    return smollm2


@pytest.fixture
def chat_model(server):
    with tracing_context(enabled=False), openai.DefaultHttpxClient(trust_env=False, verify=False) as http:
        url = f"http://127.0.0.1:{server.port}/v1"
        yield ChatOpenAI(base_url=url, api_key="none", http_client=http, max_retries=0, **OPTIONS)


def test_parse_gives_the_class(client):
    choice = client.chat.completions.parse(messages=user(QUESTION), response_format=Weather, **OPTIONS).choices[0]
    assert (choice.message.parsed.city, choice.finish_reason) == ("Paris", "stop")


def test_a_streamed_call_and_its_result_sent_back(client):
    tools, messages = [openai.pydantic_function_tool(Weather)], user(QUESTION)
    with client.chat.completions.stream(messages=messages, tools=tools, tool_choice="required", **OPTIONS) as stream:
        pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "Weather")
    assert len(pieces) > 3 and call.function.parsed_arguments == Weather(**json.loads("".join(pieces)))

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Paris."}]
    answer = client.chat.completions.create(messages=messages, tools=tools, tool_choice="none", **OPTIONS)
    assert "23" in answer.choices[0].message.content


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gives_structured_output(chat_model, method):
    assert chat_model.with_structured_output(Weather, method=method).invoke(QUESTION).city == "Paris"


def test_langchain_gives_an_object_in_json_mode(chat_model):
    answer = chat_model.with_structured_output(method="json_mode").invoke('Write the JSON {"city": "Paris"}.')
    assert answer["city"] == "Paris"


def test_langchain_calls_a_tool_and_reads_its_result(chat_model):
    @tool
    def get_weather(city: Literal["Paris", "北京"]) -> str:
        """Gives the weather in a city."""
        return f"It is 23 degrees in {city}."

    first, *others = chat_model.bind_tools([get_weather], tool_choice="get_weather").stream(QUESTION)
    reply = sum(others, first)
    (call,) = reply.tool_calls
    assert (call["name"], call["args"], reply.invalid_tool_calls) == ("get_weather", {"city": "Paris"}, [])
    assert "23" in chat_model.invoke([HumanMessage(QUESTION), reply, get_weather.invoke(call)]).content
