"""What a compiled grammar allows, against jsonschema, re and Pydantic. No model runs."""

import gc
import json
import pickle
import random
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import RequestError, SamplingParams
from paddle_infer.generation.grammars import compiler
from paddle_infer.generation.grammars.compiler import check_grammar, compile_grammar
from paddle_infer.processing.detokenizer import Detokenizer
from paddle_infer.processing.tokenizer import Tokenizer, load_tokenizer
from tests.generation.byte_tokenizers import TOKENIZERS, VOCAB_SIZE
from tests.processing.test_family_tokenizers import FOLDERS
from tests.support.schemas import DIGIT, FLAG, SCHEMAS, Owner, record

BYTES, EOS = TOKENIZERS["byte_level"], 2


def matcher_of(tokenizer=BYTES, size=VOCAB_SIZE, ends=(EOS,), **constraint):
    card = SimpleNamespace(vocab_size=size, eos_token_ids=ends)
    return compile_grammar(SamplingParams(**constraint), tokenizer, card)


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")).tolist()


def random_answers(count, tokenizer=BYTES, **options):
    rng = random.Random(0)
    for _ in range(count):
        matcher, tokens = matcher_of(tokenizer, **options), []
        while not matcher.is_accepting() or not (matcher.is_stopped() or rng.random() < 0.3):
            tokens.append(rng.choice(allowed(matcher)))
            assert matcher.consume_token(tokens[-1])
        yield Detokenizer(tokenizer, tokenizer.some_word).push(tokens)


def accepts(text, **constraint):
    matcher = matcher_of(**constraint)
    return matcher.consume_tokens(BYTES.encode(text)) and matcher.is_accepting()


@pytest.mark.parametrize("name", SCHEMAS)
def test_random_answers_fit_the_schema(name):
    validator = jsonschema.Draft202012Validator(SCHEMAS[name], format_checker=jsonschema.FormatChecker())
    for tokenizer in TOKENIZERS.values():
        for answer in random_answers(20, tokenizer, json_schema=SCHEMAS[name]):
            validator.validate(json.loads(answer))


def test_a_pydantic_class_reads_its_answers():
    pets = {type(Owner.model_validate_json(answer).pet).__name__ for answer in random_answers(30, json_schema=Owner)}
    assert pets == {"Cat", "Dog"}


@pytest.mark.parametrize("kind", ["qwen merges", "ernie spaced", "gemma pieces", "phi3 json"])
def test_each_kind_of_tokenizer_spells_what_the_grammar_saw(tmp_path, kind):
    FOLDERS[kind](tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    size = max(token for token in range(5000) if tokenizer.piece(token)) + 9  # Embeddings are often padded.
    pattern = r" the  keeper\n(e\u0301|é|<s>|<\|im_end\|>)[ a-z日🙂]{3}.{4}"
    for answer in random_answers(30, tokenizer, size=size, ends=(), regex=pattern):
        assert re.fullmatch(pattern, answer)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.text(st.characters(codec="utf-8") | st.sampled_from('"\\/\x7f\n|'), min_size=1), min_size=1))
def test_choices_are_taken_literally(choices):
    assert all(accepts(choice, choices=choices) for choice in choices)
    assert set(random_answers(5, choices=choices)) <= set(choices)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record(a=DIGIT, b=FLAG), '{"a": 1,"b":true}', ['{"a":  1,"b":true}', '{\n"a":1,"b":true}']),
        ({"properties": {"a": DIGIT}}, '{"a":1}', ['{"b":1}', "1"]),
        (record(a=DIGIT) | {"additionalProperties": True}, '{"a":1,"b":[]}', ['{"b":[]}']),
        ({"properties": {"a": DIGIT}, "additionalProperties": True}, '{"b":"x"}', [r'{"\u0061":"x"}']),
        ({"properties": {"/": DIGIT}, "additionalProperties": True}, r'{"b":"\n"}', [r'{"\/":"x"}']),
        ({"const": "\x01\n"}, r'"\u0001\n"', ['""']),
        ({"const": "\x7f"}, r'"\u007f"', ['""']),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, "2", ["1"]),
        ({"$ref": "#/$defs/a%20b", "$defs": {"a b": DIGIT}}, "1", ["true"]),
        ({"pattern": r"^\S$"}, '"é"', ['"\u3000"']),
        ({"type": "object", "properties": {}, "required": ["a"]}, '{"a":1}', ["{}"]),
        (record(a=DIGIT) | {"anyOf": [record(b=FLAG)]}, '{"a":1,"b":true}', ['{"a":1}']),
        ({"type": "object"}, '{"a": [1, {"b": null}]}', ["[]", '{"a": [1,  2]}', "{} "]),
        ({"format": "date"}, '"2000-02-29"', ['"1900-02-29"', '"2023-02-29"', '"0000-01-01"']),
        ({"type": "integer", "maximum": 2**53 + 3}, "12", [str(2**53 + 4)]),
        ({"pattern": r"^\W\D$"}, '"-é"', ['"é-"', '"-\u0661"']),
    ],
)
def test_the_edges_of_a_schema(schema, good, bad):
    assert [text for text in [good, *bad] if accepts(text, json_schema=schema)] == [good]


