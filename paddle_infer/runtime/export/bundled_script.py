"""Generates with the model in this folder. It needs Paddle, but neither paddle-infer nor a compiler.

    python run.py "504 3575 282" "17 9"               Each prompt is token ids, and so is each answer.
    python run.py --text "The capital of France is"   This also needs `pip install tokenizers`.

The prompts run as one batch, as they are: no chat template is applied. Each answer is one line of JSON.
A program of your own can import `load_program` and `generate`.
"""

import argparse
import ctypes
import functools
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "No ccache found")  # Nothing is compiled here.
    import paddle

FOLDER = Path(__file__).resolve().parent
MANIFEST = json.loads((FOLDER / "paddle_infer.json").read_bytes())
MODEL, BLOCK_TOKENS = MANIFEST["model"], MANIFEST["block_tokens"]
_register_once = functools.cache(paddle.base.core.load_op_meta_info_and_register_op)


def load_ops(threads: int | None = None) -> None:
    """Registers the op library with Paddle. `threads` holds for the calling thread."""
    release = MANIFEST["written_by"]["paddle"]
    if paddle.__version__ != release:  # Paddle has no stable C++ interface, so another release could crash.
        raise ValueError(
            f"The ops in {FOLDER} were built for Paddle {release}, but this is Paddle {paddle.__version__}. "
            f"Install Paddle {release}, or export the model again under this release."
        )
    path = FOLDER / f"libpaddle_infer_ops-{release}.so"
    check_files(path.name)
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise ValueError(
            f"The ops do not load on this machine ({error}). Export the model on one with the same kind of "
            "processor, the same Paddle package, and a Linux that is no newer."
        ) from None
    library.paddle_infer_startup_error.restype = library.paddle_infer_cuda_problem.restype = ctypes.c_char_p
    on_gpu = MODEL["backend"] == "cuda"
    if problem := library.paddle_infer_startup_error() or (on_gpu and library.paddle_infer_cuda_problem(0)):
        raise ValueError(problem.decode())
    _register_once(os.fsencode(path))
    library.paddle_infer_set_threads(threads or min(len(os.sched_getaffinity(0)), 256))
    paddle.set_device("gpu:0" if on_gpu else "cpu")


def check_files(*names: str) -> None:
    for name in names:
        if not (FOLDER / name).is_file() or (FOLDER / name).stat().st_size != MANIFEST["files"][name]:
            raise ValueError(f"{FOLDER / name} is missing, cut off or changed. Copy the whole folder again.")


def load_program(name: str = "model", threads: int | None = None) -> Any:
    """Returns a predictor for one of the manifest's `programs`, which also lists its inputs."""
    load_ops(threads)
    files = f"{name}.json", f"{'model' if name == 'loop' else name}.pdiparams"
    check_files(*files)
    config = paddle.inference.Config(*(os.fsencode(FOLDER / file) for file in files))
    config.enable_custom_passes([], True)  # A pass could turn the cache's in-place update into a copy.
    config.delete_pass("constant_folding_pass")
    config.disable_onednn()
    config.disable_glog_info()
    if MODEL["backend"] == "cuda":
        config.enable_use_gpu(100, 0)
    return paddle.inference.create_predictor(config)


def pack(texts: Sequence[list[int]], pasts: Sequence[int], tables: np.ndarray, encoding: bool = False) -> list[Any]:
    """A step's inputs before the cache. Of each text, the tokens that are not yet cached lie end to end."""
    ids, positions, offsets = [], [], [0]
    for text, past in zip(texts, pasts, strict=True):
        is_long = len(text) > MODEL.get("rotary_switch", len(text))  # Phi-3 then takes its second rotary table.
        ids += text[past:]
        positions += [-1 - position if is_long else position for position in range(past, len(text))]
        offsets.append(len(ids))
    prefixes = [len(text) if encoding else 0 for text in texts]
    wanted_rows = range(len(ids)) if encoding else [end - 1 for end in offsets[1:]]
    ids_input, *layout = map(integers, (ids, positions, offsets, pasts, prefixes, tables, wanted_rows))
    return [ids_input, paddle.zeros([1, MODEL["embedding_width"]], "float32"), *layout]


def integers(values: Any) -> Any:
    return paddle.to_tensor(np.array(values, np.int32))


