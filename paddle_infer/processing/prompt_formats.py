"""Writes a prompt that has images, as a family's `Preprocessing` describes it."""

from paddle_infer.errors import CheckpointError
from paddle_infer.preprocessing import IMAGE, Preprocessing
from paddle_infer.processing.tokenizer import Tokenizer


class PromptFormat:
    """Text has `<image>` for each image, and its list of ids has the one id `marker` there.

    Templates are filled with `replace`, never `format`: they may come from a manifest, and a field can name attributes.
    """

    def __init__(self, preprocessing: Preprocessing) -> None:
        self._prompt, self._caption, self._tiling = preprocessing.prompt, preprocessing.caption, preprocessing.tiling
        self.image_tokens = frozenset((IMAGE, self._prompt.token))  # The spellings of an image in a text.

    def add_tokens(self, tokenizer: Tokenizer) -> None:
        tokenizer.add_tokens(self._prompt.special_tokens, special=True)
        tokenizer.add_tokens(self._prompt.plain_tokens)
        tokenizer.image_token = self._prompt.token
        named = map(tokenizer.added_id, self._prompt.kept_tokens)
        tokenizer.kept = frozenset(token for token in named if token is not None)

    def count_images(self, text: str) -> int:
        return sum(map(text.count, self.image_tokens))

    def encode(self, tokenizer: Tokenizer, text: str, marker: int) -> list[int]:
        text, bos = self._written(tokenizer, text), self._prompt.bos
        if bos == "start":
            return tokenizer.encode_quoted(_bos(tokenizer) + text)
        if bos == "after_leading_images":
            return _encode_between_images(tokenizer, text, marker)
        if bos == "after_last_image" and IMAGE in text:
            before, last_image, after = text.rpartition(IMAGE)
            return tokenizer.encode_quoted(before + last_image + _bos(tokenizer) + after)
        return tokenizer.encode_quoted(text, add_special_tokens=True)

    def encode_chat(self, tokenizer: Tokenizer, text: str, marker: int) -> list[int]:
        """Encodes a chat template's output, which may start with BOS already."""
        bos = tokenizer.special_tokens.get("bos_token", "")
        if self._prompt.bos == "tokenizer":
            has_bos = bool(bos) and text.startswith(bos)
            return tokenizer.encode_quoted(self._written(tokenizer, text), add_special_tokens=not has_bos)
        if IMAGE not in text:
            return tokenizer.encode_quoted(text)
        return self.encode(tokenizer, text.removeprefix(bos), marker)

    def with_images_first(self, tokenizer: Tokenizer | None, ids: list[int], markers: list[int]) -> list[int]:
        starts_with_bos = self._prompt.bos == "start"
        if not (starts_with_bos or self._prompt.fence or self._prompt.opening):
            return markers + ids
        if tokenizer is None:
            raise CheckpointError("This model needs its tokenizer to place an image. Copy its files into the folder.")
        bos = _bos(tokenizer) if starts_with_bos else ""
        images = tokenizer.encode_quoted(bos + self._fenced(tokenizer, IMAGE * len(markers)))
        return images + (ids[1:] if bos and ids[:1] == images[:1] else ids)

    def layout(self, rows: int, columns: int) -> str:
        """The text that an image becomes, with `<image>` for each of its tiles."""
        tiling, grid = self._tiling, ""
        if tiling and rows:
            for row in range(1, rows + 1):
                tile = tiling.tile.replace("{row}", str(row))
                grid += "".join(tile.replace("{column}", str(column)) for column in range(1, columns + 1))
                grid += tiling.row_end
            grid += tiling.grid_end
        return grid + self._prompt.image

    def caption(self, tokenizer: Tokenizer, question: str | None, marker: int) -> list[int]:
        spec = self._caption
        if question is None or not (question or spec.keeps_empty_question):
            question = spec.default_question
        template = (question.rstrip().endswith("?") and spec.question_template) or spec.template
        for token in spec.optional_tokens:
            if tokenizer.added_id(token) is None:
                template = template.replace(token, "")
        return self.encode(tokenizer, template.replace("{question}", question), marker)

    def _written(self, tokenizer: Tokenizer, text: str) -> str:
        """The prompt's whole text, except for BOS."""
        return self._fenced(tokenizer, text) + (self._prompt.suffix if IMAGE in text else "")

    def _fenced(self, tokenizer: Tokenizer, text: str) -> str:
        if self._prompt.token != IMAGE:
            return self._in_own_tokens(tokenizer, text)
        fence, stripped = self._prompt.fence, " " if self._prompt.strip_spaces else ""
        first, *pieces = text.split(IMAGE)
        if fence and pieces and None in (tokenizer.added_id(fence), tokenizer.added_id(IMAGE)):
            raise CheckpointError(
                f"The tokenizer lacks {IMAGE} or {fence}. Copy all of the model's own tokenizer files."
            )
        written, opening = first.strip(stripped), fence
        for piece in pieces:
            written += opening + IMAGE + fence + piece.strip(stripped)
            opening = fence if piece else ""
        return written

    def _in_own_tokens(self, tokenizer: Tokenizer, text: str) -> str:
        tokens = (self._prompt.opening, self._prompt.token, self._prompt.closing)
        if self.count_images(text) and (
            absent := [each for each in tokens if each and tokenizer.added_id(each) is None]
        ):
            raise CheckpointError(f"The tokenizer lacks {absent[0]}. Copy all of the model's own tokenizer files.")
        return text.replace(IMAGE, "".join(tokens))


def _encode_between_images(tokenizer: Tokenizer, text: str, marker: int) -> list[int]:
    """Images at the start come before BOS. Older tokenizers have no image token, so none is encoded."""
    pieces = text.split(IMAGE)
    leading = next((index for index, piece in enumerate(pieces) if piece), len(pieces) - 1)
    ids = [marker] * leading + tokenizer.encode_quoted(pieces[leading], add_special_tokens=True)
    for piece in pieces[leading + 1 :]:
        ids += [marker, *tokenizer.encode_quoted(piece)]
    return ids


def _bos(tokenizer: Tokenizer) -> str:
    if "bos_token" not in tokenizer.special_tokens:
        raise CheckpointError("The tokenizer names no bos_token. Copy the model's tokenizer_config.json to its folder.")
    return tokenizer.special_tokens["bos_token"]
