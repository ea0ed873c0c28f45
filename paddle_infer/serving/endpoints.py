"""What the exchanges differ in: how a body becomes a submission, and how its answer is sent."""

from collections.abc import Callable
from functools import partial

from starlette.requests import ClientDisconnect

from paddle_infer.serving.answers import Answer
from paddle_infer.serving.exchange import UNBUFFERED_HEADER, Exchange, Respond
from paddle_infer.serving.fields import ChatFields, Fields
from paddle_infer.serving.messages import count_images
from paddle_infer.serving.preparing import prepare
from paddle_infer.serving.service import Service
from paddle_infer.serving.submissions import Submission
from paddle_infer.serving.texts import TextFields

# Up to these, the work takes a millisecond or two, and is not worth a thread.
_FEW_LOGPROBS = 32
_FEW_TEXTS = 16

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    UNBUFFERED_HEADER,
]


class GenerationExchange(Exchange):
    def __init__(self, service: Service, kind: type[Fields]) -> None:
        super().__init__(service)
        self._kind = kind

    async def _prepare(self, body: bytes) -> tuple[Submission, Respond]:
        service, workers, lane = self._service, self._service.workers, self._lane(len(body))
        fields = await self._read(self._kind, body)
        fields.take_defaults(service.core.sampling_defaults)
        images = (
            await workers.run(lane, partial(count_images, fields.messages)) if isinstance(fields, ChatFields) else 0
        )
        if isinstance(fields, ChatFields) or fields.may_need_grammar:  # A template or a grammar may be slow.
            lane = workers.images if images else workers.text(len(body), fields.may_need_grammar)
        submission = await workers.run(lane, partial(prepare, fields, service.core, service.settings))
        if isinstance(fields, ChatFields):
            fields.messages = None
        answer = Answer(submission, fields, service.token_texts)
        if submission.streamed:
            return submission, partial(self._stream, submission, answer)
        return submission, partial(self._send_whole, submission, partial(self._written, answer, answer.whole))

    async def _stream(self, submission: Submission, answer: Answer) -> None:
        await self._start(_STREAM_HEADERS)
        try:
            while True:
                await submission.updated.wait()
                submission.updated.clear()
                done = submission.done  # Read before the progress, which is then sure to be the last.
                events = await self._written(answer, answer.events)
                if done and not submission.error:
                    return await self._write(events + answer.last_events(), 200)
                await self._write(events)
                if done and submission.error:
                    refusal = self._as_api_error(submission.error)
                    break
        except ClientDisconnect:
            raise
        except Exception as error:
            refusal = self._as_api_error(error)
        return await self._write(f"data: {refusal.json()}\n\n".encode(), refusal.status)

    async def _written(self, answer: Answer, write: Callable[[], bytes]) -> bytes:
        workers = self._service.workers
        return await workers.run(workers.answers if answer.logprobs_due() > _FEW_LOGPROBS else None, write)


class TextExchange(Exchange):
    def __init__(self, service: Service, kind: type[TextFields]) -> None:
        super().__init__(service)
        self._kind = kind

    async def _prepare(self, body: bytes) -> tuple[Submission, Respond]:
        service, workers = self._service, self._service.workers
        fields = await self._read(self._kind, body)
        # A query or a prompt counts once for each text, so a small body can be much work.
        size = len(body) + fields.repeated_characters
        submission = await workers.run(self._lane(size), partial(fields.prepare, service.core, service.settings))
        lane = workers.answers if len(submission.requests) > _FEW_TEXTS else None
        write = partial(workers.run, lane, partial(fields.answer, submission.outcomes))
        return submission, partial(self._send_whole, submission, write)
