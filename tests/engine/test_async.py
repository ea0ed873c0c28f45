"""agenerate and astream."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from paddle_infer import BackendError, Prompt, TooLongError

PROMPTS = [[5 + row, 6, 7] for row in range(4)]
SHORT = {"max_new_tokens": 12, "ignore_eos": True}
LONG = {"max_new_tokens": 100, "ignore_eos": True}
PATIENCE = 60


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def until(holds):
    while not holds():
        await asyncio.sleep(0.001)


async def chunks_of(stream):
    return [chunk async for chunk in stream]


@pytest.fixture
def gate(engine, watch):
    """Each step waits for a permit, and `gate.steps` has those that have begun."""
    permits = threading.Semaphore(0)
    permits.steps = watch(engine, lambda _: permits.acquire(timeout=PATIENCE))
    yield permits
    permits.release(1000)


def test_the_answers_are_those_of_the_blocking_calls(load, chat_folder):
    engine, sampled = load(source=chat_folder), {"temperature": 1, "seed": 2, **SHORT}
    prompts = ["Once upon", "a time"]
    assert run(engine.agenerate(prompts, **sampled)) == engine.generate(prompts, **sampled)
    chunks = run(chunks_of(engine.astream(prompts[0], **sampled)))  # On another event loop.
    [expected] = engine.generate(prompts[0], **sampled)
    assert ("".join(chunks), chunks[-1].result) == (expected.text, expected)
    assert run(engine.agenerate([])) == []
    with pytest.raises(TooLongError, match="Prompt 1: "):
        run(engine.agenerate([[5], [5] * 100_000]))


def test_prompts_with_images(load, tiny_blip2_t5):
    engine = load(source=tiny_blip2_t5[0])
    images = np.random.default_rng(0).integers(0, 256, (2, 20, 20, 3), np.uint8)
    prompts = [Prompt(text="a photo", images=[image]) for image in images]
    assert run(engine.agenerate(prompts, **SHORT)) == engine.generate(prompts, **SHORT)


def test_coroutines_and_threads_share_steps_and_the_loop_runs_during_one(engine, gate):
    async def together(threads):
        first = asyncio.create_task(engine.agenerate(PROMPTS[:2], **SHORT))
        await until(lambda: gate.steps)
        streamed = asyncio.create_task(chunks_of(engine.astream(PROMPTS[2], **SHORT)))
        blocking = asyncio.wrap_future(threads.submit(engine.generate, PROMPTS[3], **SHORT))
        await until(lambda: len(engine._core._arrivals) == 2)
        gate.release(1000)
        return [*await first, (await streamed)[-1].result, *await blocking]

    with ThreadPoolExecutor(1) as threads:
        results = run(together(threads))
    assert [len(step) for step in gate.steps] == [2, *[4] * 11, 2]
    assert results == engine.generate(PROMPTS, **SHORT)


@pytest.mark.parametrize("how", ["agenerate", "astream", "aclose"])
def test_the_blocks_are_free_when_a_cancellation_returns(engine, gate, how):
    async def cancel():
        stream = engine.astream(PROMPTS[0], **LONG)
        work = {"agenerate": lambda: engine.agenerate(PROMPTS, **LONG), "astream": lambda: chunks_of(stream)}
        task = asyncio.ensure_future(work.get(how, stream.__anext__)())
        gate.release()
        await until(lambda: len(gate.steps) == 2)
        if how == "aclose":
            await task
            task = asyncio.ensure_future(stream.aclose())
        else:
            task.cancel()
        await until(lambda: engine._core._cancellations)
        assert engine.info.cache_blocks_held and not task.done()
        gate.release(1000)
        await asyncio.wait([task])
        assert (engine.info.cache_blocks_held, engine.info.steps, task.cancelled()) == (0, 2, how != "aclose")

    run(cancel())


def test_a_stream_ends_with_its_event_loop(engine, gate):
    loop, stream = asyncio.new_event_loop(), engine.astream(PROMPTS[0], **LONG)
    gate.release()
    loop.run_until_complete(stream.__anext__())
    loop.close()
    gate.release(1000)
    run(until(lambda: not engine.info.cache_blocks_held))
    assert engine.info.steps <= 2


def test_closing_the_engine_fails_those_that_wait(engine, gate):
    async def close():
        waiting = asyncio.gather(
            engine.agenerate(PROMPTS, **LONG),
            chunks_of(engine.astream(PROMPTS[0], **LONG)),
            asyncio.to_thread(engine.generate, PROMPTS, **LONG),
            return_exceptions=True,
        )
        await until(lambda: gate.steps)
        closing = asyncio.create_task(asyncio.to_thread(engine.close))
        await until(lambda: engine.closed)
        gate.release(1000)
        await closing
        return await waiting

    assert [type(error) for error in run(close())] == [BackendError] * 3
    assert engine.info.cache_blocks_held == 0


def test_the_loop_gets_several_passes_between_steps_that_hold_the_gil(engine, watch, monkeypatch):
    monkeypatch.setattr(engine._core, "steps_hold_gil", True)
    monkeypatch.setattr("paddle_infer.engine.loop_turns._LONGEST_TURN", PATIENCE)
    passes, seen = [0], []
    watch(engine, lambda _: seen.append(passes[0]))

    async def count():
        task = asyncio.create_task(engine.agenerate(PROMPTS, **SHORT))
        while not task.done():
            passes[0] += 1
            await asyncio.sleep(0)

    run(count())
    assert np.diff(seen).min() >= 5
