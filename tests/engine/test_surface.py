"""The conveniences of Engine: keywords, tokens, batches of chats, progress, closing, reprs and a quiet import."""

import json
import shutil
import sys
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from paddle_infer import BackendError, Engine, Prompt, RequestError, Result, SamplingParams, TooLongError
from paddle_infer.options import EngineOptions
from tests.support.command import run_python

PROMPTS = [[5, 6, 7], [8, 9]]


@pytest.fixture(scope="module")
def chatting(chat_folder):
    return Engine.from_pretrained(chat_folder, "float32", "cpu")


def test_keywords_are_fields_and_win_over_params(engine):
    params = SamplingParams(max_new_tokens=5, temperature=1, top_k=7, seed=1)
    expected = engine.generate(PROMPTS, params)
    assert engine.generate(PROMPTS, max_new_tokens=5, temperature=1, top_k=7, seed=1) == expected
    assert engine.generate(PROMPTS, "top_k(7)", max_new_tokens=5, seed=1) == expected
    others = SamplingParams(max_new_tokens=9, temperature=1, top_k=7)
    assert list(engine.generate_iter(PROMPTS, iter([others, "top_k(7)"]), max_new_tokens=5, seed=1)) == expected
    assert [*engine.stream(PROMPTS[0], others, max_new_tokens=5, seed=1)][-1].result == expected[0]


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [("temprature", "mean temperature"), ("max_tokens", "mean max_new_tokens"), ("do_sample", "Set temperature")],
)
def test_a_misspelt_keyword_names_the_nearest_at_the_call(chatting, keyword, advice):
    for call in (chatting.generate, chatting.generate_iter, chatting.stream, chatting.astream):
        with pytest.raises(RequestError, match=advice):
            call("Hi", **{keyword: 1})
    with pytest.raises(TypeError, match=advice):
        chatting.chat([{"role": "user", "content": "Hi"}], **{keyword: 1})
    with pytest.raises(RequestError, match="mean cache_bytes"):
        Engine.from_pretrained("unread", cache_size=1)


def test_the_usual_spellings(load):
    assert EngineOptions("bf16", device="cuda:0", cache_bytes="512M") == EngineOptions(
        "bfloat16", device="gpu:0", cache_bytes=512 << 20
    )
    info = load("fp16", cache_bytes="1M").info
    assert info.weights == "float16" and 1 << 19 < info.cache_bytes <= 1 << 20
    assert SamplingParams(top_k=-1) == SamplingParams()


@pytest.fixture(scope="module")
def their_tokenizer(chat_folder):
    return PreTrainedTokenizerFast.from_pretrained(chat_folder)


@given(st.lists(st.text() | st.just("</s>"), max_size=4).map("".join), st.booleans())
def test_tokens_are_those_of_transformers(chatting, their_tokenizer, text, flag):
    ids = chatting.tokenize(text, add_special_tokens=flag)
    assert ids == their_tokenizer.encode(text, add_special_tokens=flag)
    expected = their_tokenizer.decode(ids, skip_special_tokens=flag)
    assert chatting.detokenize(np.array(ids, np.int64), skip_special_tokens=flag) == expected


def test_tokenize_counts_what_is_too_long_for_a_prompt(chatting, engine):
    text = "once upon " * 5000
    assert len(chatting.tokenize(text)) > chatting.info.context_length
    with pytest.raises(TooLongError):
        chatting.generate(text)
    for wrong in (lambda: chatting.detokenize([10**6]), lambda: chatting.tokenize(["a"]), lambda: engine.tokenize("a")):
        with pytest.raises(RequestError):
            wrong()


def test_conversations_run_as_one_batch(chatting, watch):
    conversations = [[{"role": "user", "content": text}] for text in ("Hi", "Once upon a time")]
    alone = [chatting.chat(each, max_new_tokens=4, ignore_eos=True) for each in conversations]
    steps = watch(chatting)
    assert chatting.chat(conversations, max_new_tokens=4, ignore_eos=True) == alone
    assert [len(step) for step in steps] == [2] * 4
    with pytest.raises(RequestError, match="Conversation 1: "):
        chatting.chat([conversations[0], []])


