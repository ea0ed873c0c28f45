"""Asks a frozen export its examples, in each documented way, and checks the answers."""

import numpy as np
import paddle

from paddle_infer import Prompt, SamplingParams
from paddle_infer.ops import load_native_ops
from tests.release.frozen_sets import NEW_TOKENS
from tests.support.oracle import relative_error
from tests.support.t5 import runner_logits

# The temperature, top_k, top_p and min_p of a loop's rows. Each leaves only the best token, in another way.
_ONLY_THE_BEST = [(0, 0, 1, 0), (5, 1, 1, 0), (5, 0, 1e-4, 0), (5, 0, 1, 0.999)]


def engine_prompt(engine, example):
    if example.chat:
        return engine.chat_prompt([{"role": "user", "content": example.prompt}])
    return Prompt(text=example.prompt, images=[example.image] if example.image else None)


def first_logits(engine, prompts, prompt_ids):
    """For each prompt's first new token. An encoder-decoder has no `logits`, so its runner is asked."""
    if not (encoder := engine._runner.card.encoder):
        return [logits[-1] for logits in engine.logits(prompts)]
    starts = [[encoder.decoder_start_token_id] * 2] * len(prompts)
    return [logits[0] for logits in runner_logits(engine._runner, prompt_ids, starts)]


def pooled_outputs(engine, rows):
    texts = [row["text"] for row in rows]
    return engine.rerank(rows[0]["query"], texts) if "query" in rows[0] else engine.embed(texts)


def assert_engine_answers(engine, export):
    if export.is_pooled:
        rows = export.rows()
        expected = np.float32([row["output"] for row in rows])
        assert relative_error(pooled_outputs(engine, rows), expected) < export.tolerance
        return
    examples = export.examples()
    prompts = [engine_prompt(engine, example) for example in examples]
    results = engine.generate(prompts, SamplingParams(max_new_tokens=NEW_TOKENS))
    all_logits = first_logits(engine, prompts, [example.prompt_ids for example in examples])
    for example, logits, result in zip(examples, all_logits, results, strict=True):
        assert result.prompt_tokens == len(example.prompt_ids)
        assert (result.token_ids, result.text) == (example.token_ids, example.text)
        assert relative_error(logits, example.logits) < export.tolerance


def assert_step_answers(export):
    """With Paddle alone and the inputs by position, as docs/reference/programs.md shows."""
    predictor, model = _predictor(export, "model"), export.model
    for example in export.examples():
        features = _features(export, example) if example.image else None
        cross_attends = example.sees_image is not None
        tokens = np.int32(example.prompt_ids)
        embeds = np.zeros((1, model["embedding_width"]), np.float32)
        if example.image and not cross_attends:
            tokens[tokens == model["vision"]["image_token_id"]] = -1 - np.arange(len(features))
            embeds = features
        prefix_length = len(tokens) if example.image and model["family"] == "paligemma" else 0
        cache = paddle.zeros([model["cache"]["layers"], 3, *model["cache"]["block_shape"]], model["cache"]["dtype"])
        past, rows = 0, []
        for _ in range(NEW_TOKENS):
            new = tokens[past:]
            positions = np.arange(past, len(tokens))
            layout = [positions, [0, len(new)], [past], [prefix_length], [[2, 0, 1]], [len(new) - 1]]
            inputs = [*map(paddle.to_tensor, [new, embeds, *map(np.int32, layout)]), cache]
            if cross_attends:
                sees = example.sees_image.take(positions, mode="clip")  # New tokens see what the last one does.
                inputs += map(paddle.to_tensor, [features, np.int32([[0, len(features) * each] for each in sees])])
            rows.append(predictor.run(inputs)[0].numpy()[0].copy())
            past, tokens = len(tokens), np.int32([*tokens, rows[-1].argmax()])
        assert tokens[-NEW_TOKENS:].tolist() == example.token_ids
        assert relative_error(rows[0], example.logits) < export.tolerance


def assert_loop_answers(export):
    """With Paddle alone, and the inputs in the order of docs/reference/programs.md."""
    examples = export.examples()
    batch = [examples[row % len(examples)] for row in range(len(_ONLY_THE_BEST))]
    lengths = [len(example.prompt_ids) for example in batch]
    counts = [NEW_TOKENS] * (len(batch) - 1) + [2]
    temperature, top_k, top_p, min_p = np.float32(_ONLY_THE_BEST).T
    inputs = {
        "input_ids": np.int32([(example.prompt_ids + [0] * max(lengths))[: max(lengths)] for example in batch]),
        "lengths": np.int32(lengths),
        "max_new_tokens": np.int32(counts),
        "min_new_tokens": np.int32([0] * len(batch)),
        "stop_token_ids": np.int32(export.model["eos_token_ids"]),
        "temperature": temperature,
        "top_k": np.int32(top_k),
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": np.float32([1] * len(batch)),
        "frequency_penalty": np.float32([0] * len(batch)),
        "presence_penalty": np.float32([0] * len(batch)),
        "uniforms": np.random.default_rng(0).random((len(batch), NEW_TOKENS), np.float32),
    }
    predictor = _predictor(export, "loop", weights="model")
    assert predictor.get_input_names() == list(inputs)
    tokens, written = predictor.run([paddle.to_tensor(np.ascontiguousarray(values)) for values in inputs.values()])
    assert written.tolist() == counts
    for example, row, count in zip(batch, tokens.tolist(), counts, strict=True):
        assert row == example.token_ids[:count] + [-1] * (NEW_TOKENS - count)


def _features(export, example):
    predictor = _predictor(export, "vision")
    return np.concatenate([predictor.run([paddle.to_tensor(tile)])[0].numpy().copy() for tile in example.pixels])


def _predictor(export, program, weights=None):
    if export.backend != "portable":
        load_native_ops(threads=1)
    config = paddle.inference.Config(
        f"{export.folder}/{program}.json", f"{export.folder}/{weights or program}.pdiparams"
    )
    config.switch_ir_optim(False)
    config.disable_onednn()
    config.disable_glog_info()
    return paddle.inference.create_predictor(config)
