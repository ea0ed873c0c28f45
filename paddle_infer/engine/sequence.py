"""A sequence of tokens, and a group of them, as the scheduler sees them."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from paddle_infer.batch import ONLY_TOKENS, ModelInputs, blocks_for

if TYPE_CHECKING:
    from paddle_infer.engine.requests.base import Request


@dataclass(eq=False)
class Source:
    """The prompt of an encoder-decoder, which a request's sequences share. It has blocks while any of them has."""

    tokens: list[int]
    inputs: ModelInputs = ONLY_TOKENS
    blocks: list[int] = field(default_factory=list)
    holders: int = 0  # Sequences that hold blocks.
    is_encoded: bool = False  # The blocks hold the keys and values that the decoder attends to.

    @cached_property
    def digest(self) -> bytes:
        return replace(self.inputs, prefix_length=len(self.tokens)).block_digest(self.tokens, 0, None)


@dataclass(eq=False)
class Sequence:
    """Prefill, decoding, chunking, prefix reuse and pre-emption differ only in `computed`."""

    tokens: list[int]
    next_logit_position: int  # The first token whose logits are still to be delivered; all later ones follow.
    inputs: ModelInputs = ONLY_TOKENS
    owner: "Request[Any] | None" = None  # None once the request has dropped it.
    group: "Group | None" = None  # None until it is given to the scheduler.
    arrival: int = 0  # How many sequences the scheduler was given before it, or before its first ancestor.
    computed: int = 0  # Tokens whose keys and values are in the cache.
    draft: list[int] = field(default_factory=list)  # Guesses of what follows, to check if a step has room.
    blocks: list[int] = field(default_factory=list)
    block_keys: list[bytes] = field(default_factory=list)  # Of the full blocks, as far as they are known.
    published: int = 0  # Blocks that have been offered to the prefix cache.
    source: Source | None = None  # With one, `tokens` are the decoder's.

    @property
    def has_work(self) -> bool:
        return self.next_logit_position < len(self.tokens)

    @property
    def source_blocks(self) -> int:
        """How many it needs beside its own."""
        return blocks_for(len(self.source.tokens)) if self.source else 0

    def fork(self) -> "Sequence":
        return replace(self, tokens=self.tokens[:], draft=[], blocks=self.blocks[:], block_keys=self.block_keys[:])

    def take_long_rotary(self) -> None:
        """It must hold no blocks, as all its keys change."""
        self.inputs, self.block_keys = replace(self.inputs, long_rotary=True), []

    def extend(self, accepted_draft: Iterable[int], token: int) -> None:
        """Appends the drafted tokens that the last step computed and confirmed, and the token that follows."""
        self.tokens += accepted_draft
        if len(self.tokens) > self.next_logit_position:
            self.computed = self.next_logit_position = len(self.tokens)
        self.tokens.append(token)


@dataclass(eq=False)
class Group:
    """The sequences of one call, or of one HTTP request. The engine is shared fairly among groups."""

    running: list[Sequence] = field(default_factory=list)  # These hold blocks.
    waiting: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)

    @property
    def arrival(self) -> int:
        """That of its first unfinished sequence, so that a group which never ends does not stay the oldest."""
        return (self.running[0] if self.running else next(iter(self.waiting))).arrival

    def wait_first(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
