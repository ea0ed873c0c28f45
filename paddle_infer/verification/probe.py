"""One fixed piece of work, which every form of a model is given."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paddle_infer.batch import BLOCK_TOKENS, Array, ModelInputs, Run
from paddle_infer.card import ModelCard
from paddle_infer.layers.cache import KVCache
from paddle_infer.runtime.export.writing import probe_image_encoder
from paddle_infer.runtime.runner import Runner
from paddle_infer.verification.tolerance import difference, logit_difference, score_difference

# One prompt spans two blocks, one is a lone token, and one crosses into a new block as it decodes.
_PROMPTS = ((BLOCK_TOKENS + 5, (4, 1)), (1, (3,)), (BLOCK_TOKENS - 1, (0, 2)))
_BLOCKS = 5
_DECODE_STEPS = 3
_MEASURES = {"logits": logit_difference, "vectors": difference, "scores": score_difference}


@dataclass(frozen=True)
class Observation:
    kind: str  # What the outputs are: logits, vectors or scores.
    outputs: Array
    cache: Array
    image_features: Array | None

    @property
    def encoder_blocks(self) -> Array:
        """The part of the cache that an encoder-decoder's encoder wrote. Other models have none."""
        return self.cache[:, _BLOCKS:]

    def difference(self, outputs: Array) -> float:
        return _MEASURES[self.kind](self.outputs, outputs)

    def differences(self, expected: "Observation") -> dict[str, float]:
        found = {self.kind: self.difference(expected.outputs)}
        if self.image_features is not None and expected.image_features is not None:
            found["image features"] = difference(self.image_features, expected.image_features)
        return found


class Probe:
    """A ragged prefill and some decode steps, whose tokens are given so that two runs cannot drift apart."""

    def __init__(self, card: ModelCard, token_ids: Sequence[int]) -> None:
        self._kind = "vectors" if card.embedding else "scores" if card.reranker else "logits"
        self._decode_steps = min(_DECODE_STEPS, card.context_length - 1) if self._kind == "logits" else 0
        tokens, random = itertools.cycle(token_ids), np.random.default_rng(0)
        self._sequences = []
        for length, blocks in _PROMPTS:
            ids = list(itertools.islice(tokens, min(length + self._decode_steps, card.context_length)))
            inputs = ModelInputs(prefix_length=len(ids) * card.bidirectional, second_start=len(ids) // 2)
            is_pooled = self._kind != "logits"
            self._sequences.append(Run(ids, 0, blocks, 1, inputs) if is_pooled else Run(ids, 0, blocks, len(ids)))
        if card.rotary_switch:  # The step takes either table at any length.
            self._sequences[0] = self._sequences[0]._replace(inputs=ModelInputs(long_rotary=True))
        self._pixels, self._takes_patches = None, card.patches is not None
        if vision := card.vision:
            self._pixels = random.uniform(-1, 1, (3, vision.image_size, vision.image_size)).astype(np.float32)
            # Not the encoder's own features, so that a fault in it is not blamed on the decoder as well.
            features = random.normal(size=(4, vision.feature_width)).astype(np.float32)
            last = self._sequences.pop()
            if vision.cross_attention:
                self._sequences.append(last._replace(inputs=ModelInputs(memory=(features,), image_starts=(1,))))
            else:
                prefix = min(len(features), len(last.token_ids) - self._decode_steps)
                ids = [*range(-1, -1 - prefix, -1), *last.token_ids[prefix:]]
                axes = card.rotary_axes
                places = random.integers(9, size=(prefix, axes), dtype=np.int32) if axes else None
                inputs = ModelInputs(features, prefix, rotary_positions=places)
                self._sequences.append(last._replace(token_ids=ids, inputs=inputs))
        self._prompts: list[Run] = []
        if card.encoder:  # It reads the sequences, with any image. The decoder gets others, of other lengths.
            self._prompts = [run._replace(blocks=[_BLOCKS + n for n in run.blocks]) for run in self._sequences]
            self._sequences = [
                Run([max(token, 0) for token in run.token_ids], 0, run.blocks, run.logit_rows)._replace(
                    cross_blocks=prompt.blocks, cross_length=len(prompt.token_ids)
                )
                for run, prompt in zip(self._sequences, self._prompts[1:] + self._prompts[:1], strict=True)
            ]

    @property
    def description(self) -> str:
        lengths = [str(len(run.token_ids) - self._decode_steps) for run in self._sequences]
        if self._kind != "logits":
            return f"texts of {', '.join(lengths)} tokens in one batch"
        images = "two images" if self._takes_patches else "an image tile"
        image = "" if self._pixels is None else f", and {images} of noise"
        return f"prompts of {', '.join(lengths)} tokens in one batch, {self._decode_steps} decode steps{image}"

    def observe(self, runner: Runner) -> Observation:
        features = self._image_features(runner)
        cache = self._new_cache(runner)
        rows: list[list[Array]] = [[] for _ in self._sequences]
        for left in range(self._decode_steps, -1, -1):
            runs = []
            for run in self._sequences:
                end = len(run.token_ids) - left
                start = 0 if left == self._decode_steps else end - 1
                wanted = min(end - start, run.logit_rows)
                runs.append(run._replace(token_ids=run.token_ids[start:end], past_length=start, logit_rows=wanted))
            parts = np.split(runner.run(runs, cache).copy(), np.cumsum([run.logit_rows for run in runs[:-1]]))
            for own, part in zip(rows, parts, strict=True):
                own.append(part)
        outputs = np.concatenate([part for own in rows for part in own])
        return Observation(self._kind, outputs, cache.tensor.numpy(), features)

    def outputs_one_by_one(self, runner: Runner) -> Array:
        """The same rows, from each sequence alone and in one step."""
        return np.concatenate([runner.run([run], self._new_cache(runner)).copy() for run in self._sequences])

    def _image_features(self, runner: Runner) -> Array | None:
        if self._takes_patches:
            return probe_image_encoder(runner, np.random.default_rng(0))
        return None if self._pixels is None else runner.encode_tile(self._pixels)[0]

    def _new_cache(self, runner: Runner) -> KVCache:
        cache = runner.new_cache(2 * _BLOCKS if self._prompts else _BLOCKS)
        if self._prompts:
            runner.encode(self._prompts, cache)
        return cache
