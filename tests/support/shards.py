"""Tensor-parallel ranks as threads of this process, with a stand-in for the all-reduce."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import numpy as np

from paddle_infer.batch import ModelInputs, Run, Step, pack_step
from paddle_infer.checkpoint.contents import read_checkpoint
from paddle_infer.layers.cache import KVCache
from paddle_infer.models.loader import load_model
from paddle_infer.ops import gpu
from paddle_infer.ops.host import as_tensor
from paddle_infer.runtime.packing import pack_images, pack_spans
from paddle_infer.specs import Shard

PROMPT = np.random.default_rng(0).permutation(200)[:37].tolist()


class Ranks:
    """They take turns, and yield only inside the all-reduce, as Paddle's current device is not a thread's own."""

    def __init__(self, size, backend):
        self.backend = backend
        self.shards = [Shard(rank, size, lambda tensor, rank=rank: self._sum(rank, tensor)) for rank in range(size)]
        self.all_reduces = 0
        self._addends = [None] * size
        self._barrier, self._turn = threading.Barrier(size, timeout=120), threading.Lock()

    def _sum(self, rank, tensor):
        self._addends[rank] = tensor.numpy()
        assert self._addends[rank].dtype == np.float32 and self._addends[rank].size
        self.all_reduces += rank == 0
        self._turn.release()
        try:
            self._barrier.wait()
            total = np.stack(self._addends).sum(0)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return as_tensor(total, self.backend.place)

    def load(self, folder, weights="float32"):
        return [load_model(read_checkpoint(folder), self.backend, weights, shard) for shard in self.shards]

    def run(self, function, models):
        """Returns what `function` does for each rank's model, which must be the same to the bit."""

        def run_rank(model):
            with self._turn:
                try:
                    self.backend.use_threads(1)
                    return function(model)
                except BaseException:
                    self._barrier.abort()
                    raise

        # This thread chooses the device for all ranks, which would otherwise wait for its lock.
        unlocked = mock.patch.object(gpu, "_default_place_lock", nullcontext())
        with gpu.on_device(self.backend.place), unlocked, ThreadPoolExecutor(len(models)) as pool:
            futures = [pool.submit(run_rank, model) for model in models]
        for future in sorted(futures, key=lambda it: isinstance(it.exception(), threading.BrokenBarrierError)):
            np.testing.assert_array_equal(future.result(), futures[0].result())
        return futures[0].result()

    def logits(self, folder, weights="float32"):
        return self.run(lambda model: probe(model, self.backend.place), self.load(folder, weights))


def probe(model, place):
    """Logits of a ragged prefill with embeddings or an image, and of a step after it. The first are PROMPT's."""
    card, random = model.card, np.random.default_rng(0)
    mixed = Run(
        [-2, card.vocab_size - 1, -1, 0], 0, [1], 2, ModelInputs(random.normal(0, 0.3, (2, card.embedding_width)))
    )
    if card.vision:
        pixels = random.normal(size=(3, card.vision.image_size, card.vision.image_size)).astype(np.float32)
        features = model.image_encoder(as_tensor(pixels, place))[0].numpy()
        assert features.shape == (card.vision.feature_rows, card.vision.feature_width)
        seen = {"memory": (features,), "image_starts": (1,)} if card.vision.cross_attention else {"embeds": features}
        mixed = mixed._replace(inputs=dataclasses.replace(mixed.inputs, **seen))
    prefill = [Run(PROMPT, 0, [2, 0], len(PROMPT)), mixed]
    decode = [mixed._replace(token_ids=[7], past_length=4, logit_rows=1), Run([9], len(PROMPT), [2, 0], 1)]
    cache, logits = KVCache(card.cache, 3, place), []
    for runs in (prefill, decode):
        step, memory = Step(*(as_tensor(each, place) for each in pack_step(runs, card.embedding_width))), []
        if card.vision and card.vision.cross_attention:
            images, spans = pack_spans(runs)
            memory = [as_tensor(each, place) for each in (pack_images(images, card.vision.feature_width), spans)]
        logits.append(model.decoder(step, cache.tensor, *memory).numpy())
    return np.concatenate(logits)
