"""A request's parameters, resolved against the model and the prompt."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

from paddle_infer.card import ModelCard
from paddle_infer.errors import RequestError
from paddle_infer.generation.params import SamplingParams, constraint_names
from paddle_infer.generation.penalties import has_penalties
from paddle_infer.processing.prompt import EncodedPrompt
from paddle_infer.query import TokenMask

# Requests with the same stop tokens share one mask, which lasts as long as they do.
_STOP_MASKS: WeakValueDictionary[tuple[frozenset[int], int], TokenMask] = WeakValueDictionary()


class ResolvedParams:
    """The stop conditions and limits that all continuations of one request share."""

    def __init__(self, params: SamplingParams, card: ModelCard, prompt: EncodedPrompt, streamed: bool) -> None:
        self.params, self.streamed = params, streamed
        self.vocab_size = card.vocab_size
        self.lead, self.prompt_tokens = prompt.lead, len(prompt.token_ids)
        self.has_grammar = bool(constraint_names(params))
        self.eos_ids = [token for token in card.eos_token_ids if token < card.vocab_size]
        self.stop_strings: Sequence[str] = params.stop or ()
        self.stop_ids = frozenset((*(params.stop_token_ids or ()), *(() if params.ignore_eos else card.eos_token_ids)))
        # The last new token is never fed back, so it needs no position.
        self.token_limit = min(params.max_new_tokens, card.context_length - len(self.lead) + 1)
        # Transformers' rule for beams. Without it an empty summary, however unlikely, would beat every long one.
        self.stops_only_among_best = card.encoder is not None
        self.needs_text_early = streamed or bool(self.stop_strings)
        self.needs_logprobs = params.logprobs or params.top_logprobs > 0 or params.samples > params.n
        self._check(card.vocab_size, card.context_length)
        # The mask bars the stop tokens until there are `min_new_tokens`. Beam search skips those tokens itself,
        # and a grammar's masks leave them out.
        masked_tokens = params.min_new_tokens if self.stop_ids and params.num_beams == 1 and not self.has_grammar else 0
        self.stop_mask = _stop_mask(self.stop_ids, card.vocab_size) if masked_tokens else None
        # How many of the new tokens, from the first, are picked from edited scores.
        self.edited_tokens = self.token_limit if self.has_grammar or has_penalties(params) else masked_tokens

    def _check(self, vocab_size: int, context_length: int) -> None:
        params = self.params
        if max(self.stop_ids, default=0) >= vocab_size:
            raise RequestError(f"stop_token_ids has {max(self.stop_ids)}, but the ids run from 0 to {vocab_size - 1}.")
        if (highest := max(dict(params.logit_bias or ()), default=0)) >= vocab_size:
            raise RequestError(f"logit_bias has {highest}, but the ids run from 0 to {vocab_size - 1}.")
        if params.top_logprobs > vocab_size:
            raise RequestError(f"top_logprobs must not exceed the vocabulary's {vocab_size} tokens.")
        if params.min_new_tokens and len(self.stop_ids) == vocab_size:
            raise RequestError("stop_token_ids leaves no token with which to reach min_new_tokens.")
        if params.min_new_tokens > self.token_limit:
            raise RequestError(
                f"min_new_tokens is {params.min_new_tokens}, but a context of {context_length} leaves room for "
                f"{self.token_limit} after this prompt. Lower it, or shorten the prompt."
            )


def _stop_mask(stop_ids: frozenset[int], vocab_size: int) -> TokenMask:
    mask = _STOP_MASKS.get((stop_ids, vocab_size))
    if mask is None:
        mask = _STOP_MASKS[stop_ids, vocab_size] = TokenMask.barring(stop_ids, vocab_size)
    return mask
