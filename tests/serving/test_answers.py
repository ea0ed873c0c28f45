"""What the `openai` client gets, against Transformers and against the engine alone."""

import codecs
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

from paddle_infer import Engine, SamplingParams
from paddle_infer.processing.token_texts import TokenTexts
from tests.generation.byte_tokenizers import TOKENIZERS, VOCAB_SIZE
from tests.support.oracle import random_prompts, reference_greedy, reference_logits
from tests.support.server import CHAT, COMPLETIONS, MODEL, Brake, LocalServer, assert_error, events_of, user

TOKENIZER = TOKENIZERS["byte_level"]
IDS = {"return_token_ids": True, "ignore_eos": True}


@pytest.fixture
def complete(client):
    return partial(client.completions.create, model=MODEL, extra_body=IDS)


@pytest.fixture
def chat(client):
    return partial(client.chat.completions.create, model=MODEL, extra_body=IDS)


def true_logprobs(reference, token_ids):
    return log_softmax(reference_logits(reference, token_ids), -1)


def choices_of(stream, index=0):
    return [choice for event in stream for choice in event.choices if choice.index == index]


def test_lists_its_model(client):
    assert [model.id for model in client.models.list()] == [MODEL] == [client.models.retrieve(MODEL).id]


def test_every_form_of_prompt_gives_the_oracles_greedy_tokens(complete, reference):
    texts = ["ab é", "日本 b"]
    ids = [TOKENIZER.encode(text) for text in texts]
    expected = [reference_greedy(reference, each, 16) for each in ids]
    for prompt, count in ((texts[0], 1), (ids[0], 1), (texts, 2), (ids, 2)):
        answer = complete(prompt=prompt, temperature=0)
        assert [choice.token_ids for choice in answer.choices] == expected[:count]
        assert [(choice.index, choice.finish_reason) for choice in answer.choices] == [*enumerate(["length"] * count)]
        assert answer.choices[0].text == TOKENIZER.decode(expected[0]).rstrip("\ufffd")
        given, made = sum(map(len, ids[:count])), 16 * count
        assert answer.usage.to_dict() == {
            "prompt_tokens": given,
            "completion_tokens": made,
            "total_tokens": given + made,
        }
        assert (answer.object, answer.model) == ("text_completion", MODEL)


def test_chat_takes_roles_parts_and_an_earlier_answer(chat, reference):
    earlier = chat(messages=user("a"), max_tokens=3).choices[0].message
    parts = [{"type": "text", "text": "日"}, {"type": "text", "text": "本"}]
    messages = [{"role": "developer", "content": "b"}, earlier, {"role": "user", "name": "Al", "content": parts}]
    answer = chat(messages=messages, temperature=0, max_completion_tokens=5)
    prompt = TOKENIZER.encode(f"<s>system:b\n<s>assistant:{earlier.content}\n<s>userAl:日本\n<s>assistant:")
    assert answer.choices[0].token_ids == reference_greedy(reference, prompt, 5)
    assert (answer.object, answer.usage.prompt_tokens, earlier.role) == ("chat.completion", len(prompt), "assistant")


def test_chat_goes_on_to_the_end_of_the_context_by_default(chat):
    answer = chat(messages=user("?" * 470))
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (512, "length")


@pytest.mark.parametrize(
    ("fields", "params"),
    [
        ({}, {}),
        ({"top_p": 0.5, "temperature": 1.7}, None),
        ({"top_k": 3, "n": 3}, None),
        ({"min_p": 0.3}, None),
        ({"top_k": -1}, {}),
        ({"top_p": 0}, {"temperature": 0}),
        ({"temperature": 0, "frequency_penalty": -2}, None),
        ({"temperature": 0, "presence_penalty": -2}, None),
        ({"temperature": 0, "repetition_penalty": 0.3, "speculate": True}, None),
        ({"n": 2, "best_of": 5}, None),
        ({"stop_token_ids": list(range(60))}, None),
        ({"stop_token_ids": list(range(60)), "min_tokens": 9}, {"stop_token_ids": range(60), "min_new_tokens": 9}),
        (
            {"num_beams": 3, "n": 2, "length_penalty": 1},
            {"num_beams": 3, "n": 2, "length_penalty": 1, "temperature": 0},
        ),
    ],
    ids=str,
)
def test_fields_mean_what_the_engines_parameters_do(server, engine, fields, params):
    body = {"prompt": "ab", "seed": 7, "max_tokens": 12, "return_token_ids": True} | fields
    choices = json.loads(server.ask(COMPLETIONS, body)[1])["choices"]
    params = {"seed": 7, "max_new_tokens": 12, "temperature": 1} | (fields if params is None else params)
    (result,) = engine.generate("ab", SamplingParams(**params))
    assert [(choice["token_ids"], choice["text"], choice["finish_reason"]) for choice in choices] == [
        (each.token_ids, each.text, each.finish_reason) for each in result.candidates or [result]
    ]


