"""Rotary frequencies from a config, in the spellings of Transformers 4 and 5."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.checkpoint.settings import LARGEST, Settings
from paddle_infer.specs import DecoderSpec, LongRotary, RotarySpec

# Within these, angles and attention scores stay finite in float32.
_SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-6, 1e6


@dataclass(frozen=True)
class _Rope:
    frequencies: Array
    theta: float
    context: int
    original_context: int
    powers: Array  # Of theta: one over the frequencies, before any scaling.
    scale: float = 1.0
    long: LongRotary | None = None


_Scaling = Callable[[_Rope, Settings], _Rope]


def read_rotary(
    config: Settings,
    head_size: int,
    context: int,
    fraction: float | None = None,
    scalings: Mapping[str, _Scaling] | None = None,
) -> tuple[RotarySpec, int]:
    """Returns the spec, and the context length within which it is exact.

    `fraction` is the family's default share of a head to rotate; None if it always rotates all of it.
    `scalings` are those that the family knows, if not the usual ones.
    """
    rope = rope_section(config)
    for key, value in rope.values.items():
        if isinstance(value, dict):
            rope.refuse(key, "absent: all layers share one rotary embedding")

    def holder(key: str) -> Settings:
        return rope if key in rope.values else config

    share = holder("partial_rotary_factor").number("partial_rotary_factor", fraction or 1.0)
    size = int(head_size * share + 1e-9)
    if share == 1 and head_size % 2:
        config.refuse(config.spelling("head_dim", "hidden_size"), "such that a head has an even size, for rotary")
    if size % 2 or not 0 < size <= head_size or (fraction is None and share != 1):
        expected = "1" if fraction is None and share != 1 else f"an even number of a head's {head_size} elements"
        holder("partial_rotary_factor").refuse("partial_rotary_factor", expected)
    theta = holder("rope_theta").number("rope_theta", 10000.0, lowest=_SMALLEST_FACTOR)
    powers = _powers(theta, size)
    original = config.size("original_max_position_embeddings", rope.size("original_max_position_embeddings", context))
    scaling = rope.choice(rope.spelling("rope_type", "type"), "default", scalings or _SCALINGS)
    if scaling is _yarn and theta == 1:  # It divides by the logarithms of these.
        holder("rope_theta").refuse("rope_theta", "other than 1, for yarn")
    if scaling in (_longrope, _both_tables) and original == 1:
        key = "original_max_position_embeddings"
        (config if key in config.values else rope).refuse(key, "above 1, for longrope")
    scaled = scaling(_Rope(1 / powers, theta, context, original, powers), rope)
    return RotarySpec(_as_table(scaled.frequencies), scaled.scale, scaled.long), scaled.context


def with_rotary_sections(spec: DecoderSpec, config: Settings, default: tuple[int, ...]) -> DecoderSpec:
    """Gives consecutive runs of the frequencies to an image token's time, row and column, as `mrope_section` says."""
    rope, rotary = rope_section(config), spec.transformer.kind.rotary
    assert rotary is not None
    rope.forbid("mrope_interleaved")
    sections, count = rope.values.get("mrope_section", list(default)), len(rotary.frequencies)
    is_list = isinstance(sections, list) and len(sections) == 3 and all(type(n) is int and n >= 0 for n in sections)
    if not is_list or sum(sections) != count:
        rope.refuse("mrope_section", f"three counts that add up to {count}, which is half of a head's size")
    axes = tuple(axis for axis, size in enumerate(sections) for _ in range(size))
    return replace(spec, transformer=spec.transformer.with_layers(rotary=replace(rotary, axes=axes)), rotary_axes=3)


