import json
from unittest import mock

import pytest
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer

from paddle_infer import CheckpointError, RequestError
from paddle_infer.processing.chat import render_chat
from paddle_infer.processing.template_worker import Limits
from paddle_infer.processing.tokenizer import load_tokenizer
from tests.support.oracle import SMOLLM2

MESSAGES = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": " Ça va? {{ 7 * 7 }} "},
    {"role": "assistant", "content": "Oui."},
    {"role": "user", "content": "日本語"},
]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{{ message | tojson }}{{ message | tojson(true, 1) }}{% continue %}{% endif %}
    {% generation %}[{{ message['role'] }}] {{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools is not none %}tools{% endif %}{{ strftime_now('%%') }}
{% if add_generation_prompt %}[assistant]{% endif %}
"""


def with_template(folder, template, place="chat_template.jinja"):
    Tokenizer(models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    config["chat_template"] = {"tokenizer_config.json": template, "chat_template.jinja": "outdated"}.get(place)
    (folder / place).write_text(template if place.endswith("jinja") else json.dumps({"chat_template": template}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load_tokenizer(folder)


@pytest.mark.parametrize(
    ("place", "stored"),
    [
        ("chat_template.jinja", TEMPLATE),
        ("chat_template.json", TEMPLATE),
        ("tokenizer_config.json", TEMPLATE),
        ("tokenizer_config.json", [{"name": "tool_use", "template": "x"}, {"name": "default", "template": TEMPLATE}]),
    ],
    ids=["jinja", "json", "config", "named"],
)
def test_a_template_renders_as_in_transformers(tmp_path, place, stored):
    tokenizer = with_template(tmp_path, stored, place)
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        MESSAGES, chat_template=TEMPLATE, add_generation_prompt=True, tokenize=False
    )
    assert render_chat(tokenizer, MESSAGES) == expected


@pytest.mark.parametrize("messages", [MESSAGES, MESSAGES[1:2]])
def test_smollm2_prompt_equals_transformers(smollm2, messages):
    expected = AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(messages, add_generation_prompt=True)
    assert smollm2.chat_prompt(messages).token_ids == expected["input_ids"]


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ raise_exception.__globals__['json'] }}",
        "{{ (messages | attr('__class__')).__name__ }}",
        "{{ messages.pop() }}",
        "{{ messages[0].update(role='x') }}",
        "{{ range(1) | tojson(default=messages.append) }}",
        "{{ range(1) | tojson(default='{}'.format) }}",
        "{% include 'tokenizer.json' %}",
        "{{ range(10 ** 9) | list }}",
        "{% if %}",
    ],
)
def test_the_sandbox_holds(tmp_path, template):
    messages = [dict(message) for message in MESSAGES]
    with pytest.raises(CheckpointError, match="chat template failed"):
        render_chat(with_template(tmp_path, template), messages)
    assert messages == MESSAGES


def test_a_template_may_refuse(tmp_path):
    with pytest.raises(RequestError, match="Roles must alternate"):
        render_chat(with_template(tmp_path, "{{ raise_exception('Roles must alternate') }}"), MESSAGES)


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        ("{% for a in range(9999) %}{% for b in range(9999) if false %}{% endfor %}{% endfor %}", "loop iterations"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "loop iterations"),
        ("{{ 'a' * 10 ** 10 }}", "memory"),
        ("{{ 'a' | center(10 ** 10) }}", "memory"),
        ("{% set n = namespace(s='a') %}{% for _ in range(21) %}{% set n.s = n.s * 2 %}{% endfor %}{{ n.s }}", "char"),
        ("{{ 9 ** (9 ** 9) }}", "processor time"),
    ],
)
def test_a_template_that_does_too_much_is_stopped(tmp_path, template, limit):
    small = Limits(steps=1000, characters=10**6, memory_bytes=512 << 20, cpu_seconds=0.3)
    with mock.patch.object(Limits, "for_conversation", return_value=small):
        with pytest.raises(CheckpointError, match=f"past the limit of .*{limit}"):
            render_chat(with_template(tmp_path, template), MESSAGES)
        assert render_chat(with_template(tmp_path, "{{ messages | length }}"), MESSAGES) == "4"


def test_a_template_may_scan_the_conversation_for_each_message(tmp_path):
    template = "{% for a in messages %}{% for b in messages %}{% endfor %}{{ loop.revindex0 % 10 }}{% endfor %}"
    assert render_chat(with_template(tmp_path, template), MESSAGES * 300) == "9876543210" * 120
