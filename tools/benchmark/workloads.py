"""The work that is timed: greedy generation from random token ids, with EOS ignored."""

import random
from dataclasses import dataclass, replace

FIRST_ORDINARY_TOKEN = 100  # special tokens sit at the two ends of a vocabulary
LAST_ORDINARY_TOKEN = 49000


@dataclass(frozen=True)
class Workload:
    name: str
    prompt_lengths: tuple[int, ...]
    new_tokens: int
    counts_prompt: bool = False  # whether tokens/s means prompt tokens or new tokens
    turns: int = 1  # timed runs for each repeat: a short run is a noisy one

    @property
    def counted_tokens(self) -> int:
        return sum(self.prompt_lengths) if self.counts_prompt else len(self.prompt_lengths) * self.new_tokens

    def draw_prompts(self, rng: random.Random) -> list[list[int]]:
        """New ids at each call, so that no prefix cache helps."""
        tokens = range(FIRST_ORDINARY_TOKEN, LAST_ORDINARY_TOKEN)
        return [rng.choices(tokens, k=length) for length in self.prompt_lengths]

    def warm_up(self, tokens: int = 512) -> "Workload":
        """A shorter version that still reaches the same kernels: full steps, and as many sequences."""
        longest = max(16, tokens // len(self.prompt_lengths))
        lengths = tuple(min(length, longest) for length in self.prompt_lengths)
        return replace(self, prompt_lengths=lengths, new_tokens=min(self.new_tokens, 4))


# Skewed short and in no order, like real traffic: 3,351 tokens in all.
RAGGED_LENGTHS = (
    *(41, 212, 12, 88, 27, 400, 63, 8, 131, 35, 19, 274, 54, 104, 15, 172),
    *(72, 23, 336, 47, 10, 150, 31, 96, 241, 58, 17, 117, 38, 305, 80, 75),
)
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("prefill", (512,), 1, counts_prompt=True, turns=3),
        Workload("decode", (16,), 128),
        Workload("batch", RAGGED_LENGTHS, 48),
    )
}
# Far more tokens than are ever in use at once, so a prefix cache that keeps them shows in the peak memory.
BATCH_JOB = Workload("batch-job", (200, 350, 250, 400, 300, 300) * 8, 8, counts_prompt=True)
