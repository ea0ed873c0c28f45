"""/v1/embeddings and /v1/rerank: their fields, the engine's work for them, and their answers."""

import base64
import secrets
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import to_json

from paddle_infer.engine.core import EngineCore
from paddle_infer.engine.requests.base import Request
from paddle_infer.errors import RequestError, TooLongError
from paddle_infer.processing.texts import EncodedText, TextEncoder
from paddle_infer.serving.errors import ApiError
from paddle_infer.serving.fields import BodyFields
from paddle_infer.serving.replies import Json
from paddle_infer.serving.settings import ServerSettings
from paddle_infer.serving.submissions import TextSubmission

_FOREIGN_IDS = " LangChain's OpenAIEmbeddings sends OpenAI's ids unless it has check_embedding_ctx_length=False."


class TextFields(BodyFields):
    truncate: bool = False

    @property
    def repeated_characters(self) -> int:
        """Of the query or the prompt, which is tokenised again with each text."""
        raise NotImplementedError

    def prepare(self, core: EngineCore, settings: ServerSettings) -> TextSubmission:
        raise NotImplementedError

    def answer(self, outcomes: Sequence[Any]) -> bytes:
        raise NotImplementedError

    def _summary(self, outcomes: Sequence[Any]) -> Json:
        tokens = sum(each.tokens for each in outcomes)
        summary = {"model": self.model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        return summary | {"truncated": sum(each.truncated for each in outcomes)} if self.truncate else summary


class EmbeddingFields(TextFields):
    job: ClassVar[str] = "embed"

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    # Beyond OpenAI's.
    prompt: str | None = None
    prompt_name: str | None = None

    @property
    def texts(self) -> list[Any]:
        given = self.input
        return given if isinstance(given, list) and not (given and isinstance(given[0], int)) else [given]

    @property
    def repeated_characters(self) -> int:
        return len(self.prompt or "") * len(self.texts)

    def prepare(self, core: EngineCore, settings: ServerSettings) -> TextSubmission:
        texts, width = self.texts, core.card.output_width
        if not texts or not all(isinstance(text, str | list) for text in texts):
            raise ApiError("input must be a string, a list of token ids, or a list of one or more of either.", "input")
        _check_count(len(texts), "input", settings)
        if self.dimensions and self.dimensions > width:
            raise ApiError(f"dimensions must be at most {width}, the width of the model's vectors.", "dimensions")
        _check_repeated(self.repeated_characters, "prompt", settings)
        try:
            encoder = TextEncoder(
                core.card,
                core.prompts,
                self.job,
                prompt=self.prompt,
                prompt_name=self.prompt_name,
                truncate=self.truncate,
            )
        except RequestError as error:
            raise ApiError(str(error), "prompt" if self.prompt_name is None else "prompt_name") from None
        return _submission(texts, encoder, lambda text: core.requests.embedding(text, self.dimensions), "input")

    def answer(self, outcomes: Sequence[Any]) -> bytes:
        def written(vector: Any) -> object:
            return base64.b64encode(vector.astype("<f4")) if self.encoding_format == "base64" else vector.tolist()

        # Vector by vector, since the encoder holds the GIL.
        data = b",".join(
            to_json({"object": "embedding", "index": index, "embedding": written(each.vector)})
            for index, each in enumerate(outcomes)
        )
        return b'{"object":"list","data":[%b],%b' % (data, to_json(self._summary(outcomes))[1:])


class RerankFields(TextFields):
    job: ClassVar[str] = "rerank"

    query: str
    documents: list[Any]
    top_n: Annotated[int, Field(ge=0)] = 0  # 0 is all.
    return_documents: bool = False

    @property
    def repeated_characters(self) -> int:
        return len(self.query) * len(self.documents)

    def prepare(self, core: EngineCore, settings: ServerSettings) -> TextSubmission:
        _check_count(len(self.documents), "documents", settings)
        self.documents = [
            each["text"] if isinstance(each, dict) and each.keys() == {"text"} else each for each in self.documents
        ]
        if not self.documents or not all(isinstance(each, str) for each in self.documents):
            raise ApiError('documents must be a list of one or more strings, or of {"text": string}.', "documents")
        _check_repeated(self.repeated_characters, "query", settings)
        encoder = TextEncoder(core.card, core.prompts, self.job, truncate=self.truncate)
        return _submission(
            [(self.query, each) for each in self.documents], encoder, core.requests.relevance, "documents"
        )

    def answer(self, outcomes: Sequence[Any]) -> bytes:
        best = sorted(range(len(outcomes)), key=lambda index: -outcomes[index].score)[: self.top_n or None]
        results = [{"index": index, "relevance_score": outcomes[index].score} for index in best]
        for result in results if self.return_documents else ():
            result["document"] = {"text": self.documents[result["index"]]}
        return to_json({"id": f"rerank-{secrets.token_hex(12)}", "results": results, **self._summary(outcomes)})


def _submission(
    texts: Sequence[object],
    encoder: TextEncoder,
    new_request: Callable[[EncodedText | RequestError], Request[Any]],
    param: str,
) -> TextSubmission:
    requests = []
    for index, encoded in enumerate(encoder.encode(texts)):
        try:
            requests.append(new_request(encoded))
        except RequestError as error:
            advice = _FOREIGN_IDS if isinstance(texts[index], list) else ""
            code = "context_length_exceeded" if isinstance(error, TooLongError) else None
            raise ApiError(f"{param}[{index}]: {error}{advice}", param, code=code) from None
    return TextSubmission(requests)


def _check_count(count: int, param: str, settings: ServerSettings) -> None:
    if count > settings.max_texts:
        raise ApiError(
            f"There are {count} texts, but this server's limit is {settings.max_texts} (--max-texts). "
            "Split them over several requests.",
            param,
        )


def _check_repeated(characters: int, param: str, settings: ServerSettings) -> None:
    if characters > settings.max_body_bytes:
        raise ApiError(
            f"The {param}, once for each text, is over this server's limit of {settings.max_body_bytes} "
            "bytes (--max-body-bytes). Shorten it, or send fewer texts.",
            param,
            status=413,
            code="request_too_large",
        )
