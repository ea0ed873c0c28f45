"""The engine's work for one HTTP request, as the engine's thread shows it to the event loop."""

import asyncio
import time
from typing import Any

from paddle_infer.engine.requests.base import Request
from paddle_infer.engine.requests.generation import GenerationRequest
from paddle_infer.engine.requests.scoring import PromptLogprobsRequest
from paddle_infer.generation.continuation import Progress
from paddle_infer.processing.replies import ReplyFormat


class SubmittedPrompt:
    """One prompt. It has no `generation` if no token is wanted, and a `scoring` if its own are to be scored."""

    def __init__(
        self,
        token_ids: list[int],
        text: str,
        generation: GenerationRequest | None,
        scoring: PromptLogprobsRequest | None = None,
        reply: ReplyFormat | None = None,
        opens_turn: bool = False,
    ) -> None:
        self.token_ids, self.text, self.generation, self.scoring = token_ids, text, generation, scoring
        self.reply = reply  # How a chat's answer marks its reasoning and its calls.
        self.opens_turn = opens_turn  # A completion is a text of its own, as an encoder-decoder's is.
        self.requests: list[Request[Any]] = [request for request in (scoring, generation) if request]
        # Replaced whole, never changed. A client that is slow misses some, and so nothing queues up for it.
        self.progress: list[Progress] = []
        self.generated = 0
        self.done = False

    def observe(self, streamed: bool) -> bool:
        """True if `progress` is new. Raises the error of a request that failed."""
        done = True
        for request in self.requests:
            if request.outcome is None:
                done = False
            elif isinstance(request.outcome, Exception):
                raise request.outcome
        generation, generated_before = self.generation, self.generated
        if self.scoring and self.scoring.outcome is None:
            return False
        self.generated, self.done = generation.generated if generation else 0, done
        if not done and not (streamed and self.generated > generated_before):
            return False
        if generation is None:
            self.progress = [Progress("", 0, "length", [], [], [])]
        else:
            self.progress = [continuation.progress() for continuation in generation.continuations]
        return True


class Submission:
    def __init__(self, prompts: list[SubmittedPrompt], streamed: bool) -> None:
        self.prompts, self.streamed = prompts, streamed
        self.requests = [request for prompt in prompts for request in prompt.requests]
        self.prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        self.updated = asyncio.Event()
        self.generated = 0
        self.first_token_time: float | None = None
        self.last_token_time = 0.0
        self.error: Exception | None = None
        self.done = False  # Set last, so that who sees it sees the rest.

    def observe(self) -> bool:
        """On the engine's thread, after a step. True if the client has something new to hear."""
        changed, generated, done = False, 0, True
        try:
            for prompt in self.prompts:
                if not prompt.done:
                    changed |= prompt.observe(self.streamed)
                    done &= prompt.done
                generated += prompt.generated
        except Exception as error:
            self.fail(error)
            return True
        if generated > self.generated:
            self.generated, self.last_token_time = generated, time.monotonic()
            self.first_token_time = self.first_token_time or self.last_token_time
        self.done = done
        return done or (changed and self.streamed)

    def fail(self, error: Exception) -> None:
        self.error = error
        self.done = True


class TextSubmission(Submission):
    """Texts to embed or to rerank. They end in order, so a step costs no look at those that wait."""

    def __init__(self, requests: list[Request[Any]]) -> None:
        super().__init__([], streamed=False)
        self.requests = requests
        self.prompt_tokens = sum(request.longest for request in requests)
        self.outcomes: list[Any] = []

    def observe(self) -> bool:
        while len(self.outcomes) < len(self.requests):
            outcome = self.requests[len(self.outcomes)].outcome
            if outcome is None:
                return False
            if isinstance(outcome, Exception):
                self.fail(outcome)
                return True
            self.outcomes.append(outcome)
        self.done = True
        return True
