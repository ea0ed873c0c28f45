"""The engine's penalties and minimum length, in the graph. They cost nothing in a step where no row asks for them."""

from collections.abc import Callable

import paddle
from paddle import Tensor

from paddle_infer.query import BARRED_SCORE
from paddle_infer.runtime.export.loop.inputs import LoopInputs


def edit_logits(
    logits: Tensor, inputs: LoopInputs[Tensor], text_ids: Tensor, tokens: Tensor, rows: Tensor, step: Tensor
) -> Tensor:
    """`logits` are of these `rows` of the batch. `text_ids` and the new `tokens` are negative where there is none."""
    vocab_size = logits.shape[1]

    def of_rows(values: Tensor) -> Tensor:
        return paddle.gather(values, rows)

    def edit(scores: Tensor, ids: Tensor, enabled: Tensor, change: Callable[..., Tensor]) -> Tensor:
        """`change` takes the scores of the `ids`, their rows and their flat indices. A repeated id changes once."""
        chosen = paddle.logical_and(ids >= 0, enabled.unsqueeze(1))

        def changed() -> Tensor:
            where = paddle.nonzero(chosen)
            indices = where[:, 0] * vocab_size + paddle.gather_nd(ids, where).astype("int64")
            values = change(paddle.gather(scores, indices), paddle.gather(rows, where[:, 0]), indices)
            return paddle.scatter(scores, indices, values)

        return paddle.static.nn.cond(chosen.any(), changed, lambda: scores)

    def repetition(values: Tensor, batch_rows: Tensor, _: Tensor) -> Tensor:
        penalty = paddle.gather(inputs.repetition_penalty, batch_rows)
        return paddle.where(values < 0, values * penalty, values / penalty)

    def frequency(values: Tensor, batch_rows: Tensor, indices: Tensor) -> Tensor:
        # Not `paddle.unique`, whose counts have the wrong type when they are traced.
        ordered = paddle.sort(indices)
        counts = paddle.searchsorted(ordered, indices, right=True) - paddle.searchsorted(ordered, indices)
        per_use, once = (paddle.gather(x, batch_rows) for x in (inputs.frequency_penalty, inputs.presence_penalty))
        return values - (counts.astype("float32") * per_use + once)

    new_ids = of_rows(tokens)
    scores = logits.flatten()
    all_ids = paddle.concat([of_rows(text_ids), new_ids], axis=1)
    scores = edit(scores, all_ids, of_rows(_has_repetition_penalty(inputs)), repetition)
    scores = edit(scores, new_ids, of_rows(_has_count_penalty(inputs)), frequency)
    stop_ids = paddle.zeros_like(rows).unsqueeze(1) + inputs.stop_token_ids
    too_short = step < of_rows(inputs.min_new_tokens)
    scores = edit(scores, stop_ids, too_short, lambda values, *_: paddle.full_like(values, BARRED_SCORE))
    return scores.reshape([-1, vocab_size])


def edited_steps(inputs: LoopInputs[Tensor]) -> Tensor:
    """For each row, how many of its steps need `edit_logits`."""
    always = paddle.logical_or(_has_repetition_penalty(inputs), _has_count_penalty(inputs))
    return paddle.where(always, inputs.max_new_tokens, inputs.min_new_tokens)


def _has_repetition_penalty(inputs: LoopInputs[Tensor]) -> Tensor:
    return inputs.repetition_penalty != 1


def _has_count_penalty(inputs: LoopInputs[Tensor]) -> Tensor:
    return paddle.logical_or(inputs.frequency_penalty != 0, inputs.presence_penalty != 0)
