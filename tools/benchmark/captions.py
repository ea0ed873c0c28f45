"""Times a SmolVLM caption against Transformers: `python -m tools.benchmark.captions`."""

import itertools
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import transformers
import typer
from PIL import Image

from paddle_infer import Engine, Prompt, SamplingParams
from paddle_infer.checkpoint.source import find_folder

from .measuring import Repeats, TableFile, Threads, markdown_table, medians_of_turns, publish, yes_or_no

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this image."
# scikit-image's. The first is timed. It is square, so that --grid N makes N x N tiles of it.
PHOTOS = [Path(str(files("skimage") / "data" / name)) for name in ("astronaut.png", "chelsea.png", "coffee.png")]
TARGETS = {"bfloat16": 1.4, "int8": 2.2}  # the least speed, over that of the faster Transformers
HEADINGS = (
    "Engine",
    "Weights",
    "Caption (s)",
    "Speed over the faster Transformers",
    "Target, at least",
    "Met",
    "Mean KL",
)


class Reference:
    """Transformers, with its default attention."""

    def __init__(self, dtype: str, grid: int) -> None:
        folder = find_folder(MODEL)
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=getattr(torch, dtype))
        self._processor = transformers.AutoProcessor.from_pretrained(folder)
        self._tiling = {"do_image_splitting": grid > 1}
        if grid > 1:
            self._tiling["size"] = {"longest_edge": grid * 512}
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
        self._text = self._processor.apply_chat_template(messages, add_generation_prompt=True)

    def inputs(self, photo: Path) -> transformers.BatchFeature:
        images = [Image.open(photo).convert("RGB")]
        return self._processor(text=self._text, images=images, return_tensors="pt", **self._tiling).to(
            self._model.dtype
        )

    @torch.inference_mode()
    def caption(self, photo: Path, new_tokens: int) -> list[int]:
        output = self._model.generate(**self.inputs(photo), min_new_tokens=new_tokens, max_new_tokens=new_tokens)
        return output[0, -new_tokens:].tolist()

    @torch.inference_mode()
    def caption_with_logits(self, photo: Path, most_tokens: int) -> tuple[list[int], np.ndarray]:
        output = self._model.generate(
            **self.inputs(photo), max_new_tokens=most_tokens, output_logits=True, return_dict_in_generate=True
        )
        return output.sequences[0, -len(output.logits) :].tolist(), torch.cat(output.logits).numpy()


def _load(weights: str, grid: int, threads: int) -> Engine:
    tiles = 1 if grid == 1 else grid * grid + 1
    # With the prefix cache on, each run would save the next one its prompt.
    return Engine.from_pretrained(MODEL, weights, threads=threads, device="cpu", prefix_caching=False, max_tiles=tiles)


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _time_ours(engine: Engine, photo: Path, new_tokens: int, expected: transformers.BatchFeature) -> float:
    params = SamplingParams(max_new_tokens=new_tokens, min_new_tokens=new_tokens)
    tiles_before, start = engine.info.tiles_encoded, time.perf_counter()
    [result] = engine.generate([engine.caption_prompt(photo, QUESTION)], params)
    seconds = time.perf_counter() - start
    work = (engine.info.tiles_encoded - tiles_before, result.prompt_tokens, len(result.token_ids))
    theirs = (expected["pixel_values"].shape[1], expected["input_ids"].shape[1], new_tokens)
    if work != theirs:
        raise RuntimeError(f"the tiles, prompt tokens and new tokens are {work}, but {theirs} in Transformers")
    return seconds


def _marked_copy(photo: Path, turn: int, folder: Path) -> Path:
    """The engine remembers the features of recent images, so each turn gets a photo with a corner of its own."""
    image = Image.open(photo).convert("RGB")
    image.paste((turn % 256, turn // 256, 0), (0, 0, 16, 16))
    image.save(copy := folder / photo.name)
    return copy


def _divergences(engine: Engine, photo: Path, caption: list[int], reference_logits: np.ndarray) -> list[float]:
    """KL(reference || engine) in nats, at each token of the reference's caption."""
    prompt = engine.caption_prompt(photo, QUESTION)
    continued = Prompt(token_ids=[*prompt.token_ids, *caption[:-1]], images=prompt.images)
    expected, actual = (
        torch.tensor(logits).double().log_softmax(-1)
        for logits in (reference_logits, engine.logits([continued])[0][-len(caption) :])
    )
    return (expected.exp() * (expected - actual)).sum(-1).tolist()


def main(
    grid: Annotated[int, typer.Option(min=1, max=4, help="Above 1: GRID x GRID tiles and the global one.")] = 1,
    new_tokens: Annotated[int, typer.Option(min=1, help="The length of the caption.")] = 32,
    repeats: Repeats = 3,
    photos: Annotated[int, typer.Option(min=1, max=len(PHOTOS), help="Photos to measure quality on.")] = len(PHOTOS),
    threads: Threads = 2,
    output: TableFile = Path("build/benchmark/captions.md"),
) -> None:
    """Time one SmolVLM-256M caption, from the file to the last token, and measure the distance from float32."""
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    references = {dtype: Reference(dtype, grid) for dtype in ("float32", "bfloat16")}
    engines = {weights: _load(weights, grid, threads) for weights in TARGETS}
    expected = references["float32"].inputs(PHOTOS[0])

    with tempfile.TemporaryDirectory() as folder:
        fresh_photos = (_marked_copy(PHOTOS[0], number, Path(folder)) for number in itertools.count())

        def turn() -> list[float]:
            photo = next(fresh_photos)
            theirs = [_seconds(partial(reference.caption, photo, new_tokens)) for reference in references.values()]
            return theirs + [_time_ours(engine, photo, new_tokens, expected) for engine in engines.values()]

        medians = medians_of_turns(turn, repeats)
    theirs, ours = medians[: len(references)], medians[len(references) :]

    captions = {photo: references["float32"].caption_with_logits(photo, new_tokens) for photo in PHOTOS[:photos]}
    rows = [
        ["Transformers", dtype, f"{seconds:.2f}", f"{min(theirs) / seconds:.2f}", "", "", ""]
        for dtype, seconds in zip(references, theirs, strict=True)
    ]
    for (weights, engine), seconds in zip(engines.items(), ours, strict=True):
        speed, target = min(theirs) / seconds, TARGETS[weights]
        divergence = np.concatenate([_divergences(engine, photo, *each) for photo, each in captions.items()]).mean()
        cells = (f"{seconds:.2f}", f"{speed:.2f}", f"{target}", yes_or_no(speed >= target), f"{divergence:.2g}")
        rows.append(["paddle-infer", weights, *cells])
    publish(
        output,
        f"Tiles: {expected['pixel_values'].shape[1]}. Prompt tokens: {expected['input_ids'].shape[1]}. "
        f"New tokens: {new_tokens}. Threads: {threads}.",
        markdown_table(HEADINGS, rows, text_columns=(0, 1, -2)),
    )


if __name__ == "__main__":
    typer.run(main)
