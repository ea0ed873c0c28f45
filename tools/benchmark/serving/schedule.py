"""The mixed load: which requests arrive when. It depends on the seed alone, never on the server's answers."""

import random
from dataclasses import dataclass
from typing import Any

from ..workloads import Workload
from .server import CHAT, COMPLETIONS

SHORT, LONG = "Short chats", "Long prompts"
NEW_TOKENS = 32
LONG_PROMPT = Workload("long prompt", (2000,), NEW_TOKENS)
# Together these keep 2 cores a little over half busy with SmolLM2 in int8, so queues form but do not last.
CHATS_PER_SECOND = 1.2
SECONDS_PER_LONG_PROMPT = 7.5
CHAT_WORDS = (8, 24)  # the fewest and the most
_WORDS = "why does the old river town have more rain than our small farm in a long cold winter and what can we do"


@dataclass(frozen=True)
class Arrival:
    due: float  # seconds from the start of the round
    kind: str
    path: str
    fields: dict[str, Any]


def draw_schedule(seed: int, seconds: float) -> list[Arrival]:
    """Chats come at independent, uniform times. A long prompt comes in the first half of each of its periods."""
    rng = random.Random(seed)
    fields = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "stream": True, "return_token_ids": True}
    arrivals = []
    for _ in range(max(1, round(seconds * CHATS_PER_SECOND))):
        text = " ".join(rng.choices(_WORDS.split(), k=rng.randint(*CHAT_WORDS)))
        chat = {"messages": [{"role": "user", "content": text}]}
        arrivals.append(Arrival(rng.uniform(0, seconds), SHORT, CHAT, fields | chat))
    periods = max(1, round(seconds / SECONDS_PER_LONG_PROMPT))
    for period in range(periods):
        due = (period + rng.uniform(0, 0.5)) * seconds / periods
        arrivals.append(Arrival(due, LONG, COMPLETIONS, fields | {"prompt": LONG_PROMPT.draw_prompts(rng)[0]}))
    return sorted(arrivals, key=lambda arrival: arrival.due)
