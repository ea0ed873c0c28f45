"""Turns a request's fields into a submission: templates, tokens, images, and the check that it all fits."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator

from paddle_infer.batch import BLOCK_TOKENS, blocks_for
from paddle_infer.engine.core import EngineCore
from paddle_infer.errors import ImageError, RequestError, TooLongError
from paddle_infer.generation.tool_grammar import with_tool_grammar
from paddle_infer.processing.detokenizer import Detokenizer
from paddle_infer.serving.errors import ApiError, as_api_error, unsupported
from paddle_infer.serving.fields import ChatFields, CompletionFields, Fields
from paddle_infer.serving.messages import read_messages
from paddle_infer.serving.settings import ServerSettings
from paddle_infer.serving.submissions import Submission, SubmittedPrompt

_MOST_LOGPROBS = 4_000_000  # Each takes some hundred bytes until the answer is sent.
_FIELD_OF_PARAMETER = {
    "logit_bias": "logit_bias",
    "max_pixels": "mm_processor_kwargs.max_pixels",
    "min_pixels": "mm_processor_kwargs.min_pixels",
    "template_options": "chat_template_kwargs",
    "tool_choice": "tool_choice",
    "tools": "tools",
}


def prepare(fields: Fields, core: EngineCore, settings: ServerSettings) -> Submission:
    if isinstance(fields, ChatFields):
        prompts = [_chat_prompt(fields, core, settings)]
    else:
        assert isinstance(fields, CompletionFields)
        prompts = _completion_prompts(fields, core, settings)
    if fields.top_count is not None:
        tokens = sum(
            request.longest - request.root.next_logit_position for prompt in prompts for request in prompt.requests
        )
        if tokens * max(fields.best_of or fields.n, fields.num_beams) * (fields.top_count + 1) > _MOST_LOGPROBS:
            raise ApiError(
                f"The answer could hold over {_MOST_LOGPROBS:,} log-probabilities. Ask for fewer tokens or choices.",
                "logprobs",
            )
    return Submission(prompts, fields.stream)


def _completion_prompts(fields: CompletionFields, core: EngineCore, settings: ServerSettings) -> list[SubmittedPrompt]:
    prompts, prepared = fields.prompts(settings), dict[int, SubmittedPrompt]()
    # Those that may be over the context go first, so that one is refused before the others are tokenized.
    for index in sorted(range(len(prompts)), key=lambda index: -max(len(prompts[index]), core.card.context_length)):
        try:
            prepared[index] = _completion_prompt(prompts[index], fields, core)
        except (ApiError, RequestError) as error:
            if len(prompts) > 1:
                error.args = (f"Prompt {index}: {error}",)
            raise
    return [prepared[index] for index in range(len(prompts))]


def _chat_prompt(fields: ChatFields, core: EngineCore, settings: ServerSettings) -> SubmittedPrompt:
    limits = fields.mm_processor_kwargs.model_dump(exclude_none=True)
    if limits and not core.card.patches:
        raise unsupported("mm_processor_kwargs", "It is for a model that takes images of any size. Leave it out.")
    messages = read_messages(fields.messages, settings)
    with _blaming_a_field(fields, otherwise="messages"):
        prompt = core.prompts.chat_prompt(
            messages,
            tools=fields.tools or None,
            tool_choice=fields.tool_choice,
            parallel_tool_calls=fields.parallel_tool_calls,
            template_options=fields.chat_template_kwargs or None,
        )
        encoded = core.prompts.encode(dataclasses.replace(prompt, **limits))
    tokens = _tokens_to_generate(fields, len(encoded.token_ids), core)
    with _blaming_a_field(fields):
        params = with_tool_grammar(fields.params(tokens), encoded.reply)
        generation = core.requests.generation(encoded, params, fields.stream)
    return SubmittedPrompt(encoded.token_ids, "", generation, reply=encoded.reply)


def _completion_prompt(prompt: str | list[int], fields: CompletionFields, core: EngineCore) -> SubmittedPrompt:
    with _blaming_a_field(fields, otherwise="prompt"):
        encoded = core.prompts.encode(prompt)
    token_ids, generation, scoring = encoded.token_ids, None, None
    if tokens := _tokens_to_generate(fields, len(token_ids), core):
        with _blaming_a_field(fields):
            generation = core.requests.generation(encoded, fields.params(tokens), fields.stream, fields.echo)
    if fields.echo and fields.logprobs is not None and len(token_ids) > 1:
        with _blaming_a_field(fields, otherwise="echo" if core.card.encoder else None):
            scoring = core.requests.prompt_logprobs(encoded, fields.logprobs)
    if not isinstance(prompt, str):
        prompt = ""
        if core.tokenizer and (fields.echo or fields.logprobs is not None):
            # A character that the prompt leaves unfinished is given with the answer, if there is one.
            detokenizer = Detokenizer(core.tokenizer, [])
            prompt = detokenizer.push(token_ids) + ("" if generation else detokenizer.flush())
    return SubmittedPrompt(token_ids, prompt, generation, scoring, opens_turn=encoded.opens_turn)


def _tokens_to_generate(fields: Fields, prompt_tokens: int, core: EngineCore) -> int:
    context, cache, asked = core.card.context_length, core.cache_tokens, fields.max_tokens
    # An encoder's prompt takes none of the decoder's context, and shares no block with the answer.
    in_context, in_cache = (0, blocks_for(prompt_tokens) * BLOCK_TOKENS) if core.card.encoder else (prompt_tokens,) * 2
    room, limit, holder = min(
        (context - in_context, context, "model's context"), (cache - in_cache, cache, "server's cache")
    )
    if asked is None:
        asked = max(1, min(room, fields.default_tokens or room))
    if asked > room:
        raise _too_long(
            f"The prompt has {prompt_tokens} tokens and {asked} more are asked for, but the {holder} holds {limit}. "
            "Shorten the prompt, or ask for fewer tokens.",
            "max_tokens",
        )
    return asked


@contextlib.contextmanager
def _blaming_a_field(fields: Fields, otherwise: str | None = None) -> Iterator[None]:
    """Gives the engine's refusal as one of the request's field. Its message opens with the engine's name for that."""
    try:
        yield
    except TooLongError as error:
        raise _too_long(str(error), otherwise) from None
    except ImageError as error:
        raise as_api_error(error) from None
    except RequestError as error:
        field_of = dict(_FIELD_OF_PARAMETER)
        if constraint := fields.constraint:
            field_of[constraint.parameter] = constraint.field
        parameter, rest = re.split(r"(?=\W|$)", str(error), maxsplit=1)
        if field := field_of.get(parameter):
            raise ApiError(field + rest, field) from None
        raise ApiError(str(error), otherwise) from None


def _too_long(message: str, param: str | None) -> ApiError:
    return ApiError(message, param, code="context_length_exceeded")
