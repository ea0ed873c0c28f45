"""Short chat templates that write tool calls as each family's does, and tools to give them."""

import functools
import json

from tokenizers import AddedToken

from tests.support.chat_tokenizers import CHATML, save_tokenizer, trained


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


WEATHER = tool("weather", "The weather in a city.", city={"enum": ["Paris", "北京"]})
ADD = tool("add", "Adds.", a={"type": "integer", "minimum": 0, "maximum": 9}, b={"type": "boolean"})
TOOLS = [WEATHER, ADD]


def _template(calls, header="<|im_start|>{{ m.role }}\n", check=""):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{{ note }}{% for m in messages %}" + check + header
        + "{{ m.content }}{% if 'tool_calls' in m %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{% if thinking %}<think>\n{% endif %}{% endif %}"
    )  # fmt: skip


def _each(call):
    return "{% for c in m.tool_calls %}" + call + "{% endfor %}"


_NINE = "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
_ARGUMENTS = "{{ c.function.arguments | tojson }}"
TEMPLATES = {
    "hermes": _template(_each("<tool_call>\n{{ c.function | tojson }}\n</tool_call>")),
    "llama": _template(
        _each('{"name": "{{ c.function.name }}", "parameters": ' + _ARGUMENTS + "}"),
        "{{ m.role }}<|end_header_id|>\n\n",
    ),
    "mistral": _template("[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}", check=_NINE),
    "mistral args": _template(_each("[TOOL_CALLS]{{ c.function.name }}[ARGS]" + _ARGUMENTS), check=_NINE),
    "mistral ids": _template(_each("[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]" + _ARGUMENTS)),
    "plain": CHATML,
}


def written(format, *calls):
    """Calls, each a name and its arguments, as a model of that format writes them."""
    pairs = [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
    objects = [f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in pairs]
    if format == "llama":
        return "; ".join(f'{{"name": "{name}", "parameters": {arguments}}}' for name, arguments in pairs)
    if format == "mistral":
        return f"[TOOL_CALLS] [{', '.join(objects)}]"
    if format.startswith("mistral"):
        call_id = "[CALL_ID]abc123XYZ" if format == "mistral ids" else ""
        return "".join(f"[TOOL_CALLS]{name}{call_id}[ARGS]{arguments}" for name, arguments in pairs)
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)


@functools.cache
def _tokenizer():
    model = trained("byte_level")
    specials = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>")
    model.add_special_tokens([AddedToken(each, normalized=False) for each in specials])
    model.add_tokens([AddedToken(each, normalized=False) for each in ("<tool_call>", "</tool_call>")])
    return model


def save_tool_tokenizer(folder, template):
    save_tokenizer(folder, _tokenizer(), chat_template=template)
