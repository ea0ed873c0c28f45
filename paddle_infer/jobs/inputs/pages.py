"""Which pages of a PDF or a TIFF become rows."""

import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from paddle_infer.errors import RequestError

DEFAULT_DPI = 200
MOST_DPI = 2400
MOST_PAGES = 10_000  # Of one file in one run. A small file can claim a million.

_OPEN_END = sys.maxsize
_RANGE = re.compile(r"([0-9]{1,9})(?:\s*([-\N{EN DASH}])\s*([0-9]{1,9})?)?")


@dataclass(frozen=True)
class Page:
    """One row's picture: a plain image, or a page of a document."""

    path: str
    number: int | None = None  # From 1.
    is_pdf: bool = False
    index: int = 0  # Among a TIFF's directories, which hold its previews too.
    error: str | None = None  # Where it is known before the pixels are read.

    def fields(self) -> dict[str, object]:
        """What names it in its row."""
        return {"image": self.path} | ({} if self.number is None else {"page": self.number})


def page_label(fields: Mapping[str, object]) -> str:
    """Takes a row, or `Page.fields`."""
    return f"{fields['image']}, page {fields['page']}" if "page" in fields else str(fields["image"])


@dataclass(frozen=True)
class PageRanges:
    spans: tuple[tuple[int, int], ...] = ((1, _OPEN_END),)  # First and last pages, sorted.

    @classmethod
    def parse(cls, text: str) -> "PageRanges":
        if text.strip().lower() == "all":
            return cls()
        spans = []
        for part in text.split(","):
            match = _RANGE.fullmatch(part.strip())
            first, last = (int(match[1]), int(match[3] or (_OPEN_END if match[2] else match[1]))) if match else (0, 0)
            if not 1 <= first <= last:
                raise RequestError(
                    f"--pages must be `all`, or pages and rising ranges that count from 1, as in 1-3,7,10-. "
                    f"It has {part.strip()[:50]!r}."
                )
            spans.append((first, last))
        return cls(tuple(sorted(spans)))

    def within(self, count: int) -> Iterator[int]:
        """Each chosen page that a document of `count` pages has, once and in order."""
        done = 0
        for first, last in self.spans:
            yield from range(max(first, done + 1), min(last, count) + 1)
            done = max(done, last)

    def go_beyond(self, count: int) -> bool:
        """Whether a page is named that such a document lacks."""
        return any((first if last == _OPEN_END else last) > count for first, last in self.spans)


class PageLister:
    """Without `ranges`, a PDF gives all its pages, and a TIFF is one image as it is everywhere else."""

    def __init__(self, ranges: PageRanges | None) -> None:
        self._ranges = ranges
        self.with_more_pages: list[str] = []  # TIFFs of which only the first is taken.
        self.with_fewer_pages: list[str] = []

    def pages(self, path: str) -> list[Page]:
        """At least one, so that a file that cannot be read has a row for its error."""
        from paddle_infer.processing.image_formats import pdf
        from paddle_infer.processing.images import is_pdf, tiff_page_indices

        if is_pdf(path):
            try:
                return self._chosen(path, range(pdf.count_pages(path)), is_pdf=True)
            except RequestError as error:
                return [Page(path, error=str(error))]
        indices = tiff_page_indices(path, None if self._ranges else 2)
        if indices and self._ranges:
            return self._chosen(path, indices, is_pdf=False)
        if len(indices) > 1:
            self.with_more_pages.append(path)
        return [Page(path)]

    def _chosen(self, path: str, indices: range | list[int], is_pdf: bool) -> list[Page]:
        ranges, count = self._ranges or PageRanges(), len(indices)
        numbers = list(itertools.islice(ranges.within(count), MOST_PAGES + 1))
        has = f"{path[:300]!r} has {count:,} {'page' if count == 1 else 'pages'}"
        if len(numbers) > MOST_PAGES:
            error = f"{has}, and a run takes {MOST_PAGES:,} of one file. Take it in parts: --pages 1-{MOST_PAGES}."
            return [Page(path, error=error)]
        if not numbers:
            first = ranges.spans[0][0]
            return [Page(path, first, error=f"{has}, so there is no page {first}. Give other --pages.")]
        if ranges.go_beyond(count):
            self.with_fewer_pages.append(path)
        return [Page(path, number, is_pdf, indices[number - 1]) for number in numbers]
