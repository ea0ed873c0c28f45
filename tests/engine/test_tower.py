"""A tower of patches is shared fairly, in slices, and holds little for the requests that wait."""

import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import Engine, PaddleInferError, Prompt, RequestError, SamplingParams
from paddle_infer.engine import budget
from paddle_infer.engine.engine import core_of
from paddle_infer.engine.sequence import Group
from paddle_infer.processing.patching import PatchImage
from tests.support.paddleocr import IMAGE_TEXT
from tests.support.vision import random_image

LAYERS = 3
SMALL, MEDIUM, LARGE = (56, 56), (112, 84), (168, 112)  # 16, 48 and 96 patches.


def tokens(count):
    return SamplingParams(max_new_tokens=count, ignore_eos=True, logprobs=True)


@cache
def file(seed, size):
    random_image(seed, *size).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def prompt(*files):
    return Prompt(IMAGE_TEXT * len(files) + "OCR:", images=list(files))


def cut_short(content):
    """Its header is whole."""
    return content[: len(content) // 2]


def submit(engine, each, params=None, group=None):
    request = engine._generation_request(each, params or tokens(2))
    core_of(engine).submit([request], group)
    return request


def step(engine, count=1):
    for _ in range(count):
        core_of(engine).step(lambda: None)


def finish(engine, *requests):
    core_of(engine).run_until(lambda: all(request.outcome is not None for request in requests))
    return [request.outcome for request in requests]


@pytest.fixture
def load(load, tiny_paddleocr):
    return lambda **options: load(source=tiny_paddleocr[0], threads=1, **options)


@pytest.fixture(scope="module")
def plain(tiny_paddleocr):
    """An engine for prompts that run alone."""
    return Engine.from_pretrained(tiny_paddleocr[0], "float32", "cpu", threads=1, prefix_caching=False)


@pytest.fixture
def slices(monkeypatch):
    """Records each slice of an engine's tower as (the patches of each image, first layer, stop)."""

    def slices(engine):
        runner, seen, patches = engine._runner, [], weakref.WeakKeyDictionary()
        embed, run = runner.embed_patches, runner.run_tower

        def embedding(images):
            state = embed(images)
            patches[state] = [image.shape[0] * image.shape[1] for image in images]
            return state

        def running(state, first, stop):
            seen.append((patches[state], first, stop))
            run(state, first, stop)

        monkeypatch.setattr(runner, "embed_patches", embedding)
        monkeypatch.setattr(runner, "run_tower", running)
        return seen, patches

    return slices


@pytest.fixture
def decodings(monkeypatch):
    """The thread of each decoding."""
    threads, decode = [], PatchImage.decode
    monkeypatch.setattr(PatchImage, "decode", lambda self: threads.append(threading.current_thread()) or decode(self))
    return threads


def test_images_of_several_calls_are_packed_and_equal_ones_run_once(load, slices, plain):
    engine = load()
    seen, _ = slices(engine)
    prompts = [prompt(file(0, LARGE), file(1, SMALL)), prompt(file(2, MEDIUM)), prompt(file(1, SMALL))]
    results = finish(engine, *(submit(engine, each) for each in prompts))
    assert seen == [([96, 16, 48], 0, LAYERS)]
    assert results == [plain.generate(each, tokens(2))[0] for each in prompts]


def test_a_stream_gets_a_token_after_each_layer(load, slices):
    engine = load(step_tokens=32)
    seen, _ = slices(engine)
    stream = engine.stream(prompt(file(0, SMALL)), tokens(9))
    next(stream)
    seen.clear()
    request = submit(engine, prompt(file(1, LARGE)))
    for layer in range(LAYERS):
        assert len(next(stream).token_ids) == 1
        assert seen[layer:] == [([96], layer, layer + 1)]
    stream.close()
    finish(engine, request, submit(engine, prompt(file(2, LARGE))))
    assert seen[LAYERS] == ([96], 0, 2)  # With no stream, slices are longer.


def test_a_small_image_overtakes_a_large_one_which_still_goes_on(load, slices):
    engine = load(step_tokens=4)
    seen, _ = slices(engine)
    large = submit(engine, prompt(file(0, LARGE)))
    step(engine)
    finish(engine, large, *(submit(engine, prompt(file(seed, SMALL))) for seed in range(1, 9)))
    assert seen[:2] == [([96], 0, 1), ([16], 0, LAYERS)]
    assert seen.index(([96], 2, 3)) < len(seen) - 1


def test_a_call_does_not_wait_for_all_the_images_of_an_earlier_one(load):
    engine, group = load(step_tokens=16), Group()
    many = [submit(engine, prompt(file(seed, MEDIUM)), group=group) for seed in range(12)]
    step(engine)
    finish(engine, submit(engine, prompt(file(99, MEDIUM))))
    assert engine.info.tiles_encoded <= 5
    finish(engine, *many)


@pytest.mark.parametrize("one_call", [False, True])
def test_200_requests_wait_as_files_and_reserve_no_blocks(load, decodings, one_call):
    engine, group = load(blocks=130, step_tokens=16), Group() if one_call else None
    requests = [submit(engine, prompt(file(seed, MEDIUM)), tokens(4096), group) for seed in range(200)]
    scheduler = core_of(engine).scheduler
    for _ in range(100):
        step(engine)
        # Each prompt has 18 tokens, of which 17 count as ahead, and two lanes hold one request each.
        assert sum(len(each.tokens) == 18 and not each.computed for each in scheduler.sequences()) <= 8 * 16 // 17 + 2
        assert len(decodings) <= engine.info.tiles_encoded + 2
    assert engine.info.tiles_encoded > 10
    assert engine.info.preemptions == 0
    assert all(request.outcome is None for request in requests)
    core_of(engine).cancel(requests)


def test_the_tower_rests_while_the_decoder_has_no_room(load):
    engine = load(blocks=2, step_tokens=16)
    requests = [submit(engine, prompt(file(seed, MEDIUM)), tokens(40)) for seed in range(30)]
    finish(engine, requests[0])
    assert engine.info.tiles_encoded <= 2 + 8 * 16 // 17 + 2
    core_of(engine).cancel(requests)


def test_a_finished_request_keeps_no_features(load):
    engine = load()
    request = submit(engine, prompt(file(0, SMALL)), tokens(3))
    step(engine)
    features = weakref.ref(request.root.inputs.embeds)
    finish(engine, request)
    assert features() is None


def test_the_default_cache_on_a_cpu_is_small_but_holds_a_long_answer(load, monkeypatch):
    assert load().info.cache_bytes <= 384 << 20
    monkeypatch.setattr(budget, "_PAGE_CACHE_BYTES", 1)
    assert core_of(load()).cache_tokens == 16384


def test_bad_pixels_cost_only_their_own_prompt(load, plain):
    prompts = [prompt(file(0, SMALL)), prompt(file(1, SMALL), cut_short(file(2, LARGE))), prompt(file(1, SMALL))]
    engine = load()
    with pytest.raises(RequestError, match=r"^Prompt 1: Image 1: "):
        engine.generate(prompts, tokens(2))
    assert engine.info.tiles_encoded == 0
    first, error, last = engine.generate_iter(prompts, tokens(2))
    assert isinstance(error, RequestError) and str(error).startswith("Image 1: ")
    assert [first, last] == plain.generate(prompts[::2], tokens(2))


@pytest.mark.parametrize("part", ["embed_patches", "run_tower", "project"])
def test_an_image_that_fails_in_the_tower_costs_only_its_own_request(load, slices, plain, monkeypatch, part):
    engine = load()
    _, patches = slices(engine)
    working = getattr(engine._runner, part)

    def failing(first, *others):
        result = working(first, *others)
        if 96 in patches[result if part == "embed_patches" else first]:
            raise MemoryError("Too large.")
        return result

    monkeypatch.setattr(engine._runner, part, failing)
    prompts = [prompt(file(0, size)) for size in (SMALL, LARGE, MEDIUM)]
    first, error, last = finish(engine, *(submit(engine, each) for each in prompts))
    assert isinstance(error, MemoryError)
    assert [first, last] == plain.generate(prompts[::2], tokens(2))


def test_a_pack_that_is_interrupted_starts_again(load, plain, monkeypatch):
    engine, each = load(), prompt(file(0, LARGE))
    request, run = submit(engine, each), engine._runner.run_tower

    def interrupted(state, first, stop):
        run(state, first, first + 1)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(engine._runner, "run_tower", interrupted)
        step(engine)
    assert finish(engine, request) == plain.generate(each, tokens(2))


def test_cancelling_frees_the_pack_at_once(load, slices):
    engine = load(step_tokens=4)
    seen, packs = slices(engine)
    request = submit(engine, prompt(file(0, LARGE)))
    step(engine)
    assert len(packs) == 1
    core_of(engine).cancel([request])
    assert len(packs) == 0
    step(engine, 3)
    assert len(seen) == 1


def test_steps_go_on_while_a_worker_decodes(load, plain, decodings):
    engine, may_decode = load(step_tokens=16), threading.Event()
    prompts = [prompt(file(seed, MEDIUM)) for seed in range(6)]
    with ThreadPoolExecutor(1) as workers:
        workers.submit(may_decode.wait, 60)
        core_of(engine).decode_images_on(workers)
        requests = [submit(engine, each) for each in prompts]
        engine.generate("Text", tokens(3))
        assert not decodings
        may_decode.set()
        finish(engine, requests[0])
        assert len(decodings) <= engine.info.tiles_encoded + 2
        results = finish(engine, *requests)
    assert len(decodings) == 6 and threading.current_thread() not in decodings
    assert results == plain.generate(prompts, tokens(2))


FILES = st.builds(file, st.integers(0, 2), st.sampled_from([SMALL, MEDIUM, LARGE]))
BAD = cut_short(file(0, LARGE))
# A request: its files, its group, the steps until the next one comes, and the place of one to cancel then.
ARRIVALS = st.tuples(
    st.lists(FILES | FILES | st.just(BAD), max_size=3), st.integers(0, 2), st.integers(0, 4), st.integers(0, 15)
)


@pytest.mark.parametrize("threaded", [False, True])
def test_any_traffic_gives_each_request_its_own_answer(load, plain, threaded):
    engine = load(blocks=4, step_tokens=20)
    alone = cache(lambda files: plain.generate(prompt(*files), tokens(3))[0])

    @settings(max_examples=25)
    @given(st.lists(ARRIVALS, min_size=2, max_size=8))
    def check(arrivals):
        groups, requests, cancelled = [Group() for _ in range(3)], [], set()
        for files, group, steps, victim in arrivals:
            requests.append(submit(engine, prompt(*files), tokens(3), groups[group]))
            step(engine, steps)
            if victim < len(requests) and requests[victim].outcome is None:
                core_of(engine).cancel([requests[victim]])
                cancelled.add(victim)
        for index, ((files, *_), outcome) in enumerate(zip(arrivals, finish(engine, *requests), strict=True)):
            if index in cancelled:
                assert isinstance(outcome, PaddleInferError) and "cancelled" in str(outcome)
            elif BAD in files:
                label = f"Image {files.index(BAD)}: " if len(files) > 1 else ""
                assert isinstance(outcome, RequestError) and str(outcome).startswith(f"{label}The image is cut off")
            else:
                assert outcome == alone(tuple(files))

    with ThreadPoolExecutor(1) as workers:
        core_of(engine).decode_images_on(workers if threaded else None)
        check()
