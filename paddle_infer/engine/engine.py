"""The package's front door."""

import asyncio
import os
import warnings
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, overload

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.engine import async_calls, calls
from paddle_infer.engine.arguments import ParamsReader, as_conversations, as_list, each_named, each_prompt, one_each
from paddle_infer.engine.background import BackgroundStepper
from paddle_infer.engine.core import EngineCore
from paddle_infer.engine.embeddings import Embedding, Relevance
from paddle_infer.engine.gathering import gather
from paddle_infer.engine.generation_config import sampling_defaults
from paddle_infer.engine.info import EngineInfo
from paddle_infer.engine.loading import Loader
from paddle_infer.engine.requests.base import Request
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.errors import NumericalError, RequestError
from paddle_infer.files import GENERATION_FILE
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

ParamsLike = SamplingParams | str | None
Prompts = Iterable[PromptLike] | PromptLike
TextLike = str | Sequence[int] | Array
Outcome = Result | RequestError | NumericalError


class Engine:
    """A model with its cache. Calls may come from several threads and coroutines, and are batched together."""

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
        prompts = PromptEncoder(runner.card, tokenizer, image_processor, options.special_tokens_in_messages)
        self._core = EngineCore(runner, scheduler, tokenizer, prompts)
        self._background = BackgroundStepper(self._core)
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
        """Loads a Hugging Face name, a checkpoint folder or an exported folder. See docs/reference/python.md."""
        return cls(*Loader(options_from(arguments, keywords)).from_source(source))

    @classmethod
    @takes_options
    def from_model(cls, model: object, tokenizer: object = None, *arguments: Any, **keywords: Any) -> "Engine":
        """Copies a live PaddleNLP model, with its tokenizer or processor, and leaves them unchanged."""
        return cls(*Loader(options_from(arguments, keywords)).from_model(model, tokenizer))

    def generate(
        self,
        prompts: Prompts,
        params: ParamsLike | Sequence[ParamsLike] = None,
        *,
        progress: bool | None = None,
        **fields: Any,
    ) -> list[Result]:
        """One result for each prompt, in order. All prompts are checked before any is continued.

        Any field of SamplingParams can be a keyword, as in `max_new_tokens=8`. A keyword wins over `params`.
        A long batch shows a progress bar on a terminal or in a notebook, unless `progress` says always or never.
        """
        reader, listed = self._params_reader(fields), as_list(prompts)
        return calls.run_batch(
            self._core, self._generation_request, listed, reader.for_each(listed, params), progress=progress
        )

    def generate_iter(
        self, prompts: Prompts, params: ParamsLike | Iterable[ParamsLike] = None, **fields: Any
    ) -> Generator[Outcome, None, None]:
        """Like `generate`, for any number of prompts in bounded memory. A prompt that fails yields its error."""
        pairs = self._params_reader(fields).paired(each_prompt(prompts), params)
        return calls.run_lazily(self._core, self._generation_request, pairs)

    def stream(self, prompt: PromptLike, params: ParamsLike = None, **fields: Any) -> Generator[Chunk, None, None]:
        """Yields the text as it is generated. Closing or dropping the stream cancels the request."""
        return calls.stream_chunks(
            self._core, self._generation_request(prompt, self._stream_params(params, fields), streamed=True)
        )

    async def agenerate(
        self, prompts: Prompts, params: ParamsLike | Sequence[ParamsLike] = None, **fields: Any
    ) -> list[Result]:
        """Like `generate`, but it leaves the event loop free. Cancelling it frees its blocks."""
        reader = self._params_reader(fields)
        listed = await asyncio.to_thread(as_list, prompts)
        each = await asyncio.to_thread(reader.for_each, listed, params)
        return await async_calls.run_batch(self._background, self._generation_request, listed, each)

    def astream(self, prompt: PromptLike, params: ParamsLike = None, **fields: Any) -> AsyncGenerator[Chunk, None]:
        """Like `stream`, for `async for`. An error in the prompt is raised in place of the first chunk."""
        new_request = partial(self._generation_request, prompt, self._stream_params(params, fields), streamed=True)
        return async_calls.stream_chunks(self._background, new_request)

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
        self._check_job("generate")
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
            self._check_job("caption")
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
        encoded = (calls.run_alone(self._core, self._core.requests.image(image))[0] for image in images)
        return np.stack([np.mean(image.features.mean_tokens, axis=0) for image in encoded])

    def logits(self, prompts: Prompts, *, progress: bool | None = None) -> list[Array]:
        """One float32 array [positions, vocabulary] for each prompt."""
        self._check_job("score")
        return calls.run_batch(self._core, self._core.requests.logits, as_list(prompts), progress=progress)

    def score(
        self, prompts: Prompts, continuations: Iterable[str | Sequence[int]] | str, *, progress: bool | None = None
    ) -> list[list[float]]:
        """For each prompt, the log-probability of each token of its continuation."""
        self._check_job("score")
        listed = as_list(prompts)
        each = one_each("continuations", as_list(continuations, "continuations"), listed)
        return calls.run_batch(self._core, self._core.requests.score, listed, each, progress=progress)

    def classify(
        self, prompts: Prompts, labels: Iterable[str], *, progress: bool | None = None
    ) -> list[Classification]:
        """For each prompt, the label that is likeliest to follow it, and each label's probability."""
        self._check_job("classify")
        speller, listed = LabelSpeller(labels, self._core.prompts), as_list(prompts)
        return calls.run_batch(
            self._core, self._core.requests.classification, listed, [speller] * len(listed), progress=progress
        )

    def classify_iter(
        self, prompts: Prompts, labels: Iterable[str]
    ) -> Generator[Classification | RequestError | NumericalError, None, None]:
        """Like `classify`, for any number of prompts in bounded memory. A prompt that fails yields its error."""
        self._check_job("classify")
        speller = LabelSpeller(labels, self._core.prompts)
        return calls.run_lazily(
            self._core, self._core.requests.classification, ((each, speller) for each in each_prompt(prompts))
        )

    def embed(
        self,
        texts: Iterable[TextLike] | TextLike,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        progress: bool | None = None,
    ) -> Array:
        """Float32 [texts, width], pooled and normalised as the checkpoint says. See docs/reference/embeddings.md."""
        texts = each_prompt(texts, "texts")
        outcomes = self.embed_iter(
            texts, prompt=prompt, prompt_name=prompt_name, dimensions=dimensions, truncate=truncate
        )
        card = self._core.card
        return gather(
            outcomes, lambda each: each.vector, (dimensions or card.output_width,), "Text", card, texts, progress
        )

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
        return calls.run_lazily(self._core, core.requests.embedding, zip(encoded, repeat(dimensions)))

    def rerank(
        self, query: str, documents: Iterable[str] | str, *, truncate: bool = False, progress: bool | None = None
    ) -> Array:
        """Float32 [documents]: how well each answers the query, in the order given. Higher is better."""
        self._check_job("rerank")
        if not isinstance(query, str):
            raise RequestError(f"The query must be a string, not {type(query).__name__}.")
        documents = each_prompt(documents, "documents")
        outcomes = self.rerank_iter(zip(repeat(query), documents), truncate=truncate)
        return gather(outcomes, lambda each: each.score, (), "Document", self._core.card, documents, progress)

    def rerank_iter(
        self, pairs: Iterable[tuple[str, str]], *, truncate: bool = False
    ) -> Generator[Relevance | RequestError | NumericalError, None, None]:
        """Scores any number of (query, document) pairs in bounded memory. A pair that fails yields its error."""
        encoder = TextEncoder(self._core.card, self._core.prompts, "rerank", truncate=truncate)
        return calls.run_lazily(
            self._core, self._core.requests.relevance, zip(encoder.encode(each_prompt(pairs, "pairs")))
        )

    def export(self, folder: str | os.PathLike[str], *, loop: bool = False, bundle_ops: bool = False) -> None:
        """Writes a folder that `from_pretrained` runs on Paddle Inference. See docs/reference/export.md."""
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

    def close(self) -> None:
        """Gives back the weights, the cache and any ranks. Calls that are running, and later ones, raise BackendError.

        `info`, `tokenize` and `detokenize` go on working. Closing twice does no harm.
        """
        self._core.close()

    @property
    def closed(self) -> bool:
        return self._core.closed

    def __enter__(self) -> "Engine":
        self._core.check_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        info = self.info
        ranks = f", {info.tensor_parallel} ranks" if info.tensor_parallel > 1 else ""
        return (
            f"<Engine {info.family}{' export' * info.exported}, {info.weights} ({info.weight_bytes / 1e6:,.1f} MB), "
            f"{info.backend} ops on {info.device}{ranks}, context {info.context_length}{', closed' * self.closed}>"
        )

    @property
    def _runner(self) -> RunnerLike:
        return self._core.runner

    def _check_job(self, job: str) -> None:
        self._core.check_open()
        self._core.card.check_job(job)

    def _tokenizer(self, purpose: str) -> Tokenizer:
        """Unlike the prompts' own, it takes a text that is longer than the context."""
        return self._core.tokenizer or self._core.prompts.tokenizer(purpose)

    def _params_reader(self, fields: Mapping[str, Any]) -> ParamsReader:
        self._check_job("generate")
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


def core_of(engine: Engine) -> EngineCore:
    """The core behind an engine, for this package's other clients, such as the server. It is not public."""
    return engine._core
