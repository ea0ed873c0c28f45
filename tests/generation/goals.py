"""Goals for a model that does not exist."""

from paddle_infer import SamplingParams
from paddle_infer.card import CacheSpec, ModelCard
from paddle_infer.generation.continuation import Goal


def goal_of(vocab_size, eos=(), prompt=(0,), streamed=False, **params):
    card = ModelCard("none", "cpu", "float32", vocab_size, 512, 8, tuple(eos), CacheSpec(1, (1,), "float32"), 0, 0)
    return Goal(SamplingParams(**params), card, prompt, streamed)
