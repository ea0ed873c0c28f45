"""Writes a submission's progress as OpenAI's objects: whole, or as the events of a stream."""

import json
import secrets
import time
from abc import ABC, abstractmethod

from paddle_infer.generation.continuation import Progress
from paddle_infer.processing.reply_parser import ReplyParser
from paddle_infer.processing.token_texts import TokenTexts
from paddle_infer.serving.fields import ChatFields, CompletionFields, Fields, StreamOptions
from paddle_infer.serving.logprobs import Offsets, Scored, chat_logprobs, completion_logprobs
from paddle_infer.serving.replies import Json, stream_deltas, whole_message
from paddle_infer.serving.submissions import Submission, SubmittedPrompt

# In ASCII, as some clients also split lines at Unicode's separators.
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _Choice(ABC):
    """Remembers how much of one continuation the client has been given."""

    def __init__(
        self, index: int, prompt: SubmittedPrompt, sample: int, fields: Fields, token_texts: TokenTexts
    ) -> None:
        self._index, self._prompt, self._sample, self._token_texts = index, prompt, sample, token_texts
        self._wants_logprobs, self._wants_ids = fields.top_count is not None, fields.return_token_ids
        self._characters = self._tokens = 0
        self._started = self._finished = False

    def take(self, streamed: bool) -> list[Json]:
        """What is new, as the choices of consecutive events, or as the one choice of a whole answer."""
        if self._finished or (progress := self._progress()) is None:
            return []
        if progress.tokens == self._tokens and not progress.finish_reason:
            return []
        scored = self._scored(progress) if self._wants_logprobs else None
        choices = self._write(progress.text[self._characters :], scored, progress, streamed)
        if self._wants_ids:
            choices[0]["token_ids"] = progress.token_ids[self._tokens : progress.tokens]
        self._characters, self._tokens = len(progress.text), progress.tokens
        self._started, self._finished = True, progress.finish_reason is not None
        return choices

    def logprobs_due(self) -> int:
        if not self._wants_logprobs or (progress := self._progress()) is None:
            return 0
        echoed = len(self._prompt.token_ids) if self._prompt.scoring and not self._started else 0
        return echoed + progress.tokens - self._tokens

    def usage(self) -> Json:
        """Of its own prompt, and of the tokens that the client has been given."""
        return _usage(len(self._prompt.token_ids), self._tokens)

    def _progress(self) -> Progress | None:
        """None before the first token, and for good if beams under a constraint found too few answers."""
        samples = self._prompt.progress
        return samples[self._sample] if self._sample < len(samples) else None

    def _scored(self, progress: Progress) -> list[Scored]:
        tops = progress.top_logprobs
        return [
            Scored(progress.token_ids[at], progress.logprobs[at], tops[at] if tops else {})
            for at in range(self._tokens, progress.tokens)
        ]

    @abstractmethod
    def _write(self, text: str, scored: list[Scored] | None, progress: Progress, streamed: bool) -> list[Json]: ...


class _ChatChoice(_Choice):
    def __init__(
        self, index: int, prompt: SubmittedPrompt, sample: int, fields: Fields, token_texts: TokenTexts
    ) -> None:
        super().__init__(index, prompt, sample, fields, token_texts)
        self._parser = ReplyParser(prompt.reply)
        self._may_call = isinstance(fields, ChatFields) and bool(fields.tools)
        self._has_called = False

    def _scored(self, progress: Progress) -> list[Scored]:
        """A chat's entries spell its content, of which the token that ends the turn is no part."""
        scored = super()._scored(progress)
        return scored[:-1] if progress.ends_in_stop_token else scored

    def _write(self, text: str, scored: list[Scored] | None, progress: Progress, streamed: bool) -> list[Json]:
        logprobs = None if scored is None else chat_logprobs(scored, self._token_texts)
        new = self._parser.feed(text, final=progress.finish_reason is not None)
        finish = self._parser.finish_reason(progress.finish_reason)
        if not streamed:
            message = whole_message(new)
            return [{"index": self._index, "message": message, "logprobs": logprobs, "finish_reason": finish}]
        self._has_called |= bool(new.calls)
        # Even an empty piece would give content to a message that turns out to hold only calls.
        has_content = not (self._has_called if finish else self._may_call)
        deltas = stream_deltas(new) or [{"content": ""} if has_content else {}]
        if not self._started:
            deltas[0] = {"role": "assistant", **deltas[0]}
        choices: list[Json] = [
            {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None} for delta in deltas
        ]
        choices[0]["logprobs"] = logprobs
        if finish:  # In an event of its own, as clients stop at it without reading its text.
            choices.append({"index": self._index, "delta": {}, "logprobs": None, "finish_reason": finish})
        return choices


