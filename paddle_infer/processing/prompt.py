"""What a caller may give as a prompt, and its checked form."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from paddle_infer.batch import ONLY_TOKENS, Array, ModelInputs
from paddle_infer.card import ModelCard
from paddle_infer.errors import RequestError, TooLongError
from paddle_infer.preprocessing import TASKS
from paddle_infer.processing.chat import Message
from paddle_infer.processing.chat_writer import ChatOptions, ChatWriter
from paddle_infer.processing.image_prompts import SLOT, ImageProcessor, check_pixel_limits
from paddle_infer.processing.messages import read_messages
from paddle_infer.processing.patching import PatchImage
from paddle_infer.processing.positions import rotary_positions
from paddle_infer.processing.quoting import quote, quote_spans
from paddle_infer.processing.replies import ReplyFormat
from paddle_infer.processing.tokenizer import Tokenizer, check_unicode
from paddle_infer.reprs import short_repr
from paddle_infer.validation import check_choice


@dataclass(frozen=True)
class Prompt:
    """Give `text` or `token_ids`, or `embeds`, or both: the embeddings then come first.

    `embeds` is [positions, embedding width], like one row of Transformers' `inputs_embeds`.
    `images` are paths, bytes, PIL images or arrays. `<image>` marks the place of each; without it they come first.
    `min_pixels` and `max_pixels` replace the engine's for these images, if the model takes images of any size.
    With `opens_turn`, which `chat_prompt` sets, the answer is a text of its own rather than the rest of the prompt's.
    `reply` is also set by `chat_prompt`: it says how to find reasoning and tool calls in the answer.
    """

    text: str | None = None
    token_ids: Sequence[int] | Array | None = None
    embeds: ArrayLike | None = None
    images: Sequence[object] | None = None
    min_pixels: int | None = field(default=None, kw_only=True)
    max_pixels: int | None = field(default=None, kw_only=True)
    opens_turn: bool = field(default=False, kw_only=True, compare=False)
    reply: ReplyFormat | None = field(default=None, kw_only=True, compare=False, repr=False)

    __repr__ = short_repr


PromptLike = str | Sequence[int] | Array | Prompt


@dataclass(frozen=True)
class EncodedPrompt:
    token_ids: list[int]
    inputs: ModelInputs = ONLY_TOKENS  # Without the features of `images`, until the engine has encoded them.
    # Each is float32 tiles [tiles, 3, size, size], ready-made features [rows, width] or a PatchImage. Unless the model
    # cross-attends, their features continue the rows of `embeds`, in order. If it does, features of no rows
    # mean that the tokens from there on see no image.
    images: tuple[Array | PatchImage, ...] = ()
    opens_turn: bool = False
    reply: ReplyFormat | None = None
    decoder_ids: list[int] | None = None  # For an encoder-decoder, whose encoder takes all of the above.

    @property
    def lead(self) -> list[int]:
        """The tokens that the answer continues."""
        return self.decoder_ids or self.token_ids

    def followed_by(self, token_ids: list[int]) -> "EncodedPrompt":
        """With the start of an answer."""
        if self.decoder_ids:
            return replace(self, decoder_ids=self.decoder_ids + token_ids)
        return replace(self, token_ids=self.token_ids + token_ids)


class PromptEncoder:
    def __init__(
        self,
        card: ModelCard,
        tokenizer: Tokenizer | None,
        image_processor: ImageProcessor | None = None,
        special_tokens_in_messages: bool = False,
    ) -> None:
        self._card = card
        self._tokenizer = tokenizer and tokenizer.within(card.context_length)
        self._images = image_processor
        self._special_tokens_in_messages = special_tokens_in_messages

    @functools.cached_property
    def _writer(self) -> ChatWriter:
        return ChatWriter(self.tokenizer("chat"))

    def tokenizer(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                f"This model has no tokenizer, which {purpose} needs. Use token ids, or put tokenizer.json "
                "(or vocab.json and merges.txt, or tokenizer.model) into its folder, or give from_model a tokenizer."
            )
        return self._tokenizer

    def encode(self, prompt: PromptLike) -> EncodedPrompt:
        if not isinstance(prompt, Prompt):
            prompt = Prompt(text=prompt) if isinstance(prompt, str) else Prompt(token_ids=prompt)
        if not isinstance(prompt.images, list | tuple | None):
            self._image_processor()
            raise RequestError(f"images must be a list, not {type(prompt.images).__name__}. Write images=[image].")
        if prompt.text is not None and prompt.token_ids is not None:
            raise RequestError("The prompt has both text and token_ids. Give only one of them.")
        if not isinstance(prompt.text, str | None):
            raise RequestError(f"A prompt's text must be a string, not {type(prompt.text).__name__}.")
        check_pixel_limits(self._card, prompt.min_pixels, prompt.max_pixels)
        embeds = None if prompt.embeds is None else self._checked_embeds(prompt.embeds)
        leading = [] if embeds is None else list(range(-1, -1 - len(embeds), -1))
        if self._images or prompt.images:
            encoded = self._encode_with_images(prompt, leading, embeds)
        elif prompt.text:
            ids = self.tokenizer("a text prompt").encode(prompt.text)
            encoded = EncodedPrompt(leading + self.checked_ids(ids), ModelInputs(embeds))
        else:
            given = [] if prompt.token_ids is None else prompt.token_ids
            encoded = EncodedPrompt(leading + self.checked_ids(given), ModelInputs(embeds))
        if not encoded.token_ids:
            raise RequestError("The prompt is empty. Give some text, or at least one token id.")
        self.check_length(len(encoded.token_ids), "The prompt with its images" if encoded.images else "The prompt")
        if encoder := self._card.encoder:
            return replace(encoded, opens_turn=True, reply=prompt.reply, decoder_ids=[encoder.decoder_start_token_id])
        return replace(encoded, opens_turn=True, reply=prompt.reply) if prompt.opens_turn else encoded

    def tiles(self, image: object) -> Array | PatchImage:
        """What the tower takes: float32 [tiles, 3, size, size], or patches."""
        processor = self._image_processor()
        return next(processor.patch_images([image])) if processor.vision.patches else processor.tiles(image).values

    def chat_prompt(
        self,
        messages: Sequence[Message],
        *,
        tools: object = None,
        tool_choice: object = None,
        parallel_tool_calls: bool = True,
        template_options: object = None,
    ) -> Prompt:
        """The conversation in the model's chat template. In a message's text, `<image>` is always only text."""
        options = ChatOptions.read(tools, tool_choice, parallel_tool_calls, template_options)
        count, context = len(messages) if isinstance(messages, list | tuple) else 0, self._card.context_length
        if count > context and self._writer.plain.shows_all_of(context + 1):
            self.check_length(count, "The conversation, at one token a message,")  # Before they are all read.
        tokenizer, (read, images) = self.tokenizer("chat"), read_messages(messages)
        if self._images and tokenizer.chat_template is None and not options.tools:
            return self.caption_prompt(*_lone_question(read, images))
        if self._card.encoder and tokenizer.chat_template is None and not (options.tools or images):
            text = _lone_instruction(read)
            if not self._special_tokens_in_messages:
                text = quote(text, self._writer.plain.control_tokens)
            return Prompt(token_ids=tokenizer.encode_quoted(text, add_special_tokens=True), opens_turn=True)
        return self._conversation(read, images, options, not self._special_tokens_in_messages)

    def _conversation(
        self, messages: Sequence[Message], images: list[object], options: ChatOptions, quote_controls: bool
    ) -> Prompt:
        tokenizer = self.tokenizer("chat")
        if self._images is None and not images:
            text, reply = self._writer.write(messages, options, (), quote_controls)
            encode = tokenizer.encode_quoted if quote_controls else tokenizer.encode
            return Prompt(token_ids=encode(text, False), opens_turn=True, reply=reply)
        processor = self._image_processor()
        text, reply = self._writer.write(messages, options, processor.format.image_tokens, quote_controls)
        if (placed := processor.format.count_images(text)) != len(images):
            raise RequestError(
                f"The model's chat template places {placed} images, but the messages have {len(images)}. "
                "Give it a plain prompt instead."
            )
        ids = processor.format.encode_chat(tokenizer, text, processor.marker)
        return Prompt(token_ids=ids, images=images or None, opens_turn=True, reply=reply)

    def literal_prompt(self, text: str, spans: Collection[tuple[int, int]]) -> PromptLike:
        """A plain prompt in which no control token is read within the spans, or across their edges."""
        tokenizer = self.tokenizer("a text prompt")
        check_unicode(text)
        tokenizer.check_length(text)
        image_tokens = self._images.format.image_tokens if self._images else ()
        quoted = quote_spans(text, spans, {*self._writer.plain.control_tokens, *image_tokens})
        if quoted == text:
            return text
        if self._images:
            return Prompt(token_ids=self._images.encode_text(tokenizer, quoted, 0))
        return Prompt(token_ids=tokenizer.encode_quoted(quoted, add_special_tokens=True))

    def caption_prompt(self, image: object, question: str | None = None, task: str | None = None) -> Prompt:
        """Asks the question, or else for a caption, as the family expects. No special token is read in the question."""
        processor, tokenizer = self._image_processor(), self.tokenizer("a caption")
        if not isinstance(question, str | None):
            raise RequestError(f"The question must be a string, not {type(question).__name__}.")
        if task is not None:
            question = self._task_question(task, question)
        check_unicode(question or "")
        controls, caption = self._writer.plain.control_tokens, processor.vision.preprocessing.caption
        if caption.chat_question is not None and tokenizer.chat_template is not None:
            content = [{"type": "image", "image": ""}, {"type": "text", "text": question or caption.chat_question}]
            return self._conversation(
                [{"role": "user", "content": content}], [image], ChatOptions(), quote_controls=True
            )
        quoted = question and quote(question, {*processor.format.image_tokens, *controls})
        ids = processor.format.caption(tokenizer, quoted, processor.marker)
        return Prompt(token_ids=ids, images=[image], opens_turn=caption.opens_turn)

    def _task_question(self, task: str, question: str | None) -> str:
        questions = dict(zip(TASKS, self._image_processor().vision.preprocessing.caption.tasks, strict=False))
        if not questions:
            raise RequestError(
                f"This {self._card.family} model has no prompts for tasks. Ask it a question, or use PaddleOCR-VL."
            )
        if question is not None:
            raise RequestError("A task is a ready-made question. Give a task or a question, not both.")
        check_choice("task", task, tuple(questions))
        return questions[task]

    def _image_processor(self) -> ImageProcessor:
        if self._images is None:
            raise RequestError(
                f"This {self._card.family} model takes no images, as paddle-infer runs that family on text only. "
                "Leave them out of the prompt."
            )
        return self._images

    def _encode_with_images(self, prompt: Prompt, leading: list[int], embeds: Array | None) -> EncodedPrompt:
        processor, sources = self._image_processor(), prompt.images or ()
        self.check_length(len(sources), "The prompt, at one token an image,")  # Before they are all read.
        given = prompt.token_ids
        if given is None and (prompt.text or sources):
            check_unicode(text := prompt.text or "")
            given = processor.encode_text(self.tokenizer("a text prompt"), text, len(sources))
        ids = self.checked_ids([] if given is None else given, processor.marker if sources else None)
        ids = processor.with_markers(ids, len(sources))
        if sources:  # Before they are read.
            each = 1 if processor.vision.cross_attention else processor.vision.feature_rows
            least = len(leading) + len(ids) - ids.count(processor.marker) + len(sources) * each
            self.check_length(least, "The prompt with its images", at_least=True)
        if processor.vision.patches:
            return self._with_patches(prompt, leading, ids, embeds)
        images = processor.prepare(sources)
        if processor.vision.cross_attention:
            views = processor.views(ids, images)
            starts = tuple(len(leading) + position for position in views)
            return EncodedPrompt(leading + ids, ModelInputs(embeds, image_starts=starts), tuple(views.values()))
        ids = _numbered(leading, processor.with_slots(ids, images))
        prefix_length = len(ids) if images and processor.vision.preprocessing.prompt.bidirectional else 0
        return EncodedPrompt(ids, ModelInputs(embeds, prefix_length), tuple(image.values for image in images))

    def _with_patches(self, prompt: Prompt, leading: list[int], ids: list[int], embeds: Array | None) -> EncodedPrompt:
        processor, images = self._image_processor(), []
        tokens = len(leading) + len(ids) - ids.count(processor.marker)
        for image in processor.patch_images(prompt.images or (), prompt.min_pixels, prompt.max_pixels):
            images.append(image)
            if (tokens := tokens + image.tokens) > self._card.context_length:
                raise TooLongError(
                    f"The prompt with its images has at least {tokens} tokens, but the model's context holds "
                    f"{self._card.context_length}. Shorten it, or lower max_pixels."
                )
        ids, positions = processor.with_slots(ids, images), None
        is_image = [False] * len(leading) + [token == SLOT for token in ids]
        _check_together(is_image, images)
        if images and self._card.rotary_axes:
            positions = rotary_positions(is_image, (image.merged for image in images))
        return EncodedPrompt(_numbered(leading, ids), ModelInputs(embeds, rotary_positions=positions), tuple(images))

    def encode_continuation(self, continuation: str | Sequence[int]) -> list[int]:
        given = continuation
        if isinstance(continuation, str):
            tokenizer = self.tokenizer("text")
            # An encoder-decoder's answer is a text of its own.
            given = (
                tokenizer.encode(continuation, add_special_tokens=False)
                if self._card.encoder
                else tokenizer.encode_continuation(continuation)
            )
        if token_ids := self.checked_ids(given, subject="The continuation"):
            return token_ids
        raise RequestError("The continuation is empty. Give some text, or at least one token id.")

    def check_length(self, tokens: int, subject: str, at_least: bool = False) -> None:
        if tokens > self._card.context_length:
            raise TooLongError(
                f"{subject} has {'at least ' if at_least else ''}{tokens} tokens, but the model's context holds "
                f"{self._card.context_length}. Shorten it."
            )

    def checked_ids(self, token_ids: object, marker: int | None = None, subject: str = "The prompt") -> list[int]:
        """An image's `marker` is never looked up, so it may lie outside the vocabulary."""
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        if not isinstance(ids, list | tuple | range):
            advice = " Give a list of messages to chat or chat_prompt." if isinstance(ids, Mapping) else ""
            raise RequestError(
                f"Expected a string, a list of token ids or a Prompt, not {type(token_ids).__name__}.{advice}"
            )
        if len(ids) > 2 * self._card.context_length:  # Before each is checked.
            self.check_length(len(ids), subject)
        vocab_size = self._card.vocab_size
        for token in ids:
            if type(token) is not int and not isinstance(token, np.integer):
                raise RequestError(f"Token ids must be a flat list of integers, but one is a {type(token).__name__}.")
            if not 0 <= token < vocab_size and token != marker:
                raise RequestError(
                    f"The token id {token} is out of range: the vocabulary has {vocab_size} ids, 0 to "
                    f"{vocab_size - 1}. Use this model's own tokenizer."
                )
        return list(map(int, ids))

    def _checked_embeds(self, given: ArrayLike) -> Array:
        width = self._card.embedding_width
        try:
            embeds = np.asarray(given).astype(np.float32)
        except (TypeError, ValueError, RuntimeError) as error:
            raise RequestError(f"embeds must be an array of numbers, [positions, {width}] ({error}).") from None
        if embeds.ndim != 2 or embeds.shape[1] != width:
            raise RequestError(f"embeds must have shape [positions, {width}], not {list(embeds.shape)}.")
        if not np.isfinite(embeds).all():
            raise RequestError("embeds has non-finite values (NaN or infinity). Check what computed them.")
        return embeds