def axial_rotary(head_size: int, theta: float) -> RotarySpec:
    """For a tower: half of the frequencies turn with a patch's row, and the same ones again with its column."""
    frequencies = _as_table(1 / _powers(theta, head_size // 2))
    return RotarySpec(frequencies * 2, axes=(0,) * len(frequencies) + (1,) * len(frequencies))


def _powers(theta: float, size: int) -> Array:
    """From and to float32, as the reference computes them: at long positions the last bit of a frequency shows."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    # NumPy's own float32 power differs in that bit from one processor to another.
    powers: Array = (float(np.float32(theta)) ** exponents.astype(np.float64)).astype(np.float32)
    return powers


def rope_section(config: Settings) -> Settings:
    if config.values.get("rope_scaling") == {}:
        return config.section("rope_parameters")
    return config.section(config.spelling("rope_scaling", "rope_parameters"))


def _as_table(frequencies: Array) -> tuple[float, ...]:
    return tuple(frequencies.astype(np.float32).tolist())


def _factor(options: Settings, default: float | None = None) -> float:
    return options.number("factor", lowest=_SMALLEST_FACTOR) if "factor" in options.values or not default else default


def _linear(rope: _Rope, options: Settings) -> _Rope:
    return replace(rope, frequencies=rope.frequencies / _factor(options))


def _attention_factor(options: Settings, default: float) -> float:
    given = "attention_factor" in options.values
    return options.number("attention_factor", highest=_LARGEST_FACTOR) if given else default


def _blend(rope: _Rope, factor: float, stretched_share: Array) -> _Rope:
    share = np.clip(stretched_share, 0, 1)
    return replace(rope, frequencies=rope.frequencies / factor * share + rope.frequencies * (1 - share))


def _llama3(rope: _Rope, options: Settings) -> _Rope:
    low = options.number("low_freq_factor", highest=_LARGEST_FACTOR)
    high = options.number("high_freq_factor", lowest=low, highest=_LARGEST_FACTOR)
    turns = rope.original_context * rope.frequencies / (2 * math.pi)
    return _blend(rope, _factor(options), (high - turns) / max(high - low, 1e-9))


def _yarn(rope: _Rope, options: Settings) -> _Rope:
    factor = _factor(options, rope.context / rope.original_context)
    count = len(rope.frequencies)

    def index_with_turns(turns: float) -> float:
        return count * math.log(rope.original_context / (2 * math.pi * turns)) / math.log(rope.theta)

    def magnitude(key: str | None = None) -> float:
        slope = options.number(key, highest=_LARGEST_FACTOR) if key else 1
        return 1 + 0.1 * slope * math.log(max(factor, 1))

    low, high = (
        index_with_turns(options.number("beta_fast", 32)),
        index_with_turns(options.number("beta_slow", 1)),
    )
    if options.flag("truncate", not options.is_null("truncate")):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * count - 1)
    scale = magnitude()
    if options.values.get("mscale") and options.values.get("mscale_all_dim"):
        scale = magnitude("mscale") / magnitude("mscale_all_dim")
    blended = _blend(rope, factor, (np.arange(count, dtype=np.float32) - low) / (high - low or 0.001))
    return replace(blended, scale=_attention_factor(options, scale))


def _stretched(rope: _Rope, options: Settings, key: str) -> Array:
    """The frequencies, each divided by its own factor."""
    factors: Any = options.values.get(key)
    count = len(rope.frequencies)
    is_list = isinstance(factors, list) and len(factors) == count
    if not (is_list and all(type(f) in (int, float) and _SMALLEST_FACTOR <= f <= LARGEST for f in factors)):
        options.refuse(key, f"a list of {count} numbers from {_SMALLEST_FACTOR:g} to {LARGEST:g}")
    with np.errstate(over="ignore"):  # That gives a frequency of 0.
        return 1 / (np.array(factors, np.float32) * rope.powers)


def _longrope(rope: _Rope, options: Settings) -> _Rope:
    """Only the short table, for the families whose reference keeps a cache that the long one has made wrong."""
    frequencies = _stretched(rope, options, "short_factor")
    factor = max(1.0, _factor(options, rope.context / rope.original_context))
    scale = _attention_factor(options, math.sqrt(1 + math.log(factor) / math.log(rope.original_context)))
    return replace(rope, frequencies=frequencies, scale=scale, context=min(rope.context, rope.original_context))


def _both_tables(rope: _Rope, options: Settings) -> _Rope:
    options.forbid("short_mscale", "long_mscale")
    short = _longrope(rope, options)
    if rope.context <= rope.original_context:
        return short
    long = LongRotary(rope.original_context, _as_table(_stretched(rope, options, "long_factor")))
    return replace(short, context=rope.context, long=long)


_SCALINGS: dict[str, _Scaling] = {
    "default": lambda rope, _: rope,
    "dynamic": lambda rope, _: rope,  # It changes nothing within max_position_embeddings.
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
# Phi-3's. Its first configs call longrope `su` or `yarn`.
SWITCHING_SCALINGS = {"default": _SCALINGS["default"], **dict.fromkeys(("longrope", "su", "yarn"), _both_tables)}
