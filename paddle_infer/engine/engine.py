"""The package's front door."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, TypeVar, cast, overload

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.engine.arguments import ParamsReader, as_conversations, as_list, each_named, each_prompt, one_each
from paddle_infer.engine.core import EngineCore
from paddle_infer.engine.gathering import gather
from paddle_infer.engine.generation_config import sampling_defaults
from paddle_infer.engine.info import EngineInfo
from paddle_infer.engine.loading import Loader
from paddle_infer.engine.requests.base import BaseRequest, ImagesRequest, Request
from paddle_infer.engine.requests.generation import GenerationRequest, SamplingRequest
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Group
from paddle_infer.errors import NumericalError, RequestError
from paddle_infer.files import GENERATION_FILE
from paddle_infer.generation.chat_results import ChunkParser, parsed_result
from paddle_infer.generation.embeddings import Embedding, Relevance
from paddle_infer.generation.label_spelling import LabelSpeller
from paddle_infer.generation.labels import Classification
from paddle_infer.generation.params import SamplingParams
from paddle_infer.generation.results import Chunk, Result
from paddle_infer.generation.tool_grammar import with_tool_grammar
from paddle_infer.options import EngineOptions, options_from, takes_options
from paddle_infer.processing.chat import Message
from paddle_infer.processing.detokenizer import Detokenizer
from paddle_infer.processing.image_prompts import ImageProcessor
from paddle_infer.processing.prompt import Prompt, PromptEncoder, PromptLike
from paddle_infer.processing.texts import TextEncoder
from paddle_infer.processing.tokenizer import Tokenizer
from paddle_infer.runtime.export.bundle import bundled_files
from paddle_infer.runtime.export.writing import export_model
from paddle_infer.runtime.interface import RunnerLike
from paddle_infer.validation import check_flag, check_integer

T = TypeVar("T")
ParamsLike = SamplingParams | str | None
Prompts = Iterable[PromptLike] | PromptLike
TextLike = str | Sequence[int] | Array
Outcome = Result | RequestError | NumericalError

_READ_AHEAD = 512
_TILES_AHEAD = 6  # A tile is slow to encode, and holds back the results before it.
_PATCH_PROMPTS_AHEAD = 32  # These wait as files or in 8 bits, and their long answers gain from being batched.


class Engine:
    """A model with its cache. Calls may come from several threads, and are batched together."""

    def __init__(
        self,
        runner: RunnerLike,
        tokenizer: Tokenizer | None,
        image_processor: ImageProcessor | None,
        scheduler: Scheduler,
        options: EngineOptions,
        generation_config: bytes | None = None,
    ) -> None:
        """Not for direct use: see `from_pretrained`."""
        if tokenizer and (shortfall := tokenizer.shortfall(runner.card.vocab_size)):
            warnings.warn(shortfall, stacklevel=3)
        self._runner = runner
        prompts = PromptEncoder(runner.card, tokenizer, image_processor, options.special_tokens_in_messages)
        self._core = EngineCore(runner, scheduler, tokenizer, prompts)
        self._side_files = {
            name: content for part in (tokenizer, image_processor) if part for name, content in part.files.items()
        }
        if generation_config:
            self._side_files[GENERATION_FILE] = generation_config
        if options.generation_config:
            self._core.sampling_defaults = sampling_defaults(generation_config)

    @classmethod
    @takes_options
    def from_pretrained(cls, source: str | os.PathLike[str], *arguments: Any, **keywords: Any) -> "Engine":
        """Loads a Hugging Face name, a checkpoint folder or an exported folder. docs/python.md has the options."""
        return cls(*Loader(options_from(arguments, keywords)).from_source(source))

    @classmethod
    @takes_options
    def from_model(cls, model: object, tokenizer: object = None, *arguments: Any, **keywords: Any) -> "Engine":
        """Copies a live PaddleNLP model, with its tokenizer or processor, and leaves them unchanged."""
        return cls(*Loader(options_from(arguments, keywords)).from_model(model, tokenizer))

    def generate(
        self, prompts: Prompts, params: ParamsLike | Sequence[ParamsLike] = None, **fields: Any
    ) -> list[Result]:
        """One result for each prompt, in order. All prompts are checked before any is continued.

        Any field of SamplingParams can be a keyword, as in `max_new_tokens=8`. A keyword wins over `params`.
        """
        reader, listed = self._params_reader(fields), as_list(prompts)
        return self._run(self._generation_request, listed, reader.for_each(listed, params))

    def generate_iter(
        self, prompts: Prompts, params: ParamsLike | Iterable[ParamsLike] = None, **fields: Any
    ) -> Generator[Outcome, None, None]:
        """Like `generate`, for any number of prompts in bounded memory. A prompt that fails yields its error."""
        pairs = self._params_reader(fields).paired(each_prompt(prompts), params)
        return self._run_iter(self._generation_request, pairs)

    def stream(self, prompt: PromptLike, params: ParamsLike = None, **fields: Any) -> Generator[Chunk, None, None]:
        """Yields the text as it is generated. Closing or dropping the stream cancels the request."""
        return self._stream(self._generation_request(prompt, self._stream_params(params, fields), streamed=True))

    @overload
    def chat(self, messages: Sequence[Message], params: ParamsLike = None, **keywords: Any) -> Result: ...

    @overload
    def chat(
        self, messages: Sequence[Sequence[Message]], params: ParamsLike | Sequence[ParamsLike] = None, **keywords: Any
    ) -> list[Result]: ...

    def chat(
        self,
        messages: Sequence[Any],
        params: ParamsLike | Sequence[ParamsLike] = None,
        *,
        tools: Sequence[object] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        template_options: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Result | list[Result]:
        """The assistant's next turn, after messages such as {"role": "user", "content": "Hello"}.

        A list of such conversations runs as one batch, and gives a list of results. Other keywords are `generate`'s.
        """
        write = partial(
            self.chat_prompt,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            template_options=template_options,
        )
        if conversations := as_conversations(messages):
            return self.generate(each_named("Conversation", write, conversations), params, **fields)
        return self.generate([write(messages)], params, **fields)[0]

    def chat_prompt(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[object] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        template_options: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """The conversation in the model's chat template, for `generate` or `stream`."""
        self._core.card.check_job("generate")
        return self._core.prompts.chat_prompt(
            messages,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            template_options=template_options,
        )

    def caption_prompt(self, image: object, question: str | None = None, *, task: str | None = None) -> Prompt:
        """Asks for a caption, or the answer to a question, in the way that the model was trained to be asked.

        In place of a question, a model of documents takes a `task`, such as "ocr", "table", "formula" or "chart".
        """
        if "generate" not in self._core.card.jobs:  # One that does is told that it takes no images.
            self._core.card.check_job("caption")
        return self._core.prompts.caption_prompt(image, question, task)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The token ids of a text of any length. By default they are a prompt's, with any BOS token."""
        check_flag("add_special_tokens", add_special_tokens)
        if not isinstance(text, str):
            raise RequestError(f"tokenize takes one string, not {type(text).__name__}. Call it for each text.")
        return self._tokenizer("tokenize").encode(text, add_special_tokens)

    def detokenize(self, ids: Sequence[int] | Array, *, skip_special_tokens: bool = True) -> str:
        """The text of token ids, of any number."""
        check_flag("skip_special_tokens", skip_special_tokens)
        tokenizer, listed = self._tokenizer("detokenize"), ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(listed, list | tuple | range):
            raise RequestError(f"detokenize takes a list of token ids, not {type(ids).__name__}.")
        highest = max([self._core.card.vocab_size - 1, *tokenizer.added])
        detokenizer = Detokenizer(tokenizer, (), shown=() if skip_special_tokens else tokenizer.specials)
        return (
            detokenizer.push([check_integer("A token id", each, 0, highest) for each in listed]) + detokenizer.flush()
        )

    def embed_images(self, images: Sequence[object]) -> Array:
        """Float32 [images, tower width]: for each image, the mean of the tower's tokens."""
        if not isinstance(images, list | tuple) or not images:
            raise RequestError("images must be a list of at least one image.")
        encoded = (self._run_alone(self._core.requests.image(image))[0] for image in images)
        return np.stack([np.mean(image.features.mean_tokens, axis=0) for image in encoded])

    def logits(self, prompts: Prompts) -> list[Array]:
        """One float32 array [positions, vocabulary] for each prompt."""
        self._core.card.check_job("score")
        return self._run(self._core.requests.logits, as_list(prompts))

    def score(self, prompts: Prompts, continuations: Iterable[str | Sequence[int]] | str) -> list[list[float]]:
        """For each prompt, the log-probability of each token of its continuation."""
        self._core.card.check_job("score")
        listed = as_list(prompts)
        each = one_each("continuations", as_list(continuations, "continuations"), listed)
        return self._run(self._core.requests.score, listed, each)

    def classify(self, prompts: Prompts, labels: Iterable[str]) -> list[Classification]:
        """For each prompt, the label that is likeliest to follow it, and each label's probability."""
        self._core.card.check_job("classify")
        speller, listed = LabelSpeller(labels, self._core.prompts), as_list(prompts)
        return self._run(self._core.requests.classification, listed, [speller] * len(listed))

    def classify_iter(
        self, prompts: Prompts, labels: Iterable[str]
    ) -> Generator[Classification | RequestError | NumericalError, None, None]:
        """Like `classify`, for any number of prompts in bounded memory. A prompt that fails yields its error."""
        self._core.card.check_job("classify")
        speller = LabelSpeller(labels, self._core.prompts)
        return self._run_iter(self._core.requests.classification, ((each, speller) for each in each_prompt(prompts)))

    def embed(
        self,
        texts: Iterable[TextLike] | TextLike,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Array:
        """Float32 [texts, width], pooled and normalised as the checkpoint says. docs/python.md has the options."""
        outcomes = self.embed_iter(
            texts, prompt=prompt, prompt_name=prompt_name, dimensions=dimensions, truncate=truncate
        )
        card = self._core.card
        return gather(outcomes, lambda each: each.vector, (dimensions or card.output_width,), "Text", card)

    def embed_iter(
        self,
        texts: Iterable[TextLike] | TextLike,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Generator[Embedding | RequestError | NumericalError, None, None]:
        """Like `embed`, for any number of texts in bounded memory. A text that fails yields its error."""
        core = self._core
        encoder = TextEncoder(
            core.card, core.prompts, "embed", prompt=prompt, prompt_name=prompt_name, truncate=truncate
        )
        if dimensions is not None:
            dimensions = check_integer("dimensions", dimensions, 1, core.card.output_width)
        encoded = encoder.encode(each_prompt(texts, "texts"))
        return self._run_iter(core.requests.embedding, zip(encoded, repeat(dimensions)))

    def rerank(self, query: str, documents: Iterable[str] | str, *, truncate: bool = False) -> Array:
        """Float32 [documents]: how well each answers the query, in the order given. Higher is better."""
        self._core.card.check_job("rerank")
        if not isinstance(query, str):
            raise RequestError(f"The query must be a string, not {type(query).__name__}.")
        outcomes = self.rerank_iter(zip(repeat(query), each_prompt(documents, "documents")), truncate=truncate)
        return gather(outcomes, lambda each: each.score, (), "Document", self._core.card)

    def rerank_iter(
        self, pairs: Iterable[tuple[str, str]], *, truncate: bool = False
    ) -> Generator[Relevance | RequestError | NumericalError, None, None]:
        """Scores any number of (query, document) pairs in bounded memory. A pair that fails yields its error."""
        encoder = TextEncoder(self._core.card, self._core.prompts, "rerank", truncate=truncate)
        return self._run_iter(self._core.requests.relevance, zip(encoder.encode(each_prompt(pairs, "pairs"))))

    def export(self, folder: str | os.PathLike[str], *, loop: bool = False, bundle_ops: bool = False) -> None:
        """Writes a folder that `from_pretrained` runs on Paddle Inference. See docs/export.md."""
        check_flag("loop", loop)
        check_flag("bundle_ops", bundle_ops)
        runner, files = self._runner, self._side_files
        if bundle_ops:
            tokenizer = self._core.tokenizer
            files = files | bundled_files(runner.card, runner.ranks, tokenizer.to_json() if tokenizer else None)
        export_model(runner, files, folder, loop=loop)

    def check_alive(self) -> None:
        """Raises RankError if a tensor-parallel rank has died. It does not wait for a step."""
        self._runner.check_alive()

    @property
    def info(self) -> EngineInfo:
        return self._core.info

    def _tokenizer(self, purpose: str) -> Tokenizer:
        """Unlike the prompts' own, it takes a text that is longer than the context."""
        return self._core.tokenizer or self._core.prompts.tokenizer(purpose)

    def _params_reader(self, fields: Mapping[str, Any]) -> ParamsReader:
        self._core.card.check_job("generate")
        return ParamsReader(fields, self._core.sampling_defaults)

    def _stream_params(self, params: ParamsLike, fields: Mapping[str, Any]) -> SamplingParams:
        params = self._params_reader(fields).one(params)
        if params.samples > 1 or params.num_beams > 1:
            raise RequestError("A stream is one continuation, so n, best_of and num_beams must be 1. Use generate.")
        return params

    def _generation_request(
        self, prompt: PromptLike, params: SamplingParams, streamed: bool = False
    ) -> Request[Result]:
        encoded = self._core.prompts.encode(prompt)
        return self._core.requests.generation(encoded, with_tool_grammar(params, encoded.reply), streamed)

    def _run(self, new_request: Callable[..., Request[T]], *arguments: Sequence[Any]) -> list[T]:
        def named(error: Exception, index: int) -> Exception:
            return type(error)(f"Prompt {index}: {error}" if len(arguments[0]) > 1 else str(error))

        requests: list[Request[T]] = []
        outcomes: list[T] = []
        try:
            for each in zip(*arguments, strict=True):
                request = new_request(*each)
                if self._core.takes_patches:
                    for image in request.images if len(arguments[0]) > 1 else ():
                        if not image.is_encoded:
                            image.grid.decode()  # Only as a check: bad pixels must not waste the prompts before them.
                elif request.images:  # Now, so that only one prompt's tiles are in memory at a time.
                    self._run_alone(ImagesRequest(request.images))
                requests.append(request)
        except RequestError as error:
            raise named(error, len(requests)) from None
        try:
            self._core.submit(requests)
            for request in requests:
                outcomes.append(self._wait(request))
            return outcomes
        except (NumericalError, RequestError) as error:
            raise named(error, len(outcomes)) from None
        finally:
            self._core.cancel(requests)

    def _run_alone(self, request: BaseRequest[T]) -> T:
        try:
            self._core.submit([request])
            return self._wait(request)
        finally:
            self._core.cancel([request])

    def _wait(self, request: BaseRequest[T]) -> T:
        self._core.run_until(lambda: request.outcome is not None)
        if isinstance(request.outcome, Exception):
            raise request.outcome
        assert request.outcome is not None
        if isinstance(request, GenerationRequest):
            return cast(T, parsed_result(cast(Result, request.outcome), request.reply))
        return request.outcome

    def _run_iter(
        self, new_request: Callable[..., Request[T]], arguments: Iterable[tuple[Any, ...]]
    ) -> Generator[T | RequestError | NumericalError, None, None]:
        window: deque[Request[T] | RequestError] = deque()

        def take_first() -> T | RequestError | NumericalError:
            try:
                return window[0] if isinstance(window[0], RequestError) else self._wait(window[0])
            except (NumericalError, RequestError) as error:
                return error

        group, tiles = Group(), 0
        takes_patches = self._core.takes_patches
        read_ahead = _PATCH_PROMPTS_AHEAD if takes_patches else _READ_AHEAD
        try:
            for each in arguments:
                try:
                    window.append(request := new_request(*each))
                    tiles += 0 if takes_patches else sum(image.tile_count for image in request.images)
                    self._core.submit([request], group)
                except RequestError as error:
                    window.append(error)
                while window and (len(window) == read_ahead or tiles >= _TILES_AHEAD):
                    yield take_first()
                    window.popleft()
                tiles = tiles if window else 0
            while window:
                yield take_first()
                window.popleft()
        finally:
            self._core.cancel(entry for entry in window if isinstance(entry, Request))

    def _stream(self, request: Request[Result]) -> Generator[Chunk, None, None]:
        assert isinstance(request, SamplingRequest)
        chunks, parser = request.collect_chunks(), ChunkParser(request.reply)
        try:
            self._core.submit([request])
            # In this order: another thread adds the last chunk before it sets the outcome.
            while request.outcome is None or chunks:
                self._core.run_until(lambda: bool(chunks) or request.outcome is not None)
                while chunks:
                    yield parser.parsed(chunks.popleft())
            self._wait(request)
        finally:
            self._core.cancel([request])


def core_of(engine: Engine) -> EngineCore:
    """The core behind an engine, for this package's other clients, such as the server. It is not public."""
    return engine._core
