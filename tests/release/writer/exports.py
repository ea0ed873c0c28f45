"""Writes the exports, and their answers once Transformers has confirmed them."""

import json
from typing import NamedTuple

import numpy as np

from paddle_infer import Engine, SamplingParams
from tests.cuda.emulated_gpu import emulated_gpu
from tests.release.answers import engine_prompt, first_logits, pooled_outputs
from tests.release.frozen_sets import NEW_TOKENS, TOLERANCES
from tests.release.writer.checkpoints import save_checkpoint
from tests.release.writer.examples import clear_examples
from tests.support.encoder_models import reference_embedder, reference_reranker
from tests.support.oracle import relative_error

_QUERY, _TEXTS = "Who sat?", ["The cat sat on a mat, in a quiet room.", "Five dogs jump!", "7"]


class Recipe(NamedTuple):
    family: str
    backend: str
    weights: str
    loop: bool = False
    ranks: int = 1

    def __str__(self):
        return "-".join([self.backend, self.weights, self.family, *["loop"] * self.loop, *["ranks"] * (self.ranks > 1)])


RECIPES = [
    Recipe("llama", "cpu", "float32"),
    Recipe("gemma2", "cpu", "float16"),
    Recipe("llama", "cpu", "bfloat16"),
    Recipe("phi", "cpu", "int8"),
    Recipe("llama", "cpu", "int4", loop=True),
    Recipe("opt", "cpu", "int8"),
    Recipe("gpt2", "portable", "float32"),
    Recipe("llama", "cuda", "bfloat16"),
    Recipe("llama", "cuda", "int4"),
    Recipe("blip-2", "cpu", "float16"),
    Recipe("idefics", "cpu", "float16"),
    Recipe("idefics3", "cpu", "float16"),
    Recipe("paligemma", "cpu", "float16"),
    Recipe("gemma2", "cpu", "float16", ranks=2),
    Recipe("llama", "cpu", "uint4"),
    Recipe("t5", "cpu", "float32"),
    Recipe("embedder", "cpu", "int8"),
    Recipe("reranker", "cpu", "float16"),
    Recipe("paddleocr", "cpu", "float16"),
]


def write_gpu_exports(recipes, root, scratch):
    with emulated_gpu():
        for recipe in recipes:
            write_export(recipe, root, scratch)


def write_export(recipe, root, scratch):
    checkpoint = save_checkpoint(recipe.family, source := scratch / str(recipe), recipe.weights)
    folder, expected = root / "exports" / str(recipe), root / "expected" / str(recipe)
    loaded = Engine.from_pretrained(source, recipe.weights, recipe.backend, 1, tensor_parallel=recipe.ranks)
    loaded.export(folder, loop=recipe.loop)
    engine = Engine.from_pretrained(folder, threads=1)
    expected.mkdir(parents=True)
    tolerance = TOLERANCES[recipe.weights]
    if "generate" in engine.info.jobs:
        examples = enumerate(_examples(checkpoint, lambda example: _answer(engine, example)[1] > 2 * tolerance))
        rows = [_write_example(engine, example, expected / str(index), tolerance) for index, example in examples]
    else:
        rows = _pooled_rows(engine, source, tolerance)
    (expected / "examples.json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def _pooled_rows(engine, source, tolerance):
    if "embed" in engine.info.jobs:
        rows = [{"text": text} for text in _TEXTS]
        expected = reference_embedder(source).encode(_TEXTS)
    else:
        rows = [{"query": _QUERY, "text": text} for text in _TEXTS]
        expected = reference_reranker(source).predict([(_QUERY, text) for text in _TEXTS])
    found = pooled_outputs(engine, rows)
    error, spread = relative_error(found, expected), relative_error(found[::-1], found)
    print(f"{source.name}: {error:.1e} from sentence-transformers, and a spread of {spread:.2f}")
    assert error < 2 * tolerance < spread  # So one text's answer would not pass for another's.
    return [row | {"output": output} for row, output in zip(rows, found.tolist(), strict=True)]


def _examples(checkpoint, stays_clear):
    """The long ones cross a block of the cache, and any sliding window. Quantising can narrow an example's margin."""
    if checkpoint.processor:
        kinds = [{"words": 7, "with_image": True}, {"words": 3, "with_image": True}]
    else:
        kinds = [{"words": 9}, {"words": 5, "chat": bool(checkpoint.tokenizer.chat_template)}]
    return [next(filter(stays_clear, clear_examples(checkpoint, **kind))) for kind in kinds]


def _answer(engine, example):
    """The result, and the least lead of its tokens, relative to the largest logit."""
    params = SamplingParams(max_new_tokens=NEW_TOKENS, top_logprobs=2)
    [result] = engine.generate([engine_prompt(engine, example)], params)
    lead = min(max(top.values()) - min(top.values()) for top in result.top_logprobs)
    return result, lead / np.abs(example.logits).max()


def _write_example(engine, example, stem, tolerance):
    prompt, (result, margin) = engine_prompt(engine, example), _answer(engine, example)
    arrays = {"logits": first_logits(engine, [prompt], [example.inputs["input_ids"][0].tolist()])[0]}
    error = relative_error(arrays["logits"], example.logits[0])
    print(f"{stem.parent.name}: {error:.1e} from Transformers, and a margin of {margin:.2f}")
    assert (result.token_ids, result.text) == (example.token_ids, example.text)
    assert error < 2 * tolerance < margin  # The error includes the rounding of the weights.
    if example.image:
        example.image.save(stem.with_suffix(".png"))
    if example.image and "image_grid_thw" not in example.inputs:
        pixels = example.inputs["pixel_values"].numpy()
        arrays["pixels"] = pixels.reshape(-1, *pixels.shape[-3:])
    if "image_attention_mask" in example.inputs:
        arrays["sees_image"] = example.inputs["image_attention_mask"][0, :, 0].numpy().astype(bool)
    np.savez_compressed(stem, **arrays)
    row = {"prompt": example.prompt, "chat": example.chat, "prompt_ids": example.inputs["input_ids"][0].tolist()}
    return row | {"token_ids": example.token_ids, "text": example.text}
