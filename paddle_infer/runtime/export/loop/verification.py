"""Compares a saved loop with the model that it was traced from."""

from pathlib import Path

import numpy as np

from paddle_infer.batch import BLOCK_TOKENS, Array, ModelInputs, Run
from paddle_infer.ops.transfers import download, to_device
from paddle_infer.query import Draw
from paddle_infer.runtime.export.loop.inputs import LoopInputs
from paddle_infer.runtime.export.manifest import LOOP_STEM, PROGRAM_STEM
from paddle_infer.runtime.export.predictor import load_predictor, run_predictor
from paddle_infer.runtime.runner import Runner

_NEW_TOKENS = 4
_BLOCKS = ([0, 1], [2])


def loop_follows_model(runner: Runner, folder: Path, tolerance: float) -> bool:
    """A greedy row that grows into a new block, and a sampled one that has an image and stops earlier.

    The model is fed the loop's tokens, and each must be one that it could have chosen within the tolerance.
    """
    card, random = runner.card, np.random.default_rng(0)
    marker = card.vision.image_token_id if card.vision else None
    ids = random.choice(np.setdiff1d(np.arange(card.vocab_size), [-1 if marker is None else marker]), (2, BLOCK_TOKENS))
    lengths = [max(1, min(length, card.short_context - _NEW_TOKENS)) for length in (BLOCK_TOKENS - 1, 3)]
    features = random.normal(0, 0.05, (1, card.embedding_width)).astype(np.float32)
    runs = [Run(ids[row, :length].tolist(), 0, _BLOCKS[row], 1) for row, length in enumerate(lengths)]
    if card.vision:
        prompt = [-1, *runs[1].token_ids[marker is not None :]]
        prefix_length = len(prompt) if card.vision.preprocessing.prompt.bidirectional else 0
        runs[1] = Run(prompt, 0, _BLOCKS[1], 1, ModelInputs(features, prefix_length))
        if marker is not None:
            ids[1, 0] = marker
    counts = [min(_NEW_TOKENS - row, card.short_context - len(run.token_ids) + 1) for row, run in enumerate(runs)]
    uniforms = random.uniform(0.1, 0.9, (2, _NEW_TOKENS)).astype(np.float32)

    def integers(values: object) -> Array:
        return np.array(values, np.int32)

    zeros = np.zeros(2, np.float32)
    inputs = LoopInputs(
        input_ids=integers(ids),
        lengths=integers(lengths),
        max_new_tokens=integers(counts),
        min_new_tokens=integers(zeros),
        stop_token_ids=integers([-1]),
        temperature=np.array([0, 1], np.float32),
        top_k=integers(zeros),
        top_p=np.ones(2, np.float32),
        min_p=zeros,
        # Enough to run the penalties' ops, and far below the tolerance.
        repetition_penalty=np.array([1 + 1e-6, 1], np.float32),
        frequency_penalty=np.array([1e-20, 0], np.float32),
        presence_penalty=zeros,
        uniforms=uniforms,
        image_features=features if card.vision else None,
        image_lengths=integers([0, 1]) if card.vision else None,
    )
    tokens, found_counts = _run(runner, folder, inputs)
    if found_counts.tolist() != counts:
        return False

    cache = runner.new_cache(3)
    for step in range(max(counts)):
        rows = [row for row, count in enumerate(counts) if step < count]
        logits = runner.run([runs[row] for row in rows], cache)
        for index, row in enumerate(rows):
            token, scores, run = int(tokens[row, step]), logits[index], runs[row]
            if row == 0:
                fits = scores[token] >= scores.max() - tolerance * np.abs(scores).max()
            else:
                draws = [Draw(index, 1.0, uniform=float(uniforms[row, step]) + by) for by in (-tolerance, tolerance)]
                lowest, highest = runner.backend.sample(logits, draws)
                fits = lowest <= token <= highest
            if not fits:
                return False
            runs[row] = run._replace(token_ids=[token], past_length=run.past_length + len(run.token_ids))
    return True


def _run(runner: Runner, folder: Path, inputs: LoopInputs[Array]) -> list[Array]:
    backend = runner.backend
    predictor = load_predictor(folder, LOOP_STEM, PROGRAM_STEM, backend, runner.threads)
    backend.use_threads(runner.threads)
    tensors = [to_device(getattr(inputs, name), backend.place) for name in predictor.get_input_names()]
    return [download(output) for output in run_predictor(predictor, tensors, backend)]