def _lone_instruction(messages: Sequence[Message]) -> str:
    """The text of a chat with an encoder-decoder that has no template, and so knows no turns."""
    if [message["role"] for message in messages] not in (["user"], ["system", "user"]):
        raise RequestError(
            "This model has no chat template, so it takes only one user message, after any system message. "
            "Leave out the rest, or give it a plain prompt."
        )
    contents = (message["content"] for message in messages)
    return "\n\n".join(each if isinstance(each, str) else "\n".join(part["text"] for part in each) for each in contents)


def _numbered(leading: list[int], ids: list[int]) -> list[int]:
    """Each slot takes the next row of embeddings, after those that `leading` has taken."""
    rows = itertools.count(-1 - len(leading), -1)
    return leading + [next(rows) if token == SLOT else token for token in ids]


def _check_together(is_image: list[bool], images: Sequence[PatchImage]) -> None:
    """Ids that were made for other sizes may have the right number of image tokens in the wrong places."""
    end = 0
    for index, image in enumerate(images):
        start = is_image.index(True, end)
        end = start + image.tokens
        if not all(is_image[start:end]):
            raise RequestError(
                f"Image {index} fills {image.tokens} positions, but the prompt has fewer image tokens in a row there. "
                "Give the token once for each image."
            )


def _lone_question(messages: Sequence[Message], images: list[object]) -> tuple[object, str | None]:
    """The image and the question of a chat with a vision model that has no template, and so knows no turns."""
    if len(messages) != 1 or messages[0]["role"] != "user" or len(images) != 1:
        raise RequestError(
            "This model has no chat template, so it takes only one user message, with one image and any question "
            "about it. Leave out the rest, give it a plain prompt, or use an instruction-tuned model."
        )
    return images[0], "".join(part.get("text", "") for part in messages[0]["content"]) or None
