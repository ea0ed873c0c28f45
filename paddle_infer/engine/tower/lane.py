"""Takes the images of a few requests through the tower, one pack after another."""

from collections.abc import Iterable
from typing import Any

from paddle_infer.card import PatchCard
from paddle_infer.engine.requests.base import BaseRequest
from paddle_infer.engine.requests.images import ImageFeatures, PromptImage, RecentFeatures
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Group
from paddle_infer.engine.tower.decoding import ImageDecoder
from paddle_infer.runtime.interface import RunnerLike


def first_pack(images: Iterable[PromptImage], most_patches: int) -> list[PromptImage]:
    """The leading images that fit, and at least one. Equal images count once."""
    pack: dict[bytes, PromptImage] = {}
    for image in images:
        if image.digest not in pack:
            most_patches -= image.grid.patches
            if pack and most_patches < 0:
                break
            pack[image.digest] = image
    return list(pack.values())


class Lane:
    """An error ends only the requests that have the image which causes it."""

    def __init__(
        self, runner: RunnerLike, scheduler: Scheduler, decoder: ImageDecoder, recent: RecentFeatures, pack_patches: int
    ) -> None:
        assert runner.card.patches
        self.requests: dict[BaseRequest[Any], Group] = {}
        self.images_encoded = 0
        self._runner, self._scheduler, self._decoder, self._recent = runner, scheduler, decoder, recent
        self._tower: PatchCard = runner.card.patches
        self._pack_patches = pack_patches
        self._pack: list[PromptImage] = []  # The images that are in the tower.
        self._state: Any = None
        self._layers_done = 0
        self._suspects: set[bytes] = set()  # The digests of a pack that failed. Each then goes alone.

    @property
    def work_left(self) -> int:
        return self._layer_work(self._unencoded()) * self._tower.layers - self._work_done

    def next_pack(self) -> list[PromptImage]:
        running = {image.digest for image in self._pack}
        images = [image for image in self._unencoded() if image.digest not in running]
        return first_pack(images, 0 if self._suspects else self._pack_patches)

    def take_encoded(self) -> list[tuple[BaseRequest[Any], Group]]:
        """Lets go of the requests that have all their features or have ended, and of a pack that none still needs."""
        for image in self._unencoded():
            self._recent.recall(image)
        wanted = {image.digest for image in self._unencoded()}
        self._suspects &= wanted
        if not any(image.digest in wanted for image in self._pack):
            self._drop_pack()
        done = [request for request in self.requests if all(image.is_encoded for image in request.images)]
        return [(request, self.requests.pop(request)) for request in done]

    def run_slice(self, most_work: int) -> int:
        """Runs as many layers as fit, and at least one, unless the pixels are not there yet. Returns their work."""
        try:
            return self._run_layers(most_work) if self._pack or self._begin_pack() else 0
        except Exception as error:
            if len(self._pack) == 1:
                self._fail(self._pack[0], error)
            else:
                self._suspects = {image.digest for image in self._pack}
            self._drop_pack()
            return 0
        except BaseException:  # The hidden rows may be of any layer now, so the pack starts again.
            self._drop_pack()
            raise

    @property
    def _work_done(self) -> int:
        return self._layer_work(self._pack) * self._layers_done

    def _layer_work(self, images: Iterable[PromptImage]) -> int:
        return sum(self._tower.layer_work(image.grid.patches) for image in images)

    def _unencoded(self) -> list[PromptImage]:
        """A request that has ended has no images."""
        return [image for request in self.requests for image in request.images if not image.is_encoded]

    def _begin_pack(self) -> bool:
        images, pixels = self.next_pack(), []
        if not self._decoder.are_ready(images):
            return False
        for image in images:
            try:
                pixels.append(self._decoder.take(image))
                self._pack.append(image)
            except Exception as error:
                # An equal image of another request has an error of its own, which names its place in that prompt.
                self._finish([request for request in self.requests if image in request.images], error)
        if pixels:
            self._state = self._runner.embed_patches(pixels)
        return bool(pixels)

    def _run_layers(self, most_work: int) -> int:
        first, layer_work = self._layers_done, self._layer_work(self._pack)
        stop = min(self._tower.layers, first + max(1, most_work // layer_work))
        self._runner.run_tower(self._state, first, stop)
        self._layers_done = stop
        if stop == self._tower.layers:
            self._end_pack()
        return (stop - first) * layer_work

    def _end_pack(self) -> None:
        projected = zip(self._pack, self._runner.project(self._state), strict=True)
        features = {image.digest: ImageFeatures([rows], [mean]) for image, (rows, mean) in projected}
        for image in self._unencoded():
            if image.digest in features:
                image.features = features[image.digest]
                self._recent.share(image)
        self.images_encoded += len(self._pack)
        self._drop_pack()

    def _drop_pack(self) -> None:
        self._pack, self._state, self._layers_done = [], None, 0

    def _fail(self, image: PromptImage, error: Exception) -> None:
        having = [each for each in self.requests if any(image.digest == own.digest for own in each.images)]
        self._finish(having, error)

    def _finish(self, requests: list[BaseRequest[Any]], error: Exception) -> None:
        for request in requests:
            request.finish(error, self._scheduler)
