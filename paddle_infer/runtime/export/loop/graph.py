"""The loop itself. Its first pass takes the prompts, and each later one a token of each row that has not stopped."""

import paddle
from paddle import Tensor

from paddle_infer.batch import BLOCK_TOKENS
from paddle_infer.card import ModelCard
from paddle_infer.models.causal_lm import CausalLM
from paddle_infer.ops.backend import Backend
from paddle_infer.query import MAX_TEMPERATURE
from paddle_infer.runtime.export.loop.inputs import Checks, LoopInputs, checked, size
from paddle_infer.runtime.export.loop.penalties import edit_logits, edited_steps
from paddle_infer.runtime.export.loop.prompts import feed_across_switch, pack_prompts
from paddle_infer.runtime.inputs import forward_step

_NOT_FINITE = -1  # What a backend draws from such logits.
_NOT_DRAWN = -2


def generate(model: CausalLM, card: ModelCard, backend: Backend, inputs: LoopInputs[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the new tokens [batch, longest], padded with -1, and their counts [batch]."""
    checks = Checks()
    inputs = checked(inputs, card, checks)
    prompts = pack_prompts(inputs, card, checks)
    most_tokens = _most_tokens(inputs, prompts.lengths, card, checks)
    # The cache is not a loop variable, which Paddle may copy: the body updates it where it lies.
    cache, block_tables = _allocate(prompts.lengths + most_tokens - 1, card)
    temperature = paddle.clip(inputs.temperature, max=MAX_TEMPERATURE)
    filters = paddle.stack([x.astype("float64") for x in (temperature, inputs.top_k, inputs.top_p, inputs.min_p)], 1)
    uniforms, last_uniform = inputs.uniforms.astype("float64"), size(inputs.uniforms, 1) - 1
    edited = edited_steps(inputs)
    stop_ids = paddle.concat([inputs.stop_token_ids, paddle.full([1], _NOT_FINITE, "int32")])

    def advance(
        step: Tensor, rows: Tensor, ids: Tensor, positions: Tensor, offsets: Tensor, past: Tensor, tokens: Tensor
    ) -> list[Tensor]:
        def own(values: Tensor) -> Tensor:
            return paddle.gather(values, rows)

        step_inputs = {
            "token_ids": ids,
            "embeds": prompts.embeds,
            "positions": positions,
            "offsets": offsets,
            "past_lengths": past,
            "prefix_lengths": own(prompts.prefix_lengths),
            "block_tables": own(block_tables),
            "wanted_rows": offsets[1:] - 1,
            "cache": cache,
        }
        raw = forward_step(model, step_inputs)
        logits = paddle.static.nn.cond(
            step < own(edited).max(),
            lambda: edit_logits(raw, inputs, prompts.text_ids, tokens, rows, step),
            lambda: raw,
        )
        steps = paddle.zeros_like(rows) + step
        uniform = paddle.gather_nd(uniforms, paddle.stack([rows, paddle.minimum(steps, last_uniform)], 1))
        index = paddle.arange(size(rows), dtype="int32").astype("float64")
        drawn = backend.draw(logits, paddle.concat([index.unsqueeze(1), own(filters), uniform.unsqueeze(1)], axis=1))
        tokens = paddle.index_put(tokens, (rows, steps), drawn)

        going = paddle.logical_and((drawn.unsqueeze(1) != stop_ids).all(1), step + 1 < own(most_tokens))
        if card.rotary_switch:
            history = paddle.concat([own(prompts.text_ids), own(tokens)], axis=1)
            fed = feed_across_switch(history, going, card.rotary_switch)
            return [step + 1, paddle.masked_select(rows, going), *fed, tokens]
        rows, ids, past = (paddle.masked_select(x, going) for x in (rows, drawn, own(prompts.lengths) + step))
        return [step + 1, rows, ids, past, paddle.arange(size(rows) + 1, dtype="int32"), paddle.assign(past), tokens]

    batch, zero = size(most_tokens), paddle.zeros([1], "int32")
    start = [
        paddle.zeros([], "int32"),
        paddle.arange(batch, dtype="int32"),
        prompts.token_ids,
        prompts.positions,
        paddle.concat([zero, prompts.lengths.cumsum(0, "int32")]),
        paddle.zeros_like(most_tokens),
        paddle.full([batch, most_tokens.max()], _NOT_DRAWN, "int32"),
    ]
    steps, *_, tokens = paddle.static.nn.while_loop(lambda _, rows, *__: size(rows) > 0, advance, start)

    checks.require((tokens != _NOT_FINITE).all(1), "The logits are not finite. Try float32 weights")
    tokens = checks.after(paddle.clip(paddle.slice(tokens, [1], [0], [steps]), min=-1))
    return tokens, (tokens >= 0).astype("int32").sum(1, dtype="int32")


def _most_tokens(inputs: LoopInputs[Tensor], prompt_lengths: Tensor, card: ModelCard, checks: Checks) -> Tensor:
    # The last new token is never fed back, so it needs no position.
    most = paddle.minimum(inputs.max_new_tokens, card.context_length + 1 - prompt_lengths)
    checks.require(
        inputs.min_new_tokens <= most, f"min_new_tokens must fit the context of {card.context_length} after the prompt"
    )
    checks.require(
        paddle.logical_or(inputs.temperature == 0, most <= size(inputs.uniforms, 1)),
        "uniforms must have a column for each new token of a row whose temperature is above 0",
    )
    return checks.after(most)


def _allocate(longest: Tensor, card: ModelCard) -> tuple[Tensor, Tensor]:
    """A cache that gives each row the blocks for its own `longest` length, and the block tables."""
    blocks = (longest + (BLOCK_TOKENS - 1)) // BLOCK_TOKENS
    first = blocks.cumsum(0, "int32") - blocks
    tables = first.unsqueeze(1) + paddle.arange(blocks.max(), dtype="int32")
    shape = [card.cache.layers, blocks.sum(dtype="int32"), *card.cache.block_shape]
    return paddle.zeros(shape, card.cache.dtype), tables