def chain(links):
    return {"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(links)} | {links: {}}}


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json_schema": record(tags={"uniqueItems": True})}, "#/properties/tags, the keyword uniqueItems"),
        ({"json_schema": {"anyOf": [{"not": {}}]}}, "#/anyOf/0, the keyword not"),
        ({"json_schema": {"x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json_schema": {"oneOf": [DIGIT, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"oneOf": [record(k={"const": 1}), record(k={"enum": [1, 2]})]}}, "oneOf"),
        ({"json_schema": {"type": "string", "format": "path"}}, "format"),
        ({"json_schema": {"pattern": "(?=a)"}}, "in pattern, .*look-around"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, r"in \$ref, .*absent"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "minimum"),
        ({"json_schema": {"minimum": 2**60}}, "minimum"),
        ({"json_schema": {"enum": [[2**53 + 1]]}}, "enum"),
        ({"json_schema": {"multipleOf": 0}}, "multipleOf"),
        ({"json_schema": {"properties": {"name": "string"}}}, "schema at #/properties/name"),
        ({"json_schema": {"patternProperties": {"a": {}, "b": {}}}}, "patternProperties"),
        ({"json_schema": {"enum": []}}, "enum"),
        ({"json_schema": {"minProperties": 2}}, "minProperties"),
        ({"json_schema": {"type": "str"}}, "type"),
        ({"json_schema": {"properties": [], "required": 1}}, "properties|required"),
        ({"json_schema": '{"items":' * 40 + "{}" + "}" * 40}, "32 schemas deep"),
        ({"json_schema": chain(5000)}, "too long a chain"),  # It overflows llguidance's stack.
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "a" * 200_001}, "limit is 200,000"),
        ({"grammar": "start: absent"}, "absent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_with_or_without_a_model(constraint, cause):
    [name] = constraint
    for attempt in (lambda: matcher_of(**constraint), lambda: check_grammar(SamplingParams(**constraint))):
        with pytest.raises(RequestError, match=rf"\A{name} .*({cause}).*\Z"):
            attempt()


def test_compiling_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(compiler, "_CPU_SECONDS", 0.01)
    with pytest.raises(RequestError, match="processor time"):
        matcher_of(regex="((a{1000}){1000}){1000}")


def test_a_slow_grammar_keeps_no_other_waiting(monkeypatch):
    trial, started, released = compiler._trial, threading.Event(), threading.Event()

    def held_trial(name, *arguments):
        if name == "regex":
            started.set()
            assert released.wait(60)
        return trial(name, *arguments)

    monkeypatch.setattr(compiler, "_trial", held_trial)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(accepts, "slow", regex="slow")
        assert started.wait(60) and accepts("quick", choices=["quick"]) and not slow.done()
        released.set()
        assert slow.result()


def test_a_grammar_that_no_token_starts_is_refused():
    with pytest.raises(RequestError, match="allows no text"):
        matcher_of(json_schema={"$ref": "#"})


def test_special_tokens_are_allowed_only_by_name_or_id():
    check_grammar(SamplingParams(grammar="start: <s> | <[0]>"))
    assert allowed(matcher_of(grammar="start: <s> | <[0]>")) == [0, 1]
    anything = allowed(matcher_of(regex="(?s:.*)"))
    assert [token for token in anything if not BYTES.gives_text(token)] == [EOS]


def test_a_grammar_is_compiled_once_and_each_matcher_is_new(monkeypatch):
    first = matcher_of(choices=["once"])
    first.consume_tokens(BYTES.encode("once"))
    monkeypatch.setattr(compiler, "_trial", None)
    assert first.is_accepting() and not matcher_of(choices=["once"]).is_accepting()


def test_the_cache_keeps_no_tokenizer_alive():
    tokenizer = Tokenizer(BYTES.files)
    matcher_of(tokenizer, regex="a")
    reference = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert reference() is None


def test_each_form_of_a_value_gives_the_same_parameters():
    schema = Owner.model_json_schema()
    forms = [(Owner, {3: 1, 1: -2}), (schema, {"1": -2.0, "3": 1}), (json.dumps(schema, indent=2), [(1, -2), (3, 1)])]
    [params] = {SamplingParams(json_schema=form, logit_bias=bias) for form, bias in forms}
    assert pickle.loads(pickle.dumps(params)) == params
