"""The server's former way to the core."""

from paddle_infer.engine.engine import Engine, core_of
from paddle_infer.engine.requests.scoring import PromptLogprobsRequest as PromptLogprobsRequest


class DirectEngine:
    def __init__(self, engine: Engine) -> None:
        self.engine, core = engine, core_of(engine)
        self.tokenizer, self.scheduler, self.card = core.tokenizer, core.scheduler, core.card
        self.cache_tokens, self.encode = core.cache_tokens, core.prompts.encode
        self.generation, self.prompt_logprobs = core.requests.generation, core.requests.prompt_logprobs
        self.submit, self.cancel, self.step = core.submit, core.cancel, core.step
