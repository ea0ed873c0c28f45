"""Calls share the engine. Waits are counted in steps, tokens and tiles."""

import pytest

from paddle_infer import Prompt, SamplingParams
from paddle_infer.engine.engine import core_of
from tests.support.oracle import TINY_LLAMA, random_model, random_prompts
from tests.support.vision import build, random_image

SHORT = [3, 1, 4, 1, 5, 9, 2, 6]


def tokens(count, **others):
    return SamplingParams(max_new_tokens=count, ignore_eos=True, **others)


@pytest.fixture(scope="module")
def long_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    random_model("llama", **TINY_LLAMA | {"max_position_embeddings": 8192}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def vision_folder(tmp_path_factory):
    build("blip-2", folder := tmp_path_factory.mktemp("vision"))
    return folder


def begun(engine, prompts, params):
    """A call that has had its first step, and that goes on whenever another call steps."""
    results = engine.generate_iter([[0], *prompts], [tokens(1), *[params] * len(prompts)])
    next(results)
    return results


def work_of(engine, call):
    """The steps and the tokens that the engine computes until the call returns."""
    before = engine.info
    call()
    return engine.info.steps - before.steps, engine.info.tokens_computed - before.tokens_computed


def test_a_short_prompt_passes_a_long_one(load, long_folder):
    engine, prompts = load(source=long_folder, threads=1), random_prompts([4000])
    long = begun(engine, prompts, tokens(2, logprobs=True))
    assert work_of(engine, lambda: engine.generate(SHORT, tokens(1)))[0] == 1
    assert engine.info.tokens_computed < 4000 / 5  # With the step that was running when it came.
    assert list(long) == load(source=long_folder, threads=1).generate(prompts, tokens(2, logprobs=True))


def test_a_stream_gets_a_token_from_each_small_step_beside_a_long_prompt(load, long_folder):
    engine = load(source=long_folder, threads=1)
    long, stream = begun(engine, random_prompts([2000]), tokens(1)), engine.stream(SHORT, tokens(8))
    next(stream)
    assert [work_of(engine, stream.__next__) for _ in range(7)] == [(1, 1 + 128)] * 7
    stream.close()
    assert work_of(engine, long.__next__)[0] == 1  # Alone again, it takes whole steps.


def test_long_prompts_end_one_after_another_and_share_their_prefix(load, long_folder):
    engine, (prefix,) = load(source=long_folder, threads=1), random_prompts([1024])
    core = core_of(engine)
    requests = [core.requests.generation(core.prompts.encode([*prefix, end]), tokens(1)) for end in range(4)]
    for request in requests:
        core.submit([request])
    core.run_until(lambda: all(request.outcome for request in requests))
    assert engine.info.tokens_computed == 1024 + 4


def test_a_long_conversation_whose_start_is_cached_counts_as_short(load, long_folder):
    engine, (history, other) = load(source=long_folder, threads=1), random_prompts([1600, 1500])
    engine.generate(history, tokens(1))
    long = begun(engine, [other], tokens(1))
    assert work_of(engine, lambda: engine.generate(history + SHORT, tokens(1)))[0] == 1
    long.close()


@pytest.mark.parametrize("blocks", [None, 20], ids=["with room", "with a full cache"])
def test_a_wide_call_shares_each_step_and_still_ends(load, blocks):
    prompts, params = random_prompts([9] * 64), tokens(5, n=16, temperature=1, seed=0)
    engine = load(blocks=blocks, threads=1)
    wide = begun(engine, prompts, params)
    for _ in range(3):
        assert work_of(engine, lambda: engine.generate(SHORT * 5, tokens(4)))[0] == 4
    assert list(wide) == load(threads=1).generate(prompts, params)


def test_a_call_that_needs_the_whole_cache_ends_beside_one_that_never_does(load):
    engine = load(blocks=4, threads=1)
    core = core_of(engine)
    endless = engine.generate_iter(iter(lambda: SHORT, None), tokens(3))
    next(endless)
    large = core.requests.generation(core.prompts.encode([7] * 120), tokens(8))
    core.submit([large])
    for _ in range(600):  # It reads 512 prompts ahead, and those came first.
        next(endless)
    assert len(large.outcome.token_ids) == 8
    endless.close()


def recomputed_by_round(engine, rounds):
    """Six users take turns. Counts the tokens of their prefixes that pass the model in each round."""
    prefixes = random_prompts([896] * 6)

    def one_round(number):
        for prefix in prefixes:
            engine.generate(prefix + [number] * 4, tokens(1))

    return [work_of(engine, lambda number=number: one_round(number))[1] - 6 * 4 for number in range(rounds)]


def test_the_prefix_cache_uses_a_budget_that_was_given(load, long_folder):
    assert recomputed_by_round(load(source=long_folder, threads=1, blocks=200), 2) == [6 * 896, 0]


def test_by_default_the_prefix_cache_grows_for_prefixes_that_come_again(load, long_folder):
    assert recomputed_by_round(load(source=long_folder, threads=1), 4)[2:] == [0, 0]


def test_by_default_it_does_not_grow_for_prefixes_that_do_not(engine):
    for prompt in random_prompts([128] * 40):
        engine.generate(prompt, tokens(1))
    assert engine.info.cache_bytes_used <= (2048 + 128) // 32 * engine._runner.block_bytes


def test_images_are_encoded_a_tile_at_a_time_in_turns_until_their_request_is_cancelled(load, vision_folder):
    engine = load(source=vision_folder, threads=1)
    core, stream = core_of(engine), engine.stream(SHORT, tokens(20))
    prompt = Prompt("A", images=[random_image(seed) for seed in range(7)])
    seven = core.requests.generation(core.prompts.encode(prompt), tokens(1))
    core.submit([seven])
    for tiles in (1, 2):
        next(stream)
        assert engine.info.tiles_encoded == tiles
    engine.generate(Prompt("B", images=[random_image(7)]), tokens(1))
    assert engine.info.tiles_encoded == 2 + 3  # Its own tile, and one of the others before and after.
    core.cancel([seven])
    list(stream)
    assert engine.info.tiles_encoded == 5


@pytest.mark.parametrize("method", ["embed_images", "generate"])
def test_a_stream_goes_on_between_the_tiles_of_another_call(load, vision_folder, method):
    engine, images = load(source=vision_folder, threads=1), [random_image(seed) for seed in range(4)]
    stream = engine.stream(SHORT, tokens(5))
    next(stream)
    engine.embed_images(images) if method == "embed_images" else engine.generate(Prompt(images=images), tokens(1))
    assert work_of(engine, lambda: list(stream)) == (0, 0)


@pytest.mark.parametrize("method", ["generate", "generate_iter"])
def test_the_prompts_of_one_call_start_together_once_their_images_are_encoded(load, vision_folder, method):
    engine = load(source=vision_folder, threads=1)
    list(getattr(engine, method)([Prompt("A", images=[random_image(seed)]) for seed in range(4)], tokens(3)))
    assert (engine.info.tiles_encoded, engine.info.steps) == (4, 3)


def test_an_error_in_the_tower_ends_only_its_own_call(load, vision_folder, monkeypatch):
    engine, prompt = load(source=vision_folder, threads=1), Prompt("A", images=[random_image(0)])
    bystander = engine.stream(SHORT, tokens(5))
    next(bystander)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine._runner, "encode_tile", lambda _: 1 / 0)
        list(engine.stream(prompt, tokens(2)))
    assert len(list(bystander)[-1].result.token_ids) == 5
    assert engine.generate(prompt, tokens(2)) == load(source=vision_folder, threads=1).generate(prompt, tokens(2))
