"""The labels that `classify` chooses among, and what it returns."""

from collections.abc import Iterable
from dataclasses import dataclass

from paddle_infer.errors import RequestError
from paddle_infer.reprs import short_repr

MAX_LABELS = 10_000


@dataclass(frozen=True)
class Classification:
    """The likeliest label of one prompt."""

    label: str  # Of labels that tie, the first.
    probabilities: dict[str, float]  # In the order of the labels. They add up to 1.
    coverage: float  # The probability that the model's answer starts with any of the labels.
    prompt_tokens: int

    __repr__ = short_repr


def checked_labels(labels: object) -> tuple[str, ...]:
    """Refuses anything but two or more strings that differ in more than the whitespace around them."""
    if isinstance(labels, str | bytes) or not isinstance(labels, Iterable):
        raise RequestError(f'labels must be a list of strings, such as ["yes", "no"], not {type(labels).__name__}.')
    by_text: dict[str, str] = {}
    for label in labels:
        if not isinstance(label, str):
            raise RequestError(f"Each label must be a string, but {label!r} is not. Write it as the model would.")
        if not (text := label.strip()):
            raise RequestError("A label is empty. Give each label some text.")
        if text in by_text:
            raise RequestError(f"The label {text!r} is given twice. Give each label once.")
        if len(by_text) == MAX_LABELS:
            raise RequestError(f"There are more than {MAX_LABELS} labels. Choose among groups of them first.")
        by_text[text] = str(label)
    if len(by_text) < 2:
        raise RequestError(f"classify needs at least two labels to choose among, but has {len(by_text)}. Give more.")
    return tuple(by_text.values())
