"""Resolves parameters against a model that does not exist."""

from paddle_infer import SamplingParams
from paddle_infer.card import CacheSpec, ModelCard
from paddle_infer.generation.resolved import ResolvedParams
from paddle_infer.processing.prompt import EncodedPrompt


def resolve(vocab_size, eos=(), prompt=(0,), streamed=False, **params):
    card = ModelCard("none", "cpu", "float32", vocab_size, 512, 8, tuple(eos), CacheSpec(1, (1,), "float32"), 0, 0)
    return ResolvedParams(SamplingParams(**params), card, EncodedPrompt(list(prompt)), streamed)