class _CompletionChoice(_Choice):
    def __init__(
        self, index: int, prompt: SubmittedPrompt, sample: int, fields: Fields, token_texts: TokenTexts
    ) -> None:
        super().__init__(index, prompt, sample, fields, token_texts)
        self._echo = isinstance(fields, CompletionFields) and fields.echo
        self._skips_special_tokens = fields.skip_special_tokens
        self._offsets: Offsets | None = None
        tokenizer = token_texts.tokenizer
        # A constrained text does not depend on the prompt, and keeps any space at its start.
        before = tokenizer.some_word if tokenizer and fields.constraint else prompt.token_ids
        self._before = () if prompt.opens_turn else before

    def _write(self, text: str, scored: list[Scored] | None, progress: Progress, streamed: bool) -> list[Json]:
        prompt, echo, logprobs = self._prompt, self._echo and not self._started, None
        if scored is not None:
            self._offsets = self._offsets or Offsets(
                self._token_texts,
                self._before,
                len(prompt.text),
                echoed=self._echo,
                skip_special_tokens=self._skips_special_tokens,
            )
            stop_at = len(scored) - 1 if progress.ends_in_stop_token else None
            offsets = [self._offsets.of(each.token, at == stop_at) for at, each in enumerate(scored)]
            if echo:
                in_prompt = Offsets(self._token_texts, [], 0, prompt.text)
                scored, offsets = self._scored_prompt() + scored, [*map(in_prompt.of, prompt.token_ids), *offsets]
            logprobs = completion_logprobs(scored, offsets, self._token_texts)
        text = prompt.text + text if echo else text
        return [{"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": progress.finish_reason}]

    def _scored_prompt(self) -> list[Scored]:
        (first, *others), scoring = self._prompt.token_ids, self._prompt.scoring
        found = scoring.outcome if scoring else []
        assert isinstance(found, list)
        return [Scored(first, None, {})] + [
            Scored(token, each.of[token], {other: each.of[other] for other in each.top})
            for token, each in zip(others, found, strict=True)
        ]


class Answer:
    def __init__(self, submission: Submission, fields: Fields, token_texts: TokenTexts) -> None:
        self._submission, self._fields, is_chat = submission, fields, isinstance(fields, ChatFields)
        kind = _ChatChoice if is_chat else _CompletionChoice
        self._choices = [
            # One sample stands for all that are bound to be equal.
            kind(
                number * fields.n + sample,
                prompt,
                sample if prompt.generation and not fields.repeats_one_answer else 0,
                fields,
                token_texts,
            )
            for number, prompt in enumerate(submission.prompts)
            for sample in range(fields.n)
        ]
        chat_object = "chat.completion.chunk" if submission.streamed else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_object if is_chat else "text_completion",
            "created": int(time.time()),
            "model": fields.model,
        }
        options = fields.stream_options or StreamOptions()
        self._streams_usage = bool(options.include_usage)
        self._usage_in_each_event = self._streams_usage and bool(options.continuous_usage_stats)
        self._event_start = f'data: {_to_json(self._head)[:-1]},"choices":['

    def logprobs_due(self) -> int:
        """How many the next writing will hold. They are what makes it slow."""
        return sum(choice.logprobs_due() for choice in self._choices)

    def whole(self) -> bytes:
        # Choice by choice, since the encoder holds the GIL.
        choices = ",".join(_to_json(each) for choice in self._choices for each in choice.take(streamed=False))
        return f'{_to_json(self._head)[:-1]},"choices":[{choices}],"usage":{_to_json(self._total_usage())}}}'.encode()

    def events(self) -> bytes:
        """All that is new."""
        return "".join(
            self._event(_to_json(new), choice.usage() if self._usage_in_each_event else None)
            for choice in self._choices
            for new in choice.take(streamed=True)
        ).encode()

    def last_events(self) -> bytes:
        usage = self._event("", self._total_usage()) if self._streams_usage else ""
        return f"{usage}data: [DONE]\n\n".encode()

    def _event(self, choice: str, usage: Json | None) -> str:
        tail = f',"usage":{_to_json(usage)}' if self._streams_usage else ""
        return f"{self._event_start}{choice}]{tail}}}\n\n"

    def _total_usage(self) -> Json:
        fields, submission = self._fields, self._submission
        completion = submission.generated * ((fields.best_of or fields.n) if fields.repeats_one_answer else 1)
        return _usage(submission.prompt_tokens, completion)


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
