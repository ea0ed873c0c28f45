"""Turns a request's fields into a job: templates, tokens, images, and the check that it all fits."""

from paddle_infer.engine.direct import DirectEngine
from paddle_infer.errors import RequestError
from paddle_infer.processing.detokenizer import Detokenizer
from paddle_infer.processing.prompt import TooLongError
from paddle_infer.serving.errors import ApiError
from paddle_infer.serving.fields import ChatFields, CompletionFields, Fields
from paddle_infer.serving.jobs import Job, PromptJob
from paddle_infer.serving.messages import read_messages
from paddle_infer.serving.settings import ServerSettings

_MOST_LOGPROBS = 4_000_000  # Each takes some hundred bytes until the answer is sent.


def prepare(fields: Fields, engine: DirectEngine, settings: ServerSettings) -> Job:
    if isinstance(fields, ChatFields):
        prompts = [_chat_job(fields, engine, settings)]
    else:
        assert isinstance(fields, CompletionFields)
        prompts = _completion_jobs(fields, engine, settings)
    if fields.top_count is not None:
        tokens = sum(request.longest - request.root.next_wanted for prompt in prompts for request in prompt.requests)
        if tokens * max(fields.best_of or fields.n, fields.num_beams) * (fields.top_count + 1) > _MOST_LOGPROBS:
            raise ApiError(
                f"The answer could hold over {_MOST_LOGPROBS:,} log-probabilities. Ask for fewer tokens or choices.",
                "logprobs",
            )
    return Job(prompts, fields.stream)


def _completion_jobs(fields: CompletionFields, engine: DirectEngine, settings: ServerSettings) -> list[PromptJob]:
    prompts, jobs = fields.prompts(settings), list[PromptJob]()
    try:
        for prompt in prompts:
            jobs.append(_completion_job(prompt, fields, engine))
    except (ApiError, RequestError) as error:
        if len(prompts) > 1:
            error.args = (f"Prompt {len(jobs)}: {error}",)
        raise
    return jobs


def _chat_job(fields: ChatFields, engine: DirectEngine, settings: ServerSettings) -> PromptJob:
    messages = read_messages(fields.messages, settings)
    try:
        encoded = engine.encode(engine.engine.chat_prompt(messages))
    except RequestError as error:
        raise _prompt_error(error, "messages") from None
    params = fields.params(_tokens_to_generate(fields, len(encoded.token_ids), engine))
    return PromptJob(encoded.token_ids, "", engine.generation(encoded, params, fields.stream))


def _completion_job(prompt: str | list[int], fields: CompletionFields, engine: DirectEngine) -> PromptJob:
    try:
        encoded = engine.encode(prompt)
    except RequestError as error:
        raise _prompt_error(error, "prompt") from None
    token_ids, generation, scoring = encoded.token_ids, None, None
    if tokens := _tokens_to_generate(fields, len(token_ids), engine):
        generation = engine.generation(encoded, fields.params(tokens), fields.stream, fields.echo)
    if fields.echo and fields.logprobs is not None and len(token_ids) > 1:
        scoring = engine.prompt_logprobs(encoded, fields.logprobs)
    if not isinstance(prompt, str):
        prompt = ""
        if engine.tokenizer and (fields.echo or fields.logprobs is not None):
            # A character that the prompt leaves unfinished is given with the answer, if there is one.
            detokenizer = Detokenizer(engine.tokenizer, [])
            prompt = detokenizer.push(token_ids) + ("" if generation else detokenizer.flush())
    return PromptJob(token_ids, prompt, generation, scoring)


def _tokens_to_generate(fields: Fields, prompt_tokens: int, engine: DirectEngine) -> int:
    limit, holder = min((engine.card.context_length, "model's context"), (engine.cache_tokens, "server's cache"))
    room, wanted = limit - prompt_tokens, fields.max_tokens
    if wanted is None:
        wanted = max(1, min(room, fields.default_tokens or room))
    if wanted > room:
        raise _too_long(
            f"The prompt has {prompt_tokens} tokens and {wanted} more are asked for, but the {holder} holds {limit}. "
            "Shorten the prompt, or ask for fewer tokens.",
            "max_tokens",
        )
    return wanted


def _prompt_error(error: RequestError, param: str) -> ApiError:
    return _too_long(str(error), param) if isinstance(error, TooLongError) else ApiError(str(error), param)


def _too_long(message: str, param: str) -> ApiError:
    return ApiError(message, param, code="context_length_exceeded")
