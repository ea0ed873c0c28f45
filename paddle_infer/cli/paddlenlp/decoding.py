"""PaddleNLP's decoding flags and their defaults, as SamplingParams."""

from collections.abc import Collection, Mapping
from typing import Any

from paddle_infer.cli.flags import SAMPLING_FLAGS
from paddle_infer.cli.paddlenlp.model import note, refuse_overlaps
from paddle_infer.errors import RequestError
from paddle_infer.generation.params import SamplingParams

DEFAULT_SRC_LENGTH = 1024

_FIELDS = {
    "--max_length": "max_new_tokens",
    "--min_length": "min_new_tokens",
    "--top_k": "top_k",
    "--top_p": "top_p",
    "--repetition_penalty": "repetition_penalty",
}
_LENGTH_DEFAULTS: dict[str, Any] = {"max_new_tokens": 1024, "min_new_tokens": 1}
_SAMPLING_DEFAULTS = {"temperature": 0.95, "top_p": 0.7}


def sampling_params(theirs: Mapping[str, Any], ours: Collection[str], given: Mapping[str, Any]) -> SamplingParams:
    """`given` has the fields that our own sampling flags set."""
    overlaps = {flag: f"--{field.replace('_', '-')}" for flag, field in _FIELDS.items()}
    refuse_overlaps(theirs, ours, overlaps | {"--decode_strategy": "--sampler"})
    fields = _LENGTH_DEFAULTS | dict(given) | {field: theirs[flag] for flag, field in _FIELDS.items() if flag in theirs}
    has_beams = fields.get("num_beams", 1) > 1
    strategy = theirs.get("--decode_strategy", "beam_search" if has_beams else "sampling")
    if has_beams != (strategy == "beam_search"):
        raise RequestError("--decode_strategy beam_search and --num-beams above 1 go together. Give both, or neither.")
    if strategy != "sampling":
        for field in ("temperature", "top_k", "top_p", "min_p"):
            if fields.pop(field, None) is not None:
                note(f"--{field} has no effect with --decode_strategy {strategy}.")
    elif fields.get("top_p") == 0:  # Only the likeliest token is left.
        del fields["top_p"]
        fields |= {"temperature": 0}
    elif "sampler" not in fields:
        fields = _SAMPLING_DEFAULTS | fields
    if theirs.get("--benchmark"):
        fields["ignore_eos"] = True
    if fields["min_new_tokens"] > fields["max_new_tokens"] > 0:
        raise RequestError(f"--min_length is above --max_length, which is {fields['max_new_tokens']}. Lower it.")
    total = theirs.get("--src_length", DEFAULT_SRC_LENGTH) + fields["max_new_tokens"]
    if total > theirs.get("--total_max_length", total):
        raise RequestError(
            f"--src_length and --max_length add up to {total}, above --total_max_length. Lower them, or raise it."
        )
    return SAMPLING_FLAGS.build(**fields)
