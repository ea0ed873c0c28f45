"""Decodes the images whose turn is near, and no others."""

from collections.abc import Iterable
from concurrent.futures import Executor, Future, wait

from paddle_infer.batch import Array
from paddle_infer.engine.requests.images import PromptImage

# Long enough not to spin, and to let a worker have the GIL. A stream hardly notices it.
_LONGEST_WAIT = 0.02


class ImageDecoder:
    """With no `workers`, the stepping thread decodes each image as it takes it."""

    def __init__(self) -> None:
        self.workers: Executor | None = None
        self._decoding: dict[PromptImage, Future[Array]] = {}

    def prepare(self, images: Iterable[PromptImage]) -> None:
        """Has the workers start on these, and forgets any others."""
        if self.workers:
            earlier = self._decoding
            self._decoding = {
                image: earlier.pop(image) if image in earlier else self.workers.submit(image.grid.decode)
                for image in dict.fromkeys(images)
            }
            for future in earlier.values():
                future.cancel()

    def forget_workers(self) -> None:
        """Without a word to them, as a forked child has none of their threads."""
        self.workers, self._decoding = None, {}

    def are_ready(self, images: Iterable[PromptImage]) -> bool:
        """Waits a moment for those that the workers have."""
        futures = [self._decoding[image] for image in images if image in self._decoding]
        return not wait(futures, _LONGEST_WAIT).not_done

    def take(self, image: PromptImage) -> Array:
        future = self._decoding.pop(image, None)
        return future.result() if future else image.grid.decode()
