"""The figures of a job's closing line."""

import time
from dataclasses import dataclass


@dataclass
class Throughput:
    """What this run has done, from when its model was loaded to its latest row."""

    rows: int = 0
    tokens: int = 0
    seconds: float = 0.0
    _started: float = 0.0

    def start(self, seconds_ago: float = 0.0) -> None:
        self.rows, self.tokens, self._started = 0, 0, time.perf_counter() - seconds_ago

    def add_row(self, tokens: int) -> None:
        self.rows += 1
        self.tokens += tokens
        self.seconds = time.perf_counter() - self._started