def allocate(lengths: Sequence[int]) -> tuple[Any, np.ndarray]:
    """Returns a cache for sequences of these lengths, and a row of its blocks for each."""
    counts = np.array([-(-length // BLOCK_TOKENS) for length in lengths])
    tables = np.minimum(np.arange(counts.max()), counts[:, None] - 1) + (counts.cumsum() - counts)[:, None]
    spec = MODEL["cache"]
    return paddle.zeros([spec["layers"], int(counts.sum()), *spec["block_shape"]], spec["dtype"]), tables


def generate(
    step: Any,
    prompts: Sequence[list[int]],
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    encoder: Any = None,
) -> list[list[int]]:
    """Returns each prompt's new tokens, with its stop token. `step` and T5's `encoder` are from `load_program`."""
    if MODEL.keys() & {"vision", "embedding", "reranker"}:
        raise ValueError("This script generates only with models of text. Feed this one through `load_program`.")
    if (encoder is None) == ("encoder" in MODEL):
        raise ValueError("Give `encoder` if the folder has encoder.json, and only then.")
    if not (max_new_tokens >= 1 and 0 <= temperature <= 1e6 and 0 < top_p <= 1):
        raise ValueError("max_new_tokens must be at least 1, temperature from 0 to 1e6, and top_p in (0, 1].")
    longest, vocabulary = MODEL.get("encoder", MODEL)["context_length"], MODEL["vocab_size"]
    for number, prompt in enumerate(prompts, 1):
        if not 1 <= len(prompt) <= longest:
            raise ValueError(f"Prompt {number} has {len(prompt)} tokens, but the model takes from 1 to {longest}.")
        if not 0 <= min(prompt) <= max(prompt) < vocabulary:
            raise ValueError(f"Prompt {number} has a token id that is not from 0 to {vocabulary - 1}.")
    if not prompts:
        return []

    starts = [[MODEL["encoder"]["decoder_start_token_id"]] if encoder else list(prompt) for prompt in prompts]
    limits = [min(len(start) + max_new_tokens - 1, MODEL["context_length"]) for start in starts]
    lengths = np.array([len(prompt) for prompt in prompts])
    cache, tables = allocate([*limits, *(lengths if encoder else [])])
    cross_tables = tables[len(prompts) :]
    if encoder:
        encoder.run([*pack(prompts, [0] * len(prompts), cross_tables, encoding=True), cache])

    texts, random = [start.copy() for start in starts], np.random.default_rng(seed)
    rows, pasts = list(range(len(prompts))), [0] * len(prompts)
    while rows:
        inputs = [*pack([texts[row] for row in rows], [pasts[row] for row in rows], tables[rows]), cache]
        if encoder:
            inputs += [integers(cross_tables[rows]), integers(lengths[rows])]
        [logits] = step.run(inputs)
        # For each draw: its row of the logits, temperature, top_k, top_p, min_p and a random number.
        draws = np.array([[index, temperature, 0, top_p, 0, random.random()] for index in range(len(rows))])
        [tokens] = paddle._C_ops._run_custom_op("paddle_infer_sample", logits, paddle.to_tensor(draws))
        for row, token in zip(rows, tokens.tolist(), strict=True):
            if token < 0:
                raise ValueError("The logits are not finite. Copy the folder again, or export float32 weights.")
            # A text that grows past the switch of rotary tables is computed again.
            pasts[row] = 0 if len(texts[row]) == MODEL.get("rotary_switch") else len(texts[row])
            texts[row].append(token)
        rows = [row for row in rows if len(texts[row]) <= limits[row] and texts[row][-1] not in MODEL["eos_token_ids"]]
    return [text[len(start) :] for text, start in zip(texts, starts, strict=True)]


def load_tokenizer() -> Any:
    if "run_tokenizer.json" not in MANIFEST["files"]:
        raise ValueError("This export has no tokenizer that --text can use. Give token ids.")
    check_files("run_tokenizer.json")
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise ValueError("--text needs the package tokenizers. Install it with pip, or give token ids.") from None
    return Tokenizer.from_buffer((FOLDER / "run_tokenizer.json").read_bytes())


def read_ids(prompt: str) -> list[int]:
    words = prompt.strip("[] ").replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise ValueError(f"{prompt[:40]!r} is not a list of token ids. For text, add --text.")
    return [int(word) for word in words]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--text", action="store_true", help="The prompts are text, and the answers also have text.")
    parser.add_argument("--max-new-tokens", type=int, default=64, help="64 by default.")
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token.")
    parser.add_argument("--top-p", type=float, default=1.0, help="With a temperature, the probability to sample from.")
    parser.add_argument("--seed", type=int, help="Makes a sample repeatable.")
    parser.add_argument("--threads", type=int, choices=range(1, 257), metavar="N", help="One for each CPU by default.")
    flags = parser.parse_args()
    tokenizer = load_tokenizer() if flags.text else None
    prompts = [tokenizer.encode(prompt).ids if tokenizer else read_ids(prompt) for prompt in flags.prompts]
    step = load_program("model", flags.threads)
    encoder = load_program("encoder", flags.threads) if "encoder" in MODEL else None
    for answer in generate(step, prompts, flags.max_new_tokens, flags.temperature, flags.top_p, flags.seed, encoder):
        stopped = answer[-1] in MODEL["eos_token_ids"]
        text = {"text": tokenizer.decode(answer[:-1] if stopped else answer)} if tokenizer else {}
        print(json.dumps({**text, "token_ids": answer, "finish_reason": "stop" if stopped else "length"}))


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
