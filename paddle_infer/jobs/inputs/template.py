"""--template: a text with the names of columns in braces, which each row fills with its cells."""

import re
from collections.abc import Iterable
from typing import Any

from paddle_infer.errors import RequestError
from paddle_infer.jobs import exact_json
from paddle_infer.jobs.inputs.row import Row, matching, named_like, nearest_name, quoted, unpadded

# A name may hold any sign but a brace. `str.format` would read its dots, colons and brackets as code.
_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_DOUBLE_BRACES = "For a brace itself, write {{ or }}."


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        self._literals = [""]  # Before each column, and after the last.
        self._places: list[str] = []  # The column between each two literals.
        done = 0
        for found in _BRACES.finditer(text):
            self._literals[-1] += text[done : found.start()]
            done = found.end()
            if found[0] in ("{{", "}}"):
                self._literals[-1] += found[0][0]
            elif name := unpadded(found[1] or ""):
                self._places.append(name)
                self._literals.append("")
            else:
                raise RequestError(
                    f"--template has {found[0]!r} at character {found.start() + 1}, which names no column. Write a "
                    f"column as {{name}}. {_DOUBLE_BRACES}"
                )
        self._literals[-1] += text[done:]
        self.columns = list(dict.fromkeys(self._places))
        if not self.columns:
            raise RequestError(
                "--template names no column, so every row would have the same prompt. Write a column in single "
                'braces, as in "Summarise: {body}".'
            )

    def check(self, names: Iterable[str], place: str) -> None:
        if error := self.missing_error(names, place):
            raise RequestError(error)

    def missing_error(self, names: Iterable[str], place: str) -> str | None:
        """What to tell the user if the template has a column that is not among the names."""
        names = list(names)
        if not (missing := [column for column in self.columns if not named_like(column, names)]):
            return None
        existing = f"only {quoted(names, 2000)}" if names else "nor any other"
        guess = "".join(nearest_name(column, names) for column in missing[:3]) or " Check the spelling."
        return f"{place} has no column {quoted(missing)} for --template, {existing}.{guess} {_DOUBLE_BRACES}"

    def row(self, fields: dict[str, Any], place: str) -> Row:
        """The row whose prompt is the filled template. Cells are put in as they are, and never read as a template."""
        if error := self.missing_error(fields, place):
            return Row(fields, error=error)
        prompt, spans = self._literals[0], []
        for column, literal in zip(self._places, self._literals[1:], strict=True):
            found = matching(column, fields)
            if len(found) > 1:
                fix = "Give the exact spelling of one in --template"
                return Row(fields, error=f"{place} has several columns like {column!r}: {quoted(found)}. {fix}.")
            cell = _as_text(fields[found[0]])
            spans.append((len(prompt), len(prompt) + len(cell)))
            prompt += cell + literal
        return Row(fields, prompt, cell_spans=tuple(spans))


def _as_text(value: object) -> str:
    """JSON's null is how programs write an empty cell."""
    if isinstance(value, str):
        return value
    return "" if value is None else exact_json.dumps(value, ensure_ascii=False)
