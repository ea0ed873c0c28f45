"""Turns prompts into requests, and refuses those that could never run."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from paddle_infer.batch import BLOCK_TOKENS, blocks_for
from paddle_infer.engine.requests.base import ImagesRequest, Request
from paddle_infer.engine.requests.classification import ClassificationRequest
from paddle_infer.engine.requests.embedding import EmbeddingRequest, RerankRequest
from paddle_infer.engine.requests.generation import BeamRequest, GenerationRequest, SamplingRequest
from paddle_infer.engine.requests.images import PromptImage
from paddle_infer.engine.requests.scoring import LogitsRequest, PromptLogprobsRequest, ScoreRequest
from paddle_infer.errors import RequestError
from paddle_infer.generation.constraint import Constraint
from paddle_infer.generation.continuation import Continuation
from paddle_infer.generation.grammars.compiler import compile_grammar
from paddle_infer.generation.label_spelling import LabelSpeller
from paddle_infer.generation.params import SamplingParams, constraint_names
from paddle_infer.generation.reasoning import ThinkTags
from paddle_infer.generation.resolved import ResolvedParams
from paddle_infer.processing.detokenizer import Detokenizer
from paddle_infer.processing.prompt import EncodedPrompt, PromptEncoder, PromptLike
from paddle_infer.processing.texts import EncodedText
from paddle_infer.processing.tokenizer import Tokenizer
from paddle_infer.runtime.interface import RunnerLike

R = TypeVar("R", bound=Request[Any])


class RequestFactory:
    """Any thread may use it. It does not run the model."""

    def __init__(
        self, runner: RunnerLike, tokenizer: Tokenizer | None, prompts: PromptEncoder, cache_blocks: int
    ) -> None:
        self._card, self._tokenizer, self._prompts = runner.card, tokenizer, prompts
        self._cache_blocks, self._block_bytes = cache_blocks, runner.block_bytes
        self._before_answer = "The decoder's start token with" if self._card.encoder else "The prompt with"
        self._think_tags = tokenizer and ThinkTags(tokenizer, self._card.eos_token_ids, self._card.vocab_size)

    def generation(
        self, prompt: EncodedPrompt, params: SamplingParams, streamed: bool = False, echoed: bool = False
    ) -> GenerationRequest:
        """`echoed` says that the answer follows the prompt's text, less any character that it leaves unfinished."""
        self._card.check_job("generate")
        if params.stop:
            self._prompts.tokenizer("stop")
        resolved = ResolvedParams(params, self._card, prompt, streamed)
        constraint = self._constraint(prompt, resolved) if resolved.has_grammar else None
        start = Continuation(resolved, self._detokenizer(prompt, resolved, echoed), constraint)
        kind = BeamRequest if params.num_beams > 1 else SamplingRequest
        return self._checked(kind(prompt, resolved, start))

    def logits(self, prompt: PromptLike) -> LogitsRequest:
        self._refuse_with_encoder("logits")
        return self._checked(LogitsRequest(self._prompts.encode(prompt), self._card.vocab_size))

    def score(self, prompt: PromptLike, continuation: str | Sequence[int]) -> ScoreRequest:
        token_ids = self._prompts.encode_continuation(continuation)
        request = ScoreRequest(self._prompts.encode(prompt), token_ids)
        # The last token is only scored, so it needs no position.
        self._prompts.check_length(request.longest, f"{self._before_answer} all but the last token of its continuation")
        return self._checked(request)

    def classification(self, prompt: PromptLike, labels: LabelSpeller) -> ClassificationRequest:
        request = ClassificationRequest(*labels.after(self._prompts.encode(prompt)))
        self._prompts.check_length(
            request.longest, f"{self._before_answer} all but the last token of its longest label"
        )
        return self._checked(request)

    def prompt_logprobs(self, prompt: EncodedPrompt, top: int) -> PromptLogprobsRequest:
        self._refuse_with_encoder("echo with logprobs")
        return self._checked(PromptLogprobsRequest(prompt, min(top, self._card.vocab_size)))

    def embedding(self, text: EncodedText | RequestError, dimensions: int | None = None) -> EmbeddingRequest:
        """Takes what a TextEncoder yields."""
        if isinstance(text, RequestError):
            raise text
        assert self._card.embedding
        return self._checked(EmbeddingRequest(text, dimensions, self._card.embedding.normalized))

    def relevance(self, pair: EncodedText | RequestError) -> RerankRequest:
        if isinstance(pair, RequestError):
            raise pair
        return self._checked(RerankRequest(pair))

    def image(self, image: object) -> ImagesRequest:
        values = self._prompts.tiles(image)
        if isinstance(values, np.ndarray) and values.ndim == 2:
            raise RequestError("Ready-made features have passed the tower already. Give the image itself.")
        return ImagesRequest([PromptImage(values)])

    def _refuse_with_encoder(self, feature: str) -> None:
        if self._card.encoder:
            raise RequestError(
                f"This {self._card.family} model gives its prompt to an encoder, which predicts no tokens, so "
                f"{feature} cannot be had. Use score, or ask for the logprobs of the answer."
            )

    def _constraint(self, prompt: EncodedPrompt, resolved: ResolvedParams) -> Constraint:
        self._prompts.tokenizer(constraint_names(resolved.params)[0])
        assert self._tokenizer and self._think_tags
        matcher = compile_grammar(resolved.params, self._tokenizer, self._card, self._opening)
        prelude = self._think_tags.start(prompt)
        return Constraint(matcher, self._tokenizer, resolved, self._think_tags, prelude, self._opening)

    @property
    def _opening(self) -> str:
        """What comes before a grammar's text. T5 has never begun an answer but with its tokenizer's own space."""
        return self._tokenizer.opening if self._tokenizer and self._card.encoder else ""

    def _detokenizer(self, prompt: EncodedPrompt, resolved: ResolvedParams, echoed: bool) -> Detokenizer | None:
        if not (tokenizer := self._tokenizer):
            return None
        before: Sequence[int] = () if prompt.opens_turn else prompt.token_ids
        if resolved.has_grammar and not self._opening:
            before = tokenizer.some_word  # The text must be what the grammar matched, with any space at its start.
        markers = prompt.reply.shown_tokens if prompt.reply else ()  # The reply's parser looks for them in the text.
        shown = markers if resolved.params.skip_special_tokens else tokenizer.specials
        return Detokenizer(tokenizer, before, echoed, shown)

    def _checked(self, request: R) -> R:
        tokens = request.longest + request.root.source_blocks * BLOCK_TOKENS
        if (blocks := blocks_for(tokens)) > self._cache_blocks:
            raise RequestError(
                f"The request can need {tokens} tokens of cache, but the cache holds "
                f"{self._cache_blocks * BLOCK_TOKENS}. Raise cache_bytes to at least "
                f"{blocks * self._block_bytes}, or ask for fewer tokens."
            )
        return request