def test_choices_are_numbered_prompt_by_prompt_and_all_are_counted(complete):
    alone = [complete(prompt=prompt, temperature=0, max_tokens=4).choices[0].token_ids for prompt in "ab"]
    answer = complete(prompt=["a", "b"], temperature=0, max_tokens=4, n=2)
    assert [(each.index, each.token_ids) for each in answer.choices] == [(n, alone[n // 2]) for n in range(4)]
    assert answer.usage.completion_tokens == 16
    assert complete(prompt="a", best_of=3, max_tokens=4).usage.completion_tokens == 12


def test_chat_logprobs_are_the_oracles(chat, reference):
    choice = chat(messages=user("ab"), max_tokens=40, seed=1, logprobs=True, top_logprobs=3).choices[0]
    prompt, token_texts = TOKENIZER.encode("<s>user:ab\n<s>assistant:"), TokenTexts(TOKENIZER)
    rows = true_logprobs(reference, prompt + choice.token_ids[:-1])[len(prompt) - 1 :]
    for entry, token, row in zip(choice.logprobs.content, choice.token_ids, rows, strict=True):
        best = np.argsort(-row)[:3].tolist()
        assert [each.logprob for each in (entry, *entry.top_logprobs)] == pytest.approx(row[[token, *best]], abs=1e-4)
        assert [bytes(each.bytes) for each in (entry, *entry.top_logprobs)] == [
            *map(token_texts.bytes_of, [token, *best])
        ]
    spelt = b"".join(
        bytes(each.bytes) for each, token in zip(choice.logprobs.content, choice.token_ids, strict=True) if token > 2
    )
    # An answer leaves out a last character that is unfinished.
    assert codecs.getincrementaldecoder("utf-8")("replace").decode(spelt) == choice.message.content


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_bytes_of_tokens_join_to_their_text(name):
    tokenizer, text = TOKENIZERS[name], "<s>" + "".join(map(chr, range(1, 700))) + " a 日本🙂\ufffd"
    token_texts = TokenTexts(tokenizer)
    assert b"".join(map(token_texts.bytes_of, tokenizer.encode(text))) == text.encode()
    assert token_texts.name(9999) == "token_id:9999"


@pytest.mark.parametrize("new_tokens", [0, 6])
def test_echo_scores_the_prompt_as_the_oracle_does(complete, reference, new_tokens):
    prompt = "<s>xyߐz" + "?" * 40
    choice = complete(prompt=prompt, max_tokens=new_tokens, seed=3, echo=True, logprobs=2).choices[0]
    tokens, found = TOKENIZER.encode(prompt) + choice.token_ids, choice.logprobs
    assert len(choice.token_ids) == new_tokens and choice.text.startswith(prompt)
    assert found.tokens[:6] == ["<s>", "x", "y", "bytes:\\xdf", "bytes:\\x90", "z"]
    assert found.text_offset[:7] == [0, 3, 4, 5, 5, 6, 7]
    assert found.token_logprobs[0] is None is found.top_logprobs[0]
    rows = true_logprobs(reference, tokens[:-1])
    assert found.token_logprobs[1:] == pytest.approx(rows[range(len(rows)), tokens[1:]], abs=1e-4)
    for top, token, row in zip(found.top_logprobs[1:], tokens[1:], rows, strict=True):
        expected = dict.fromkeys([*np.argsort(-row)[:2], token])
        assert list(top.values()) == pytest.approx(row[list(expected)], abs=1e-4)


def test_offsets_count_from_the_prompts_start(complete):
    choice = complete(prompt="ab 日", max_tokens=40, seed=2, logprobs=0).choices[0]
    found, text = choice.logprobs, "ab 日" + choice.text
    assert found.text_offset[0] == 4
    assert found.top_logprobs == [dict([pair]) for pair in zip(found.tokens, found.token_logprobs, strict=True)]
    whole = [pair for pair in zip(found.tokens, found.text_offset, strict=True) if len(pair[0]) == 1]
    assert len(whole) > 10 and all(text[offset] == token for token, offset in whole)


def test_lm_evals_score_is_whole_when_the_next_token_is_eos(client, engine, reference):
    texts = random_prompts([60] * 40, VOCAB_SIZE)
    ends = (
        text[: at + 1] for text in texts for at in np.flatnonzero(reference_logits(reference, text).argmax(-1) == 2)
    )
    prompts = [next(prompt for prompt in ends if len(prompt) > 3), texts[0]]
    answer = client.completions.create(model=MODEL, prompt=prompts, temperature=0, max_tokens=1, logprobs=1, echo=True)
    assert [choice.finish_reason for choice in answer.choices] == ["stop", "length"]
    assert answer.choices[0].logprobs.tokens[-1] == "</s>"
    for choice, prompt in zip(answer.choices, prompts, strict=True):
        scores = choice.logprobs.token_logprobs[2:-1]  # It drops the context, and the one new token.
        rows = true_logprobs(reference, prompt)[1:-1]
        assert scores == pytest.approx(rows[range(len(rows)), prompt[2:]], abs=1e-4)
        assert scores == pytest.approx(engine.score(prompt[:2], prompt[2:])[0], abs=1e-4)


@settings(max_examples=40)
@given(
    prompt=st.sampled_from(["ab é", [5], [[1, 40, 41], [7, 2]], ["a", "日本 b"]]),
    search=st.sampled_from(
        [{}, {"n": 3}, {"n": 2, "temperature": 0}, {"n": 2, "best_of": 4}, {"n": 2, "num_beams": 3}]
    ),
    ending=st.sampled_from([{"stop_token_ids": list(range(0, 256, 4))}, {"stop": list("abcdefghijklmnop")}, {}]),
    options=st.fixed_dictionaries({"echo": st.booleans(), "stream": st.booleans(), "seed": st.integers(0, 99)}),
)
def test_every_token_of_a_completion_has_its_entry(running_server, reference, prompt, search, ending, options):
    streamed = options["stream"] and search.keys().isdisjoint(("best_of", "num_beams"))
    body = {"prompt": prompt, "max_tokens": 8, "logprobs": 1, "return_token_ids": True} | search | ending | options
    _, reply = running_server.ask(COMPLETIONS, body | {"stream": streamed, "stream_options": {"include_usage": True}})
    events = events_of(reply)[:-1] if streamed else [json.loads(reply)]
    prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    prompts = [TOKENIZER.encode(each) if isinstance(each, str) else each for each in prompts]
    generated = 0
    for index, ids in enumerate(each for each in prompts for _ in range(search.get("n", 1))):
        pieces = [choice for event in events for choice in event["choices"] if choice["index"] == index]
        tokens = ids + [token for piece in pieces for token in piece["token_ids"]]
        expected = [None, *true_logprobs(reference, tokens[:-1])[range(len(tokens) - 1), tokens[1:]]]
        expected = expected if options["echo"] else expected[len(ids) :]
        found = {name: [each for piece in pieces for each in piece["logprobs"][name]] for name in pieces[0]["logprobs"]}
        assert found["token_logprobs"] == pytest.approx(expected, abs=1e-4)
        assert {len(values) for values in found.values()} == {len(expected)}
        assert found["text_offset"] == sorted(found["text_offset"])
        if "stop" not in ending and options["echo"]:
            assert found["text_offset"][-1] <= sum(len(piece["text"]) for piece in pieces)
        generated += len(tokens) - len(ids)
    counted = events[-1]["usage"]["completion_tokens"]
    assert counted > generated if "best_of" in search else counted == generated


def test_a_chat_scores_its_content_and_not_the_token_that_ends_it(chat):
    ask = partial(chat, messages=user("a"), max_tokens=5, seed=1, logprobs=True)
    last = ask().choices[0].token_ids[2]
    answer = ask(extra_body={"stop_token_ids": [last]})
    (choice,) = answer.choices
    assert (choice.finish_reason, len(choice.logprobs.content), answer.usage.completion_tokens) == ("stop", 2, 3)


def test_a_chat_stream_adds_up_to_the_whole_answer(chat):
    ask = partial(chat, messages=user("a"), n=3, seed=4, max_tokens=30, logprobs=True, top_logprobs=2)
    text = ask().choices[1].message.content
    stop = text[8:11]
    whole = ask(stop=stop)
    assert (whole.choices[1].message.content, whole.choices[1].finish_reason) == (text[: text.index(stop)], "stop")
    *events, last = ask(stop=stop, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(event.id, event.object, event.usage) for event in events} == {(last.id, "chat.completion.chunk", None)}
    for choice in whole.choices:
        *pieces, end = choices_of(events, choice.index)
        assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [entry for piece in pieces for entry in piece.logprobs.content] == choice.logprobs.content
        assert (end.finish_reason, {piece.finish_reason for piece in pieces}) == (choice.finish_reason, {None})


def test_a_completion_stream_adds_up_to_the_whole_answer(complete):
    ask = partial(complete, prompt=["ab", "?" * 50, "a"], n=2, seed=5, echo=True, logprobs=1)
    events = list(ask(stream=True))
    for choice in ask().choices:
        pieces = choices_of(events, choice.index)
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
        for name, expected in choice.logprobs:
            assert [value for piece in pieces for value in getattr(piece.logprobs, name)] == expected


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_continuous_usage_counts_each_choice_so_far(server, path):
    texts = ["a", "?" * 9] if path == COMPLETIONS else ["<s>user:a\n<s>assistant:"]
    body = {"prompt": texts} if path == COMPLETIONS else {"messages": user("a")}
    body |= {"stream": True, "n": 2, "max_tokens": 6, "seed": 1, "stop": None} | IDS
    options = {"include_usage": True, "continuous_usage_stats": True}
    *events, last, _ = events_of(server.ask(path, body | {"stream_options": options})[1])
    lengths, sent = [len(TOKENIZER.encode(text)) for text in texts], Counter()
    for event in events:
        (choice,) = event["choices"]
        sent[choice["index"]] += len(choice.get("token_ids", []))
        given, made = lengths[choice["index"] // 2], sent[choice["index"]]
        assert event["usage"] == {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], sum(lengths) + 12 * len(texts))
    # As in vLLM, it needs include_usage.
    *events, _ = events_of(server.ask(path, body | {"stream_options": {"continuous_usage_stats": True}})[1])
    assert events and not any("usage" in event for event in events)


def test_a_token_is_sent_before_the_next_is_computed(server, engine):
    with Brake(engine) as brake:
        response = server.start(CHAT, {"messages": user("a"), "stream": True, "max_tokens": 3} | IDS).getresponse()
        assert response.headers["Content-Type"].startswith("text/event-stream")
        for _ in range(2):
            brake.allow(1)
            (event,) = events_of(response.readline() + response.readline())
            assert len(event["choices"][0]["token_ids"]) == 1
    assert events_of(response.read())[-1] == "[DONE]"


def assert_sixteen_streams_equal_their_answers_alone(server):
    prompts = random_prompts(range(3, 100, 6), VOCAB_SIZE)[:16]
    with server.client() as client, ThreadPoolExecutor(16) as pool:

        def stream(number):
            options = {"max_tokens": 10 + number, "temperature": number % 2, "seed": number, "logprobs": 0}
            events = client.completions.create(
                model=MODEL, prompt=prompts[number], stream=True, extra_body=IDS, **options
            )
            pieces = choices_of(events)
            tokens = [
                pair for each in pieces for pair in zip(each.token_ids, each.logprobs.token_logprobs, strict=True)
            ]
            return "".join(each.text for each in pieces), tokens

        with Brake(server.engine) as brake:
            together = pool.map(stream, range(16))
            server.wait_for_submissions(16)
            brake.allow()
            together = list(together)
        assert max(brake.batches) == 16
        assert together == [stream(number) for number in range(16)]
    return together


def test_sixteen_streams_equal_their_answers_alone_from_a_checkpoint_and_an_export(server, engine, tmp_path):
    expected = assert_sixteen_streams_equal_their_answers_alone(server)
    engine.export(tmp_path / "export")
    with LocalServer(Engine.from_pretrained(tmp_path / "export")) as exported:
        assert assert_sixteen_streams_equal_their_answers_alone(exported) == expected


def test_a_model_with_no_tokenizer_serves_token_ids(tiny_folder, tiny_reference):
    with LocalServer(Engine.from_pretrained(tiny_folder)) as server:
        body = {"prompt": [5, 6], "temperature": 0, "max_tokens": 4, "logprobs": 1, "echo": True} | IDS
        (choice,) = json.loads(server.ask(COMPLETIONS, body)[1])["choices"]
        assert choice["token_ids"] == reference_greedy(tiny_reference, [5, 6], 4)
        assert choice["logprobs"]["tokens"][0] == "token_id:5"
        assert_error(server.ask(CHAT, {"messages": user("a")}), 400, "no tokenizer")
