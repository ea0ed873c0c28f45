"""What a weight format costs against float32, with one model and one step's logits in memory at a time."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import numpy as np

from paddle_infer.batch import Array, Run, blocks_for
from paddle_infer.card import ModelCard
from paddle_infer.errors import CheckpointError, NumericalError, RequestError
from paddle_infer.generation.logprobs import check_finite
from paddle_infer.progress import progress_bar
from paddle_infer.runtime.runner import Runner
from paddle_infer.specs import WeightFormat
from paddle_infer.verification.divergence import Tally
from paddle_infer.verification.findings import Finding, Status
from paddle_infer.verification.passage import Passage

CHECK = "quality"

_STEP_TOKENS = 128
_HALVES = "the encoder reads the first half of each window, and the decoder predicts the second"
_NO_TOKENIZER = "there is no tokenizer: on random ids, perplexity means nothing and KL is only a rough guide"


def _predictions(runner: Runner, passage: Passage) -> Iterator[tuple[Array, list[int]]]:
    """Each step's logits, and the tokens that they predict."""
    if runner.card.encoder:
        yield from _predictions_after_encoder(runner, passage)
        return
    windows = passage.windows(runner.card.short_context)
    blocks = range(blocks_for(len(windows[0])))
    cache = runner.new_cache(len(blocks))
    with progress_bar("Reading", len(passage.token_ids) - 1) as advance:
        for window in windows:
            for start in range(0, len(window) - 1, _STEP_TOKENS):
                following = window[start + 1 : start + 1 + _STEP_TOKENS]
                logits = runner.run([Run(window[start : start + len(following)], start, blocks, len(following))], cache)
                check_finite(logits)
                yield logits, following
                advance(len(following))


def _predictions_after_encoder(runner: Runner, passage: Passage) -> Iterator[tuple[Array, list[int]]]:
    assert runner.card.encoder
    half, start_token = min(_STEP_TOKENS, runner.card.context_length - 2), runner.card.encoder.decoder_start_token_id
    count = blocks_for(half + 2)
    cache, blocks, cross_blocks = runner.new_cache(2 * count), range(count), range(count, 2 * count)
    for window in passage.pieces(2 * half):
        prompt, following = passage.enclosed(window[: max(1, len(window) // 2)]), window[len(window) // 2 :]
        runner.encode([Run(prompt, 0, cross_blocks, 0)], cache)
        run = Run([start_token, *following[:-1]], 0, blocks, len(following))
        logits = runner.run([run._replace(cross_blocks=cross_blocks, cross_length=len(prompt))], cache)
        check_finite(logits)
        yield logits, following


def _measure(runner: Runner, passage: Passage, reference: IO[bytes]) -> tuple[Tally, int]:
    """The float32 model writes its logits to `reference`, and the others read them back."""
    tally = Tally()
    reference.seek(0)
    for logits, following in _predictions(runner, passage):
        if runner.card.weights == "float32":
            reference.write(np.ascontiguousarray(logits).data)
            tally.add(logits, logits, following)
        else:
            tally.add(logits, np.frombuffer(reference.read(logits.nbytes), np.float32).reshape(logits.shape), following)
    return tally, runner.card.weight_bytes


def rows_by_format(formats: Sequence[WeightFormat], columns: Callable[[WeightFormat], str]) -> tuple[Status, list[str]]:
    """A row for float32, and then for each other format. If float32 fails, there is nothing to compare them with."""
    status: Status = "measured"
    rows = []
    in_order: list[WeightFormat] = ["float32", *(each for each in formats if each != "float32")]
    for name in in_order:
        try:
            rows.append(f"{name:<9}{columns(name)}".rstrip())
        except (CheckpointError, NumericalError) as error:
            rows.append(f"{name:<9}{error}")
            status = "FAILED"
            if name == "float32":
                break
    return status, rows


def measure_formats(
    load: Callable[[WeightFormat], Runner], formats: Sequence[WeightFormat], passage: Passage, card: ModelCard
) -> Finding:
    perplexities: dict[WeightFormat, float] = {}

    def columns(name: WeightFormat) -> str:
        tally, size = _measure(load(name), passage, reference)
        perplexities[name], divergence, change = tally.perplexity, "", ""
        if name != "float32":
            divergence, change = f"{tally.mean_kl:.3g}", f" ({tally.perplexity / perplexities['float32'] - 1:+.1%})"
        perplexity = f"{tally.perplexity:>12.2f}{change}" if passage.is_text else ""
        return f"{size / 1e6:>8.1f}{divergence:>11}{perplexity}"

    try:
        with tempfile.TemporaryFile() as reference:
            status, rows = rows_by_format(formats, columns)
    except OSError as error:
        raise RequestError(
            f"Cannot keep the float32 logits in a temporary file: {error.strerror}. Lower --tokens, or set TMPDIR."
        ) from None
    rows.insert(0, f"{'weights':<9}{'MB':>8}{'mean KL':>11}" + f"{'perplexity':>12}" * passage.is_text)
    rows += [_NO_TOKENIZER] * (not passage.is_text) + [_HALVES] * bool(card.encoder)
    rows += ["on text alone: the image encoder takes no part"] * bool(card.vision)
    return Finding(CHECK, status, f"against float32, on {passage.description}", rows)


def measure_alone(runner: Runner, passage: Passage) -> Finding:
    if "generate" not in runner.card.jobs:
        return Finding(CHECK, "skipped", "the comparison with float32 needs the checkpoint")
    if not passage.is_text:
        return Finding(CHECK, "skipped", "KL needs the checkpoint, and perplexity needs a tokenizer")
    tally = Tally()
    try:
        for logits, following in _predictions(runner, passage):
            tally.add(logits, logits, following)
    except NumericalError as error:
        return Finding(CHECK, "FAILED", str(error))
    summary = f"perplexity {tally.perplexity:.2f} with {runner.card.weights} weights, on {passage.description}"
    details = ["KL from float32 needs the checkpoint", *[_HALVES] * bool(runner.card.encoder)]
    return Finding(CHECK, "measured", summary, details)
