"""Finds stop strings in a text that grows."""

from collections.abc import Collection, Sequence


class StopSearch:
    """Keeps only the end of what it has searched. Copying it forks it."""

    def __init__(self, stops: Collection[str]) -> None:
        self._stops = stops
        self._kept = max(map(len, stops)) - 1
        self._tail = ""
        self._places: Sequence[int] = ()  # For each character of the tail, where it stands in the text.

    def add(self, piece: str, place: int, hidden: bool = False) -> int | None:
        """Where in the text the first stop string starts that `piece` completes. A hidden piece takes no room there."""
        known, tail = len(self._tail), self._tail + piece
        places = [*self._places, *([place] * len(piece) if hidden else range(place, place + len(piece)))]
        found = [tail.find(stop, max(0, known - len(stop) + 1)) for stop in self._stops]
        dropped = max(0, len(tail) - self._kept)
        self._tail, self._places = tail[dropped:], places[dropped:]
        return min((places[start] for start in found if start >= 0), default=None)

    def unsettled(self) -> int | None:
        """Where the ending starts that may yet turn out to be the start of a stop string."""
        for start, place in enumerate(self._places):
            ending = self._tail[start:]
            if any(stop.startswith(ending) for stop in self._stops):
                return place
        return None
