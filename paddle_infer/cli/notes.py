"""Notes on stderr about command lines that are valid, but are probably not what was meant."""

import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from typer.core import TyperCommand

from paddle_infer.cli.flag_groups import flag_name
from paddle_infer.generation.params import SamplingParams
from paddle_infer.jobs.inputs.source import PromptFile

# One might expect several of these to add up. Other flags are repeated on purpose, to override a script's own.
_SINGLE_FLAGS = ("--input", "--prompt", "--query", "--system", "--template")
_TEXT_FLAGS = ("--prompt", "--query", "--system")
_ESCAPE = re.compile(r"\\[nrt]")
_IMAGE_NAME = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|heic|avif|pdf)$", re.IGNORECASE)
_SAMPLING_ONLY = {"top_k": (0, 1), "top_p": (1,), "min_p": (0,)}  # With the values that greedy decoding honours.


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class NotingCommand(TyperCommand):
    """Looks at the flags as they were typed, since only the last value of a repeated one reaches the command."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, typed = self.make_parser(ctx).parse_args(list(args))
        rest = super().parse_args(ctx, args)
        for parameter, times in Counter(typed).items():
            flag, value = parameter.opts[0], values[parameter.name or ""]
            if flag in _SINGLE_FLAGS and times > 1:
                note(f"{flag} is given {times} times, and only the last counts. Run the command once for each.")
            if flag in _TEXT_FLAGS and os.path.isfile(value):
                note(
                    f"{flag} is used as it is, though it names a file. For the file's text, give {flag} \"$(cat "
                    f'{shlex.quote(value)})".'
                )
            if flag in ("--stop", "--template"):
                _note_escapes(flag, [value] if isinstance(value, str) else value)
        return rest


def _note_escapes(flag: str, texts: Sequence[str]) -> None:
    if escape := next(filter(None, map(_ESCAPE.search, texts)), None):
        meant = "a tab" if escape[0] == r"\t" else "a line break"
        note(
            f"{flag} has {escape[0]} as two characters, a backslash and a letter. For {meant}, put the text in $'...', "
            f"as in {flag} $'{escape[0]}' (bash and zsh)."
        )


def note_unused_sampling(params: SamplingParams, given: Collection[str]) -> None:
    """`given` has the fields that the user's own flags set."""
    unused = [
        flag_name(name)
        for name, neutral in _SAMPLING_ONLY.items()
        if name in given and getattr(params, name) not in neutral
    ]
    if unused and params.temperature == 0:
        subject = f"{' and '.join(unused)} {'has' if len(unused) == 1 else 'have'} no effect"
        if params.num_beams > 1:
            note(f"{subject}, as --num-beams searches rather than samples.")
        else:
            note(f"{subject}, as the temperature is 0, which is greedy. To sample, give --temperature, such as 0.8.")


def note_arguments(texts: Sequence[str] | None, file: PromptFile | None, noun: str = "prompt") -> None:
    """`texts` are a command's arguments, each of which becomes a row."""
    if not texts:
        return
    if name := next((text for text in texts if text == "-" or os.path.isfile(text)), None):
        if name == "-":
            remedy = "To read stdin, give --input -."
        elif _IMAGE_NAME.search(name):
            remedy = "For an image or a PDF, use `paddle-infer caption`."
        else:
            remedy = f"To read the file, give --input {shlex.quote(name)}."
        note(f"The name {name!r} itself is used as a {noun}. {remedy}")
    elif file:
        subject = f"The argument is a {noun} of its own" if len(texts) == 1 else f"Each argument is a {noun} of its own"
        note(
            f"{subject}, before those of {file.name}. To put an instruction with each row, give --template, as in "
            '"Summarise: {prompt}".'
        )


def note_cut_off(count: int, total: int, params: SamplingParams) -> None:
    if count and not params.ignore_eos:  # Then every answer is meant to reach the limit.
        subject = "The answer was" if total == 1 else f"{count} of {total} answers {'was' if count == 1 else 'were'}"
        note(
            f"{subject} cut off by the token limit (--max-new-tokens {params.max_new_tokens}, or the model's context). "
            "Raise it for more."
        )


def note_empty_without_chat(count: int) -> None:
    if count:
        subject = "An answer is" if count == 1 else f"{count} answers are"
        note(f"{subject} empty. This is a chat model, so give --chat to put each prompt into its chat template.")
