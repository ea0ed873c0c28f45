"""A sequence of tokens, as the scheduler sees it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from paddle_infer.batch import ONLY_TOKENS, ModelInputs


@dataclass(eq=False)
class Sequence:
    """Prefill, decoding, chunking, prefix reuse and pre-emption differ only in `computed`."""

    tokens: list[int]
    next_wanted: int  # The first token whose logits are still to be delivered; all later ones follow.
    inputs: ModelInputs = ONLY_TOKENS
    owner: Any = None  # Its request, until that lets go of it.
    computed: int = 0  # Tokens whose keys and values are in the cache.
    draft: list[int] = field(default_factory=list)  # Guesses of what follows, to check if a step has room.
    blocks: list[int] = field(default_factory=list)
    block_keys: list[bytes] = field(default_factory=list)  # Of the full blocks, as far as they are known.
    published: int = 0  # Blocks that have been offered to the prefix cache.

    @property
    def has_work(self) -> bool:
        return self.next_wanted < len(self.tokens)

    def fork(self) -> "Sequence":
        return replace(self, tokens=self.tokens[:], draft=[], blocks=self.blocks[:], block_keys=self.block_keys[:])

    def extend(self, accepted_draft: Iterable[int], token: int) -> None:
        """Appends the drafted tokens that the last step computed and confirmed, and the token that follows."""
        self.tokens += accepted_draft
        if len(self.tokens) > self.next_wanted:
            self.computed = self.next_wanted = len(self.tokens)
        self.tokens.append(token)
