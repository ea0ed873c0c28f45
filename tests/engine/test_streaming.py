"""Streams, interruptions and threads."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from paddle_infer import PaddleInferError, SamplingParams
from paddle_infer.generation.continuation import Continuation
from tests.generation.byte_tokenizers import TOKENIZERS, VOCAB_SIZE
from tests.support.oracle import TINY_LLAMA, random_model, random_prompts

PROMPTS = random_prompts([70, 5, 33, 20])
PARAMS = SamplingParams(max_new_tokens=30, ignore_eos=True, logprobs=True)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_joined_chunks_equal_the_generated_text(load, tmp_path, name):
    random_model("llama", **TINY_LLAMA | {"vocab_size": VOCAB_SIZE}).save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes(TOKENIZERS[name].files["tokenizer.json"])
    engine, reasons = load(source=tmp_path), set()
    for seed in range(30):
        params = replace(PARAMS, temperature=seed % 3, seed=seed, speculate=seed % 2 == 0)
        prompt = f"a日本 {seed}"
        stop = engine.generate(prompt, params)[0].text[9:12]
        for each in (params, replace(params, stop=stop or None)):
            (result,), chunks = engine.generate(prompt, each), list(engine.stream(prompt, each))
            assert "".join(chunks) == result.text
            assert [token for chunk in chunks for token in chunk.token_ids] == result.token_ids
            assert [chunk.result for chunk in chunks] == [None] * (len(chunks) - 1) + [result]
            assert not any(stop in result.text for stop in each.stop)
            reasons.add(result.finish_reason)
    assert reasons == {"stop", "length"}


def test_a_stream_computes_only_what_is_read_and_dropping_it_frees_its_blocks(engine, load):
    unread, stream = engine.stream(PROMPTS[1], PARAMS), engine.stream(PROMPTS[0], PARAMS)
    next(stream), next(stream)
    assert (engine.info.tokens_computed, engine.info.cache_blocks_held) == (71, 3)
    del stream, unread
    assert engine.info.cache_blocks_held == 0
    assert engine.generate(PROMPTS, PARAMS) == load().generate(PROMPTS, PARAMS)


def test_a_stream_may_be_collected_in_the_middle_of_a_step(engine, load, watch):
    streams = [engine.stream(PROMPTS[0], PARAMS)]
    next(streams[0])
    steps = watch(engine, lambda number: streams.clear())
    assert engine.generate(PROMPTS[1], PARAMS) == load().generate(PROMPTS[1], PARAMS)
    assert [len(runs) for runs in steps[:2]] == [2, 1]


def test_a_paused_stream_survives_preemption_by_other_calls(load):
    engine = load(blocks=4)
    streams = [engine.stream(prompt, PARAMS) for prompt in PROMPTS]
    chunks = [[next(stream)] for stream in streams]
    expected = engine.generate(PROMPTS, PARAMS)
    assert [[*head, *stream][-1].result for head, stream in zip(chunks, streams, strict=True)] == expected
    assert engine.info.preemptions > 0


def send_sigint():
    os.kill(os.getpid(), signal.SIGINT)


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def ctrl_c():
    """A process that a shell starts in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("interrupt", [send_sigint, raise_interrupt])
@pytest.mark.parametrize(
    "call",
    [
        lambda engine: engine.generate(PROMPTS, replace(PARAMS, num_beams=3)),
        lambda engine: list(engine.generate_iter(PROMPTS, PARAMS)),
        lambda engine: list(engine.stream(PROMPTS[0], PARAMS)),
        lambda engine: engine.logits(PROMPTS),
    ],
    ids=["generate", "generate_iter", "stream", "logits"],
)
def test_ctrl_c_ends_only_the_interrupted_call(load, watch, ctrl_c, interrupt, call):
    engine, expected = load(step_tokens=40), load().generate(PROMPTS, PARAMS)
    bystander = engine.stream(PROMPTS[1], PARAMS)
    next(bystander)
    steps = watch(engine, lambda number: number == 3 and interrupt())
    with pytest.raises(KeyboardInterrupt):
        call(engine)
    assert (len(steps), engine.info.cache_blocks_held) == (3, 1)
    assert list(bystander)[-1].result == expected[1]
    assert engine.generate(PROMPTS, PARAMS) == expected


def test_a_step_that_is_cut_short_while_its_logits_are_read_is_run_again(engine, monkeypatch):
    (expected,), bystander = engine.generate(PROMPTS[1], PARAMS), engine.stream(PROMPTS[1], PARAMS)
    next(bystander)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(engine._runner.backend, "draw", lambda *_: sys.exit())
        engine.generate(PROMPTS, PARAMS)
    assert list(bystander)[-1].result == expected


def test_a_request_whose_answers_are_lost_fails_rather_than_hangs(engine, monkeypatch):
    bystander = engine.stream(PROMPTS[1], PARAMS)
    next(bystander)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Continuation, "append", lambda *_: sys.exit())
        engine.generate(PROMPTS, PARAMS)
    assert engine.info.cache_blocks_held == 0
    with pytest.raises(PaddleInferError, match="interrupted"):
        list(bystander)


def test_an_error_in_the_runner_leaves_the_engine_usable(engine, load, watch):
    watch(engine, lambda number: 1 / (number - 2))
    with pytest.raises(ZeroDivisionError):
        engine.generate(PROMPTS, PARAMS)
    assert engine.generate(PROMPTS, PARAMS) == load().generate(PROMPTS, PARAMS)


def test_calls_from_several_threads_are_batched_and_get_their_own_answers(load, watch):
    engine, start = load(blocks=8, step_tokens=64), threading.Barrier(6)
    steps = watch(engine)

    def work(engine, seed):
        answers = []
        for prompt in random_prompts([40, 3, 70], seed=seed):
            params = replace(PARAMS, temperature=1, seed=seed)
            dropped = next(engine.stream(prompt, params)).token_ids
            streamed = list(engine.stream(prompt, params))[-1].result
            answers += [dropped, streamed, engine.score(prompt, dropped), engine.generate(prompt, params)]
        return answers

    def together(seed):
        start.wait()
        return work(engine, seed)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(together, range(6)))
    finally:
        sys.setswitchinterval(interval)
    assert answers == [work(load(), seed) for seed in range(6)]
    assert max(map(len, steps)) > 1
