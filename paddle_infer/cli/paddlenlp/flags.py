"""PaddleNLP's flags: which there are, and how they are told from ours on one command line."""

import difflib
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paddle_infer.errors import RequestError
from paddle_infer.validation import check_choice, check_integer

_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)

Parse = Callable[[str, str], Any]  # Takes a flag and its value as written.


def _text(flag: str, value: str) -> str:
    return value


def _text_or_none(flag: str, value: str) -> str | None:
    return None if value.lower() in ("", "none") else value


def _boolean(flag: str, value: str) -> bool:
    if value.lower() not in _TRUTH:
        raise RequestError(f"{flag} takes true, false or no value, not {value!r}.")
    return _TRUTH[value.lower()]


def _number(flag: str, value: str) -> float:
    try:
        return float(value)
    except ValueError:
        raise RequestError(f"{flag} must be a number, not {value!r}.") from None


def _integer(lowest: int) -> Parse:
    def parse(flag: str, value: str) -> int:
        return check_integer(flag, int(value) if value.isdecimal() and len(value) < 19 else value, lowest)

    return parse


def _choice(*choices: str, or_none: bool = False) -> Parse:
    def parse(flag: str, value: str) -> str | None:
        if or_none and _text_or_none(flag, value) is None:
            return None
        check_choice(flag, value, choices)
        return value

    return parse


HONOURED: dict[str, tuple[Parse, str]] = {
    "--model_name_or_path": (_text, "A Hugging Face name, a checkpoint folder or an export."),
    "--output_path": (_text, "The folder of the export."),
    "--mode": (_choice("dynamic", "static"), "dynamic runs a checkpoint, and static an export."),
    "--device": (_text, "auto, cpu, gpu or gpu:N. [auto]"),
    "--dtype": (_choice("float32", "float16", "bfloat16"), "float32, float16 or bfloat16."),
    "--quant_type": (
        _choice("weight_only_int8", "weight_only_int4", or_none=True),
        "weight_only_int8 or weight_only_int4.",
    ),
    "--lora_path": (_text_or_none, "A LoRA adapter's folder. It is merged into the weights."),
    "--data_file": (_text, "JSON Lines with src and tgt."),
    "--output_file": (_text, "JSON Lines with src, tgt and output. [output.json]"),
    "--chat_template": (_text, "none, or the model's own. [the model's own, if it has one]"),
    "--batch_size": (_integer(1), "The most prompts at a time. [as many as fit]"),
    "--src_length": (_integer(1), "A prompt with more tokens fails. [1024]"),
    "--min_length": (_integer(0), "The fewest new tokens. [1]"),
    "--max_length": (_integer(1), "The most new tokens. [1024]"),
    "--total_max_length": (_integer(1), "--src_length and --max_length must fit in it."),
    "--decode_strategy": (
        _choice("sampling", "greedy_search", "beam_search"),
        "sampling, greedy_search, or beam_search with --num-beams. [sampling]",
    ),
    "--top_k": (_integer(0), "[0]"),
    "--top_p": (_number, "0 is greedy. [0.7]"),
    "--temperature": (_number, "[0.95]"),
    "--repetition_penalty": (_number, "[1]"),
    "--benchmark": (_boolean, "Generate all of --max_length, and report the speed."),
}
# They choose among PaddleNLP's implementations of one result. Here there is one, which is described.
ALWAYS_ON = {
    "--inference_model": "the fused model is always used",
    "--block_attn": "the cache is always kept in blocks",
    "--append_attn": "prefill and decoding always share one attention op",
    "--use_flash_attention": "the backend chooses how attention is computed",
    "--avx_model": "the native ops always take the best instruction set",
    "--enable_memory_optim": "memory is always planned by the engine",
}
_NO_PREFIX = "Prefix tuning is not supported. Leave it out"
_NO_INT8_CACHE = "There is no int8 cache. Leave it out; --cache-bytes bounds the cache"
# Each is taken only at the value that asks for nothing.
_UNSUPPORTED: dict[str, tuple[Parse, object, str]] = {
    "--model_prefix": (_text, "model", "An export's program is always named model. Leave it out"),
    "--block_size": (_integer(1), 32, "Blocks always hold 32 tokens. Leave it out"),
    "--model_type": (_text_or_none, None, "The family is read from config.json. Leave it out"),
    "--prefix_path": (_text_or_none, None, _NO_PREFIX),
    "--export_precache": (_boolean, False, _NO_PREFIX),
    "--cachekv_int8": (_boolean, False, _NO_INT8_CACHE),
    "--cachekv_int8_type": (_text_or_none, None, _NO_INT8_CACHE),
    "--avx_cachekv_type": (_text_or_none, None, "The cache's type follows the weights'. Give --dtype instead"),
    "--avx_type": (_text_or_none, None, "Give --dtype or --quant_type instead"),
    "--use_fake_parameter": (_boolean, False, "Quantising needs no stored scales. Leave it out"),
    "--tensor_parallel_degree": (_integer(1), 1, "Give --tensor-parallel instead"),
    "--speculate_method": (_text_or_none, None, "Give --speculate, which drafts from the prompt"),
}
_PARSERS: dict[str, Parse] = (
    {flag: parse for flag, (parse, _) in HONOURED.items()}
    | dict.fromkeys(ALWAYS_ON, _boolean)
    | {flag: parse for flag, (parse, _, _) in _UNSUPPORTED.items()}
)


@dataclass(frozen=True)
class CommandLine:
    theirs: list[tuple[str, str | None]]  # Each flag that is PaddleNLP's or is spelt like one, and its value.
    ours: list[str]  # The other words, in order.
    our_flags: set[str]


def split(arguments: Sequence[str], takes_value: Mapping[str, bool]) -> CommandLine:
    """`takes_value` has our flags. One that both have, --temperature, is ours."""
    words, line = deque(arguments), CommandLine([], [], set())
    while words and words[0] != "--":
        word = words.popleft()
        flag, equals, value = word.partition("=")
        if flag in takes_value:
            line.our_flags.add(flag)
            line.ours.extend([word, words.popleft()] if takes_value[flag] and not equals and words else [word])
        elif flag in _PARSERS or (flag.startswith("--") and "_" in flag):
            is_bare = not equals and (not words or words[0].startswith("--"))
            line.theirs.append((flag, None if is_bare else value if equals else words.popleft()))
        else:
            line.ours.append(word)
    line.ours.extend(words)
    return line


def parse(line: CommandLine, our_flags: Collection[str]) -> dict[str, Any]:
    """The values of the flags that ask for something. If one is repeated, the last counts."""
    values = {}
    for flag, value in dict(line.theirs).items():
        if flag not in _PARSERS:
            close = difflib.get_close_matches(flag, [*HONOURED, *our_flags], 1, cutoff=0.75)
            fix = f"Did you mean {close[0]}?" if close else "Leave it out; --help lists the flags."
            raise RequestError(f"{flag} is not supported. {fix}")
        if value is None and _PARSERS[flag] is not _boolean:
            raise RequestError(f"{flag} needs a value. --help describes it.")
        parsed = _PARSERS[flag](flag, "true" if value is None else value)
        if flag in _UNSUPPORTED and parsed != _UNSUPPORTED[flag][1]:
            raise RequestError(f"{flag} {value or parsed} is not supported. {_UNSUPPORTED[flag][2]}.")
        if flag not in _UNSUPPORTED and parsed is not None:
            values[flag] = parsed
    return values
