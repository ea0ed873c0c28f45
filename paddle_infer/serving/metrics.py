"""What /metrics reports. No label takes its value from a request."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from paddle_infer.engine.core import EngineCore
from paddle_infer.serving.submissions import Submission

_PREFIX = "paddle_infer_"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)


class Metrics(Collector):
    def __init__(self, core: EngineCore, in_flight: Callable[[], int]) -> None:
        self._core, self._in_flight = core, in_flight
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Requests that have ended.", "endpoint", "status")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in the prompts that were accepted.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens generated.")
        self.step_seconds = self._histogram("step", "One step of the engine.")
        self._first_token = self._histogram("first_token", "From a request's arrival to its first token.")
        self._per_token = self._histogram("per_token", "A request's mean time between the tokens of a choice.")
        self._request = self._histogram("request", "From a request's arrival to the end of its answer.")

    def record_answer(self, submission: Submission, arrived: float, ended: float) -> None:
        self._request.observe(ended - arrived)
        if submission.first_token_time is not None:
            self._first_token.observe(submission.first_token_time - arrived)
            longest = max(progress.tokens for prompt in submission.prompts for progress in prompt.progress)
            if longest > 1 and submission.last_token_time > submission.first_token_time:
                self._per_token.observe((submission.last_token_time - submission.first_token_time) / (longest - 1))

    def collect(self) -> Iterator[Metric]:
        info, scheduler = self._core.info, self._core.scheduler
        for name, meaning, value in (
            ("requests_in_flight", "Requests that count against the queue's limit.", self._in_flight()),
            ("sequences_waiting", "Sequences that wait for room in a step or in the cache.", scheduler.waiting),
            ("cache_blocks_held", "Cache blocks of unfinished requests.", info.cache_blocks_held),
            ("cache_blocks", "All blocks of the cache.", scheduler.blocks.capacity),
            ("cache_bytes_used", "The part of the cache that has ever been written to.", info.cache_bytes_used),
        ):
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)
        for name, meaning, value in (
            ("computed_tokens", "Tokens that passed the model; cached prefixes do not.", info.tokens_computed),
            ("preemptions", "Times that a sequence gave up its blocks.", info.preemptions),
            ("image_tiles", "Image tiles encoded. An image of patches counts as one.", info.tiles_encoded),
        ):
            yield CounterMetricFamily(_PREFIX + name, meaning, value)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"{_PREFIX}{name}_seconds", meaning, registry=self.registry, buckets=_SECONDS)
