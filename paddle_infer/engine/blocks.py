"""Keeps count of the cache's blocks: who holds them, and which hold a prefix worth finding again."""

from collections import OrderedDict

from paddle_infer.batch import BLOCK_TOKENS, blocks_for
from paddle_infer.engine.sequence import Sequence

# At first, blocks that nobody holds may make the cache touch new memory only up to this number.
_IDLE_BLOCKS = blocks_for(2048)
_MOST_EVICTED_KEYS = 1 << 14  # About 2 MB, which covers the last 524,288 tokens.


class BlockManager:
    def __init__(self, capacity: int, prefix_caching: bool) -> None:
        self.capacity = capacity
        self.touched = 0  # Blocks below this have been written to, and so take up memory.
        self.copies: list[tuple[int, int]] = []  # (source, target): to be copied, in order, before the next step.
        self._prefix_caching = prefix_caching
        self._holders: dict[int, int] = {}
        self._empty: list[int] = []
        self._idle: dict[int, None] = {}  # Published but not held; the longest idle first.
        self._idle_limit = _IDLE_BLOCKS
        self._evicted: OrderedDict[bytes, None] = OrderedDict()  # Keys of blocks that the limit had overwritten.
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    def keep_all_prefixes(self, keep: bool = True) -> None:
        """If so, no cached block is overwritten until the whole capacity is in use."""
        self._idle_limit = self.capacity if keep else _IDLE_BLOCKS

    def cached_tokens(self, sequence: Sequence) -> int:
        """How many tokens `admit` would find computed."""
        return len(self._cached_prefix(sequence)) * BLOCK_TOKENS

    def admit(self, sequence: Sequence) -> bool:
        """Gives a sequence that has no blocks enough for all its tokens, reusing the longest cached prefix.

        Its source gets blocks with it, so that neither can hold some while it waits for the other's.
        """
        reused, source = self._cached_prefix(sequence), sequence.source
        already_held = sum(block in self._holders for block in reused)
        for_source = sequence.source_blocks if source and not source.holders else 0
        if blocks_for(len(sequence.tokens)) + for_source - already_held > self.capacity - self.held:
            return False
        self._hold(reused)
        if source:
            source.holders += 1
            source.blocks += [self._allocate() for _ in range(for_source)]
        self._grow_for_evicted(sequence.block_keys[len(reused) :])
        sequence.blocks = reused
        sequence.published = len(reused)
        sequence.computed = len(reused) * BLOCK_TOKENS
        return self.reserve(sequence, len(sequence.tokens))

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Makes the sequence's blocks writable from `computed` up to `length`, or changes nothing."""
        blocks, current = sequence.blocks, sequence.computed // BLOCK_TOKENS
        missing = max(0, blocks_for(length) - len(blocks))
        shared = current < len(blocks) and self._holders[blocks[current]] > 1
        if missing + shared > self.capacity - self.held:
            return False
        if shared:
            source, blocks[current] = blocks[current], self._allocate()
            self._holders[source] -= 1
            self.copies.append((source, blocks[current]))
        for _ in range(missing):
            blocks.append(self._allocate())
        return True

    def share(self, child: Sequence) -> None:
        """Registers a fork, which keeps only the blocks that hold computed tokens."""
        del child.blocks[blocks_for(child.computed) :]
        self._hold(child.blocks)
        if child.source:
            child.source.holders += 1

    def publish(self, sequence: Sequence) -> None:
        """Lets later sequences find this one's full blocks."""
        full = sequence.computed // BLOCK_TOKENS
        if not self._prefix_caching or full == sequence.published:
            return
        keys = _block_keys(sequence, full)
        for index in range(sequence.published, full):
            if keys[index] not in self._block_of:
                self._block_of[keys[index]] = sequence.blocks[index]
                self._key_of[sequence.blocks[index]] = keys[index]
        sequence.published = full

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        self._let_go(sequence.blocks)
        sequence.blocks = []
        sequence.computed = sequence.published = 0
        if source := sequence.source:
            source.holders -= 1
            if not source.holders:
                self._let_go(source.blocks)
                source.blocks, source.is_encoded = [], False

    def _let_go(self, blocks: list[int]) -> None:
        # Last first, so that a prefix is evicted from its end.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        usable = sequence.next_logit_position // BLOCK_TOKENS if self._prefix_caching else 0
        found = []
        for key in _block_keys(sequence, usable)[:usable]:
            if key not in self._block_of:
                break
            found.append(self._block_of[key])
        return found if len(found) * BLOCK_TOKENS >= sequence.inputs.prefix_length else []

    def _grow_for_evicted(self, missed: list[bytes]) -> None:
        """Each block that is asked for after it was overwritten earns room for one more."""
        for key in missed:
            if key in self._evicted:
                del self._evicted[key]
                self._idle_limit += 1

    def _hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def _allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self.touched < self.capacity and len(self._idle) < self._idle_limit:
            block = self.touched
            self.touched += 1
        else:
            block = next(iter(self._idle))
            key = self._key_of.pop(block)
            del self._block_of[key]
            if self.touched < self.capacity:
                self._evicted[key] = None
                if len(self._evicted) > _MOST_EVICTED_KEYS:
                    self._evicted.popitem(last=False)
        self._hold([block])
        return block


def _block_keys(sequence: Sequence, count: int) -> list[bytes]:
    """A block's key is a digest of everything that its keys and values depend on."""
    keys = sequence.block_keys
    while len(keys) < count:
        key = sequence.inputs.block_digest(sequence.tokens, len(keys), keys[-1] if keys else None)
        keys.append(key + sequence.source.digest if sequence.source and not keys else key)
    return keys
