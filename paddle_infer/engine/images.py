"""Turns a prompt's image tiles into features, once for each image."""

import hashlib
from dataclasses import replace

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.errors import RequestError
from paddle_infer.forking import fork_safe_lock
from paddle_infer.processing.prompt import EncodedPrompt
from paddle_infer.runtime.interface import RunnerLike

# Enough for the images of a conversation, which come again at each turn.
_REMEMBERED_IMAGES = 8


class ImageFeatures:
    def __init__(self, runner: RunnerLike) -> None:
        self.tiles_seen = 0  # Remembered ones too.
        self.tiles_encoded = 0
        self._runner = runner
        self._remembered: dict[bytes, tuple[Array, Array]] = {}
        self._lock = fork_safe_lock()

    def resolve(self, prompt: EncodedPrompt) -> EncodedPrompt:
        """The prompt with features in place of its images."""
        vision = self._runner.card.vision
        if not prompt.images or vision is None:
            return prompt
        features = tuple(image if image.ndim == 2 else self._encode(image)[0] for image in prompt.images)
        inputs = prompt.inputs
        if vision.cross_attention:
            inputs = replace(inputs, memory=features)
        else:
            inputs = replace(
                inputs, embeds=np.concatenate([*([] if inputs.embeds is None else [inputs.embeds]), *features])
            )
        return replace(prompt, inputs=inputs, images=())

    def mean_token(self, tiles: Array) -> Array:
        if tiles.ndim == 2:
            raise RequestError("Ready-made features have passed the tower already. Give the image itself.")
        return self._encode(tiles)[1]

    def _encode(self, tiles: Array) -> tuple[Array, Array]:
        tiles = np.ascontiguousarray(tiles, np.float32)
        key = hashlib.sha256(tiles.data).digest()
        with self._lock:
            self.tiles_seen += len(tiles)
            encoded = self._remembered.pop(key, None)
            if encoded is None:
                features, means = zip(*map(self._runner.encode_tile, tiles), strict=True)
                encoded = np.concatenate(features), np.mean(means, axis=0)
                self.tiles_encoded += len(tiles)
            self._remembered[key] = encoded
            if len(self._remembered) > _REMEMBERED_IMAGES:
                del self._remembered[next(iter(self._remembered))]
        return encoded
