"""Decides how groups share a step and the cache. A group is one call, or one HTTP request.

No group starves. Each comes to the head of the line, where it is sure of tokens, and in time becomes the oldest,
which is sure of blocks: its first sequence is never pre-empted for another group, and fits the cache by itself.
"""

from collections.abc import Collection
from typing import NamedTuple

from paddle_infer.engine.sequence import Group, Sequence

# Beside a stream or a short prompt, a step takes a quarter of its usual prompt tokens, but smaller chunks than this
# would spend their time reading weights.
_FEWEST_PROMPT_TOKENS = 128


class Budget(NamedTuple):
    tokens: int
    logit_rows: int


class Demand(NamedTuple):
    """What a group could use in one step."""

    tokens: int
    logit_rows: int
    decoding: int  # Its sequences that need only one token computed.


def divide_step(step: Budget, line: dict[Group, Demand]) -> tuple[list[tuple[Group, Budget]], Budget]:
    """Returns what is reserved for each group, and the spare rest, which they take in the order of that list.

    The head of the line gets up to half, so that long prompts finish one after another and not all late. Every group
    gets an equal part for its decoding sequences. The rest goes to the smallest demand first.
    """
    tokens, rows = step
    prompt_tokens = max(_FEWEST_PROMPT_TOKENS, tokens // 4)
    if any(demand.tokens <= prompt_tokens for demand in line.values()):
        tokens = min(tokens, prompt_tokens + min(rows, sum(demand.decoding for demand in line.values())))
    head, demand = next(iter(line.items()))
    half = Budget(min(demand.tokens, (tokens + 1) // 2), min(demand.logit_rows, (rows + 1) // 2))
    tokens, rows = tokens - half.tokens, rows - half.logit_rows
    equal_part = min(tokens, rows) // len(line)
    reserved = []
    for group in sorted(line, key=lambda group: line[group].tokens):
        decoding = min(line[group].decoding, equal_part)
        reserved.append((group, half if group is head else Budget(decoding, decoding)))
        if group is not head:
            tokens, rows = tokens - decoding, rows - decoding
    return reserved, Budget(tokens, rows)


def goes_to_back(is_head: bool, demand: Demand, used: Budget) -> bool:
    """A group leaves its place in line once it has all it asked for. The head stays only in the middle of a prompt."""
    return used.tokens >= demand.tokens or (is_head and (used.logit_rows > 0 or used.tokens == 0))


def group_to_preempt(groups: Collection[Group]) -> Group:
    """The group whose latest sequence gives up its blocks: the widest, and among equals the newest."""
    holders = (group for group in groups if group.running)
    return max(holders, key=lambda group: (max(1, sum(each.has_work for each in group.running)), group.arrival))


def oldest(groups: Collection[Group]) -> Group:
    """If it cannot start for lack of blocks, no other group starts a sequence until it has."""
    return min(groups, key=lambda group: group.arrival)


def protected_blocks(groups: Collection[Group]) -> int:
    """The most blocks that stay held if every group is cut down to one sequence, as it may be to let another start."""
    kept = (sequence for group in groups for sequence in _up_to_first_with_work(group.running))
    return sum(len(sequence.blocks) + sequence.source_blocks for sequence in kept)


def _up_to_first_with_work(running: list[Sequence]) -> list[Sequence]:
    """Beams that wait for a sibling have no work."""
    first = next((index for index, sequence in enumerate(running) if sequence.has_work), len(running))
    return running[: first + 1]
