"""Which part of a weight a tensor-parallel rank holds."""

from dataclasses import replace

from paddle_infer.checkpoint.remap import Share, Slot
from paddle_infer.quantization import GROUP, keeps_groups
from paddle_infer.specs import WHOLE, Shard, TransformerSpec


def part_of(shard: Shard, total: int, unit: int = GROUP) -> range:
    """Cuts between units, so between heads or quantisation groups, unless there are fewer units than ranks."""
    units = -(-total // unit)
    if units < shard.size:
        unit, units = 1, total
    start, stop = (min(total, unit * (units * rank // shard.size)) for rank in (shard.rank, shard.rank + 1))
    return range(start, stop)


def can_share(ranks: int, heads: int, *widths: int) -> bool:
    return heads % ranks == 0 and all(width >= ranks for width in widths)


def cuts_groups(stack: TransformerSpec, ranks: int) -> bool:
    """Whether some rank's part of a matrix that is quantised whole would need other groups than it has."""
    widths = {(stack.heads * stack.head_size, stack.head_size), *((it.intermediate, GROUP) for it in stack.layer_specs)}
    parts = (part_of(Shard(rank, ranks), width, unit) for rank in range(ranks) for width, unit in widths)
    return not all(keeps_groups(part) for part in parts if part)


def if_shared(shard: Shard, heads: int, *widths: int) -> Shard:
    """For the parts of an image encoder, which every rank holds whole if they do not divide."""
    return shard if can_share(shard.size, heads, *widths) else WHOLE


def column_slots(slots: dict[str, Slot], shard: Shard, parts: tuple[int, ...], unit: int = GROUP) -> dict[str, Slot]:
    """A matrix and its bias, of which the rank holds its outputs in each of the parts that lie end to end."""
    if shard.size == 1:
        return slots
    starts = [sum(parts[:index]) for index in range(len(parts))]
    own = [part_of(shard, total, unit) for total in parts]
    outputs = tuple(range(start + it.start, start + it.stop) for start, it in zip(starts, own, strict=True))
    return {name: replace(slot, share=Share(outputs)) for name, slot in slots.items()}


def row_slots(slots: dict[str, Slot], shard: Shard, unit: int = GROUP) -> dict[str, Slot]:
    """A matrix, of which the rank holds its inputs, and a bias, which only the first rank adds to the sum."""
    if shard.size == 1:
        return slots

    def share(slot: Slot) -> Share:
        outputs = (range(sum(slot.parts)),)
        return (
            Share(outputs, part_of(shard, slot.inputs, unit)) if slot.inputs else Share(outputs, zeros=shard.rank > 0)
        )

    return {name: replace(slot, share=share(slot)) for name, slot in slots.items()}
