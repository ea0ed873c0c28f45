"""How each family writes a prompt that has images."""

from typing import ClassVar

from paddle_infer.errors import CheckpointError
from paddle_infer.processing.chat import IMAGE
from paddle_infer.processing.tokenizer import Tokenizer

_FENCE = "<fake_token_around_image>"
_END_OF_TURN = "<end_of_utterance>"
CAPTION_REQUEST = "Write a short caption for this image."


class PromptFormat:
    """Text has `<image>` for each image, and so has its list of ids the one id `marker`."""

    bidirectional: ClassVar[bool] = False  # Whether all tokens of a prompt with images attend to each other.
    caption_is_turn: ClassVar[bool] = False  # Whether `caption` ends by opening the assistant's turn.
    captions_by_chat: ClassVar[bool] = False  # Whether a chat template, if there is one, takes the place of `caption`.

    def add_tokens(self, tokenizer: Tokenizer) -> None:
        """Those that the family's processor adds to its tokenizer."""

    def encode(self, tokenizer: Tokenizer, text: str, marker: int) -> list[int]:
        raise NotImplementedError

    def encode_chat(self, tokenizer: Tokenizer, text: str, marker: int) -> list[int]:
        if IMAGE not in text:
            return tokenizer.encode_quoted(text)
        return self.encode(tokenizer, text.removeprefix(tokenizer.special_tokens.get("bos_token", "")), marker)

    def with_images_first(self, tokenizer: Tokenizer | None, ids: list[int], markers: list[int]) -> list[int]:
        return markers + ids

    def layout(self, rows: int, columns: int) -> str:
        """The text that an image becomes, with `<image>` for each of its tiles."""
        return IMAGE

    def caption(self, tokenizer: Tokenizer, question: str | None, marker: int) -> list[int]:
        raise NotImplementedError


class Blip2Format(PromptFormat):
    def encode(self, tokenizer: Tokenizer, text: str, marker: int) -> list[int]:
        """Images at the start come before BOS. Older tokenizers have no image token, so none is encoded."""
        pieces = text.split(IMAGE)
        leading = next((index for index, piece in enumerate(pieces) if piece), len(pieces) - 1)
        ids = [marker] * leading + tokenizer.encode_quoted(pieces[leading], add_special_tokens=True)
        for piece in pieces[leading + 1 :]:
            ids += [marker, *tokenizer.encode_quoted(piece)]
        return ids

    def caption(self, tokenizer: Tokenizer, question: str | None, marker: int) -> list[int]:
        # The model continues text, and answers a question only in this form.
        text = f"Question: {question} Answer:" if question and question.rstrip().endswith("?") else question
        return self.encode(tokenizer, text or "", marker)


class PaliGemmaFormat(PromptFormat):
    bidirectional = True

    def add_tokens(self, tokenizer: Tokenizer) -> None:
        tokenizer.add_tokens([IMAGE], special=True)
        tokenizer.add_tokens([f"<loc{n:04}>" for n in range(1024)] + [f"<seg{n:03}>" for n in range(128)])

    def encode(self, tokenizer: Tokenizer, text: str, marker: int) -> list[int]:
        if IMAGE not in text:  # The processor takes no such prompt, which leaves it to the tokenizer.
            return tokenizer.encode_quoted(text, add_special_tokens=True)
        before, last_image, after = text.rpartition(IMAGE)
        return tokenizer.encode_quoted(f"{before}{last_image}{_bos(tokenizer)}{after}\n")

    def caption(self, tokenizer: Tokenizer, question: str | None, marker: int) -> list[int]:
        return self.encode(tokenizer, IMAGE + ("caption en" if question is None else question), marker)


class IdeficsFormat(PromptFormat):
    caption_is_turn = True

    def encode(self, tokenizer: Tokenizer, text: str, marker: int) -> list[int]:
        first, *pieces = text.split(IMAGE)
        written, fenced = _bos(tokenizer) + first.strip(" "), False
        for piece in pieces:
            written += ("" if fenced else _fence(tokenizer)) + IMAGE + _FENCE + piece.strip(" ")
            fenced = not piece  # Neighbouring images share a fence.
        return tokenizer.encode_quoted(written)

    def with_images_first(self, tokenizer: Tokenizer | None, ids: list[int], markers: list[int]) -> list[int]:
        if tokenizer is None:
            raise CheckpointError("Idefics needs its tokenizer to place an image. Copy its files into the folder.")
        bos, *images = self.encode(tokenizer, IMAGE * len(markers), markers[0])
        return [bos, *images, *(ids[1:] if ids[:1] == [bos] else ids)]

    def caption(self, tokenizer: Tokenizer, question: str | None, marker: int) -> list[int]:
        end = "" if tokenizer.added_id(_END_OF_TURN) is None else _END_OF_TURN  # Only the instructed models have it.
        return self.encode(tokenizer, f"User:{IMAGE}{question or CAPTION_REQUEST}{end}\nAssistant:", marker)


class Idefics3Format(PromptFormat):
    captions_by_chat = True

    def add_tokens(self, tokenizer: Tokenizer) -> None:
        tokenizer.add_tokens([_FENCE, IMAGE, _END_OF_TURN], special=True)

    def encode(self, tokenizer: Tokenizer, text: str, marker: int) -> list[int]:
        return tokenizer.encode_quoted(text, add_special_tokens=True)

    def encode_chat(self, tokenizer: Tokenizer, text: str, marker: int) -> list[int]:
        bos = tokenizer.special_tokens.get("bos_token")
        return tokenizer.encode_quoted(text, add_special_tokens=not (bos and text.startswith(bos)))

    def layout(self, rows: int, columns: int) -> str:
        grid = "".join(
            "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{IMAGE}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        whole = f"{_FENCE}<global-img>{IMAGE}{_FENCE}"
        return f"{grid}\n{whole}" if grid else whole

    def caption(self, tokenizer: Tokenizer, question: str | None, marker: int) -> list[int]:
        return self.encode(tokenizer, IMAGE + (question or "This image shows"), marker)


def _bos(tokenizer: Tokenizer) -> str:
    if "bos_token" not in tokenizer.special_tokens:
        raise CheckpointError("The tokenizer names no bos_token. Copy the model's tokenizer_config.json to its folder.")
    return tokenizer.special_tokens["bos_token"]


def _fence(tokenizer: Tokenizer) -> str:
    if tokenizer.added_id(_FENCE) is None or tokenizer.added_id(IMAGE) is None:
        raise CheckpointError(f"The tokenizer lacks {IMAGE} or {_FENCE}. Copy all of the model's own tokenizer files.")
    return _FENCE


FORMATS: dict[str, PromptFormat] = {
    "blip-2": Blip2Format(),
    "paligemma": PaliGemmaFormat(),
    "idefics": IdeficsFormat(),
    "idefics3": Idefics3Format(),
    "smolvlm": Idefics3Format(),
}
