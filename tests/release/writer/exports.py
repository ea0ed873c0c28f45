"""Writes the exports, and their answers once Transformers has confirmed them."""

import json
from typing import NamedTuple

import numpy as np

from paddle_infer import Engine, SamplingParams
from tests.cuda.emulated_gpu import emulated_gpu
from tests.release.answers import engine_prompt
from tests.release.frozen_sets import NEW_TOKENS, TOLERANCES
from tests.release.writer.checkpoints import save_checkpoint
from tests.release.writer.examples import clear_examples
from tests.support.oracle import relative_error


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
]


def write_gpu_exports(root, scratch):
    with emulated_gpu():
        for recipe in RECIPES:
            if recipe.backend == "cuda":
                write_export(recipe, root, scratch)


def write_export(recipe, root, scratch):
    checkpoint = save_checkpoint(recipe.family, source := scratch / str(recipe))
    folder, expected = root / "exports" / str(recipe), root / "expected" / str(recipe)
    loaded = Engine.from_pretrained(source, recipe.weights, recipe.backend, 1, tensor_parallel=recipe.ranks)
    loaded.export(folder, loop=recipe.loop)
    engine = Engine.from_pretrained(folder, threads=1)
    expected.mkdir(parents=True)
    rows = [
        _write_example(engine, example, expected / str(index), TOLERANCES[recipe.weights])
        for index, example in enumerate(_examples(checkpoint))
    ]
    (expected / "examples.json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def _examples(checkpoint):
    """The long ones cross a block of the cache, and any sliding window."""
    if checkpoint.processor:
        kinds = [{"words": 7, "with_image": True}, {"words": 3, "with_image": True}]
    else:
        kinds = [{"words": 9}, {"words": 5, "chat": True}]
    return [next(clear_examples(checkpoint, **kind)) for kind in kinds]


def _write_example(engine, example, stem, tolerance):
    prompt = engine_prompt(engine, example)
    [result] = engine.generate([prompt], SamplingParams(max_new_tokens=NEW_TOKENS, top_logprobs=2))
    arrays = {"logits": engine.logits([prompt])[0][-1]}
    error = relative_error(arrays["logits"], example.logits[0])
    margin = min(max(top.values()) - min(top.values()) for top in result.top_logprobs) / np.abs(example.logits).max()
    print(f"{stem.parent.name}: {error:.1e} from Transformers, and a margin of {margin:.2f}")
    assert (result.token_ids, result.text) == (example.token_ids, example.text)
    assert error < 2 * tolerance < margin  # The error includes the rounding of the weights.
    if example.image:
        example.image.save(stem.with_suffix(".png"))
        pixels = example.inputs["pixel_values"].numpy()
        arrays["pixels"] = pixels.reshape(-1, *pixels.shape[-3:])
    if "image_attention_mask" in example.inputs:
        arrays["sees_image"] = example.inputs["image_attention_mask"][0, :, 0].numpy().astype(bool)
    np.savez_compressed(stem, **arrays)
    row = {"prompt": example.prompt, "chat": example.chat, "prompt_ids": example.inputs["input_ids"][0].tolist()}
    return row | {"token_ids": example.token_ids, "text": example.text}
