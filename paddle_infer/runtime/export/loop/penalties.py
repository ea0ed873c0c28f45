"""The engine's penalties and minimum length, in the graph. They cost nothing in a step where no row asks for them."""

from collections.abc import Callable

import paddle
from paddle import Tensor

from paddle_infer.query import BARRED
from paddle_infer.runtime.export.loop.inputs import LoopInputs


def edit_logits(
    logits: Tensor, inputs: LoopInputs[Tensor], text_ids: Tensor, tokens: Tensor, rows: Tensor, step: Tensor
) -> Tensor:
    """`logits` are of these `rows` of the batch. `text_ids` and the new `tokens` are negative where there is none."""
    vocab_size = logits.shape[1]

    def own(values: Tensor) -> Tensor:
        return paddle.gather(values, rows)

    def edit(scores: Tensor, ids: Tensor, asks: Tensor, change: Callable[..., Tensor]) -> Tensor:
        """`change` takes the scores of the `ids`, their rows and their places. A repeated id is changed once."""
        chosen = paddle.logical_and(ids >= 0, asks.unsqueeze(1))

        def changed() -> Tensor:
            where = paddle.nonzero(chosen)
            places = where[:, 0] * vocab_size + paddle.gather_nd(ids, where).astype("int64")
            values = change(paddle.gather(scores, places), paddle.gather(rows, where[:, 0]), places)
            return paddle.scatter(scores, places, values)

        return paddle.static.nn.cond(chosen.any(), changed, lambda: scores)

    def repetition(values: Tensor, batch_rows: Tensor, _: Tensor) -> Tensor:
        penalty = paddle.gather(inputs.repetition_penalty, batch_rows)
        return paddle.where(values < 0, values * penalty, values / penalty)

    def frequency(values: Tensor, batch_rows: Tensor, places: Tensor) -> Tensor:
        # Not `paddle.unique`, whose counts have the wrong type when they are traced.
        ordered = paddle.sort(places)
        counts = paddle.searchsorted(ordered, places, right=True) - paddle.searchsorted(ordered, places)
        each, once = (paddle.gather(x, batch_rows) for x in (inputs.frequency_penalty, inputs.presence_penalty))
        return values - (counts.astype("float32") * each + once)

    new_ids = own(tokens)
    scores = logits.flatten()
    scores = edit(scores, paddle.concat([own(text_ids), new_ids], axis=1), own(_repels(inputs)), repetition)
    scores = edit(scores, new_ids, own(_counts(inputs)), frequency)
    stop_ids = paddle.zeros_like(rows).unsqueeze(1) + inputs.stop_token_ids
    too_short = step < own(inputs.min_new_tokens)
    scores = edit(scores, stop_ids, too_short, lambda values, *_: paddle.full_like(values, BARRED))
    return scores.reshape([-1, vocab_size])


def edited_steps(inputs: LoopInputs[Tensor]) -> Tensor:
    """For each row, how many of its steps need `edit_logits`."""
    always = paddle.logical_or(_repels(inputs), _counts(inputs))
    return paddle.where(always, inputs.max_new_tokens, inputs.min_new_tokens)


def _repels(inputs: LoopInputs[Tensor]) -> Tensor:
    return inputs.repetition_penalty != 1


def _counts(inputs: LoopInputs[Tensor]) -> Tensor:
    return paddle.logical_or(inputs.frequency_penalty != 0, inputs.presence_penalty != 0)