def test_a_bar_shows_when_asked_for_or_for_a_long_batch_on_a_terminal(engine, capsys, monkeypatch):
    def shown(prompts=PROMPTS, **keywords):
        engine.generate(prompts, max_new_tokens=2, **keywords)
        return capsys.readouterr().err

    monkeypatch.setattr("paddle_infer.progress._BATCH_PATIENCE_SECONDS", 0)
    assert not shown() and "2/2" in shown(progress=True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "/2" in shown() and not shown(progress=False) and not shown(PROMPTS[0])
    monkeypatch.setattr("paddle_infer.progress._BATCH_PATIENCE_SECONDS", 600)
    assert not shown()


def test_closing_frees_the_weights_and_the_cache(chat_folder):
    with Engine.from_pretrained(chat_folder) as engine:
        stream = engine.stream("Hi", ignore_eos=True)
        next(stream)
        held = [weakref.ref(each) for each in (engine._runner.network, engine._core.stepper._cache._storage)]
    assert [each() for each in held] == [None, None]
    for call in (lambda: list(stream), lambda: engine.generate("Hi"), lambda: engine.logits("Hi"), engine.check_alive):
        with pytest.raises(BackendError, match="closed"):
            call()
    engine.close()
    assert engine.info.steps and engine.detokenize(engine.tokenize("Hi")) == "Hi" and repr(engine).endswith("closed>")


def test_closing_from_within_a_step_takes_effect_after_it(tiny_folder, monkeypatch):
    """As a signal handler would."""
    engine = Engine.from_pretrained(tiny_folder)
    runner = weakref.ref(engine._runner)
    monkeypatch.setattr(engine._runner.backend, "use_threads", lambda _: engine.close())
    with pytest.raises(BackendError, match="closed"):
        engine.generate(PROMPTS, ignore_eos=True)
    assert runner() is None


def test_reprs_are_short(engine):
    assert repr(SamplingParams(temperature=0.7, stop="x")) == "SamplingParams(temperature=0.7, stop=('x',))"
    assert (
        repr(Result("Hi", [4], "stop", 2)) == "Result(text='Hi', token_ids=[4], finish_reason='stop', prompt_tokens=2)"
    )
    assert len(repr(Result("x" * 9000, [4] * 9000, "stop", 2, [-0.123456789] * 9000))) < 450
    assert repr(Prompt(embeds=np.ones((9, 64)), images=[bytes(999)])) == (
        "Prompt(embeds=<float64 array of shape (9, 64)>, images=[<999 bytes>])"
    )
    assert repr(engine).startswith("<Engine llama, float32 (")


UNTOUCHED = """
import json, logging, os, sys
from concurrent.futures import ThreadPoolExecutor
def state():
    return [dict(os.environ), logging.root.level, len(logging.root.handlers)]
before = state()
import paddle_infer.serving.app
from paddle_infer import Engine
Engine.from_pretrained(sys.argv[1], threads=1).generate([5, 6], max_new_tokens=2)
def threads_started_by_a_product():
    import paddle
    ones, threads = paddle.ones([600, 600]), len(os.listdir("/proc/self/task"))
    ones @ ones
    return len(os.listdir("/proc/self/task")) - threads
print(json.dumps([before, state(), ThreadPoolExecutor().submit(threads_started_by_a_product).result()]))
"""


def test_importing_and_loading_leave_the_process_as_it_was(tiny_folder, tmp_path):
    for program in ("cat", "grep", "which"):  # What Paddle's import runs. It finds no ccache among them.
        (tmp_path / program).symlink_to(shutil.which(program))
    outcome = run_python("-c", UNTOUCHED, tiny_folder, PATH=str(tmp_path))
    assert (outcome.code, outcome.err) == (0, "")
    before, after, threads = json.loads(outcome.out)
    assert before == after
    assert threads == 0 or "OMP_NUM_THREADS" in before[0]  # Paddle's default of one thread must still hold.
