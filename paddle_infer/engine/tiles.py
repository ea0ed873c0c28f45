"""Runs the vision tower for requests that have images, one tile at a time."""

from collections import OrderedDict
from typing import Any

from paddle_infer.engine.requests.base import BaseRequest
from paddle_infer.engine.requests.images import PromptImage, RecentFeatures
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Group
from paddle_infer.runtime.interface import RunnerLike


class TileEncoder:
    """Groups take turns. A group's requests start together, in order, so that they are batched."""

    def __init__(self, runner: RunnerLike, scheduler: Scheduler) -> None:
        self.tiles_encoded = 0
        self._runner, self._scheduler = runner, scheduler
        self._line: OrderedDict[Group, list[BaseRequest[Any]]] = OrderedDict()
        self._recent = RecentFeatures()

    def add(self, request: BaseRequest[Any], group: Group) -> None:
        """Starts the request at once if neither it nor its group has a tile to encode."""
        for image in request.images:
            if not image.is_encoded:
                self._recent.share(image)
        if group in self._line or not all(image.is_encoded for image in request.images):
            self._line.setdefault(group, []).append(request)
        else:
            request.start_or_fail(self._scheduler, group)

    def drop_ended(self) -> None:
        """Nothing to free: a request that ends lets go of its own tiles."""

    def step(self) -> None:
        """Encodes at most one tile. An error ends only the request that the tile belongs to."""
        if not self._line:
            return
        for group in self._line:
            if found := self._next_image(group):
                self._encode_tile(*found)
                self._line.move_to_end(group)
                break
        for group in [group for group in self._line if not self._next_image(group)]:
            for request in self._line[group]:
                request.start_or_fail(self._scheduler, group)
            del self._line[group]

    def _next_image(self, group: Group) -> tuple[BaseRequest[Any], PromptImage] | None:
        """A request that has ended has no images."""
        pairs = ((request, image) for request in self._line[group] for image in request.images)
        return next((pair for pair in pairs if not pair[1].is_encoded), None)

    def _encode_tile(self, request: BaseRequest[Any], image: PromptImage) -> None:
        try:
            image.add_tile(*self._runner.encode_tile(image.next_tile()))
            self.tiles_encoded += 1
        except Exception as error:
            request.finish(error, self._scheduler)
