"""Decides whose images go through the tower next, and how much of it runs between two steps of the decoder."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from itertools import chain, count
from typing import Any

from paddle_infer.engine.requests.base import BaseRequest
from paddle_infer.engine.requests.images import PromptImage, RecentFeatures
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Group
from paddle_infer.engine.tower.decoding import ImageDecoder
from paddle_infer.engine.tower.lane import Lane, first_pack
from paddle_infer.runtime.interface import RunnerLike

# These three are for each token that a step of the decoder may take.
_PACK_PATCHES = 4
_SLICE_PATCH_LAYERS = 16  # A slice then takes about as long as a full step.
_TOKENS_AHEAD = 4  # Of one group's prompts, which have their features and wait for the decoder.

_SHORT_SLICE = 4  # Beside a stream or a prompt of text, a slice is so many times shorter.
_OVERTAKING = 4  # A request may overtake a lane that has so many times its work left.


class PatchEncoder:
    """Groups take turns in the main lane, a request each. A much smaller request may overtake in a second lane.

    A request that waits holds only its files. It gets its turn when the decoder has nearly caught up.
    """

    def __init__(self, runner: RunnerLike, scheduler: Scheduler, decoder: ImageDecoder) -> None:
        assert runner.card.patches
        self._tower, self._scheduler, self._decoder = runner.card.patches, scheduler, decoder
        self._pack_patches = _PACK_PATCHES * scheduler.step_tokens
        self._recent = RecentFeatures()
        self._lanes = [Lane(runner, scheduler, decoder, self._recent, self._pack_patches) for _ in range(2)]
        self._line: OrderedDict[Group, deque[BaseRequest[Any]]] = OrderedDict()
        self._credit = 0  # Work that the second lane may do before the main one goes on.

    @property
    def tiles_encoded(self) -> int:
        """An image counts as one."""
        return sum(lane.images_encoded for lane in self._lanes)

    def add(self, request: BaseRequest[Any], group: Group) -> None:
        if all(image.is_encoded for image in request.images):
            request.start_or_fail(self._scheduler, group)
        else:
            self._line.setdefault(group, deque()).append(request)

    def drop_ended(self) -> None:
        """Frees what was held for requests that have been cancelled."""
        for group, requests in list(self._line.items()):
            self._line[group] = deque(request for request in requests if request.outcome is None)
            if not self._line[group]:
                del self._line[group]
        self._start_encoded()

    def step(self) -> None:
        """Runs at most one slice."""
        main, second = self._lanes
        if not (self._line or main.requests or second.requests):
            return
        self._fill_lanes()
        self._start_encoded()
        if second.requests and (self._credit > 0 or not main.requests):
            # Pixels that are not there yet must not hold up the other lane.
            self._credit -= second.run_slice(self._slice_work()) or self._credit
        elif main.requests:
            self._credit = max(1, main.run_slice(self._slice_work()))
        self._start_encoded()

    def _fill_lanes(self) -> None:
        main, second = self._lanes
        if not (groups := self._groups_with_room()):
            return
        if not main.requests:
            for request, group in self._next_turns(groups):
                self._enter(main, request, group)
        elif not second.requests:
            works = {group: self._work(self._line[group][0]) for group in groups if group not in main.requests.values()}
            if works and _OVERTAKING * min(works.values()) <= main.work_left:
                group = min(works, key=works.__getitem__)
                self._enter(second, self._line[group][0], group)

    def _groups_with_room(self) -> list[Group]:
        """One group can use up only half of the room ahead of the decoder, so that it does not keep the others out."""
        most = _TOKENS_AHEAD * self._scheduler.step_tokens
        ahead: Counter[Group | None] = Counter()
        for sequence in self._scheduler.sequences():
            if sequence.inputs.embeds is not None:
                ahead[sequence.group] += max(0, len(sequence.tokens) - sequence.computed - 1)
        if sum(min(tokens, most) for tokens in ahead.values()) >= 2 * most:
            return []
        return [group for group in self._line if ahead[group] < most]

    def _next_turns(self, groups: list[Group]) -> list[tuple[BaseRequest[Any], Group]]:
        """The requests that fill the next pack, or else one that is larger."""
        turns: list[tuple[BaseRequest[Any], Group]] = []
        room = self._pack_patches
        for request, group in self._in_turn(groups):
            room -= sum(image.grid.patches for image in request.images if not image.is_encoded)
            if turns and room < 0:
                break
            turns.append((request, group))
        return turns

    def _in_turn(self, groups: list[Group]) -> Iterator[tuple[BaseRequest[Any], Group]]:
        for place in count():
            if not (groups := [group for group in groups if place < len(self._line[group])]):
                return
            yield from ((self._line[group][place], group) for group in groups)

    def _enter(self, lane: Lane, request: BaseRequest[Any], group: Group) -> None:
        lane.requests[request] = group
        self._line[group].popleft()
        self._line.move_to_end(group)
        if not self._line[group]:
            del self._line[group]

    def _unknown(self, request: BaseRequest[Any]) -> list[PromptImage]:
        return [image for image in request.images if not image.is_encoded and image not in self._recent]

    def _work(self, request: BaseRequest[Any]) -> int:
        return self._tower.layers * sum(self._tower.layer_work(image.grid.patches) for image in self._unknown(request))

    def _slice_work(self) -> int:
        """Long slices let more answers be decoded in one step, but whoever is not waiting for images feels them."""
        work = _SLICE_PATCH_LAYERS * self._scheduler.step_tokens * self._tower.layer_weights
        for sequence in self._scheduler.sequences():
            if sequence.inputs.embeds is None or (sequence.owner and sequence.owner.streamed):
                return work // _SHORT_SLICE
        return work

    def _start_encoded(self) -> None:
        """Hands requests on to the decoder, and has the images of the next packs decoded."""
        for lane in self._lanes:
            for request, group in lane.take_encoded():
                request.start_or_fail(self._scheduler, group)
        if self._decoder.workers:
            upcoming = (image for request, _ in self._next_turns(list(self._line)) for image in self._unknown(request))
            packs = [*(lane.next_pack() for lane in self._lanes), first_pack(upcoming, self._pack_patches)]
            self._decoder.prepare(chain.from_iterable(packs))
