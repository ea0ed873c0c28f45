"""Finds stop strings in a text that grows."""

from collections.abc import Collection, Sequence


class StopSearch:
    """Searches a text piece by piece, and keeps only its tail. A shallow copy is independent."""

    def __init__(self, stops: Collection[str]) -> None:
        self._stops = stops
        self._tail_length = max(map(len, stops)) - 1
        self._tail = ""
        self._offsets: Sequence[int] = ()  # For each character of the tail, where it stands in the text.

    def add(self, piece: str, offset: int, hidden: bool = False) -> int | None:
        """Where in the text the first stop string starts that `piece` completes. A hidden piece takes no room there."""
        known, tail = len(self._tail), self._tail + piece
        offsets = [*self._offsets, *([offset] * len(piece) if hidden else range(offset, offset + len(piece)))]
        found = [tail.find(stop, max(0, known - len(stop) + 1)) for stop in self._stops]
        dropped = max(0, len(tail) - self._tail_length)
        self._tail, self._offsets = tail[dropped:], offsets[dropped:]
        return min((offsets[start] for start in found if start >= 0), default=None)

    def unsettled(self) -> int | None:
        """Where the ending starts that may yet turn out to be the start of a stop string."""
        for start, offset in enumerate(self._offsets):
            ending = self._tail[start:]
            if any(stop.startswith(ending) for stop in self._stops):
                return offset
        return None
