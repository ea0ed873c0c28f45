"""`paddle-infer chat`."""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from paddle_infer.cli.flag_groups import with_flag_groups
from paddle_infer.cli.flags import TEXT_GENERATION_FLAGS, Generation
from paddle_infer.errors import NumericalError, RequestError
from paddle_infer.generation.params import SamplingParams

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine

_HELP = "Type a message. /reset starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."


@with_flag_groups
def chat(
    generation: Annotated[Generation, TEXT_GENERATION_FLAGS],
    system: Annotated[str | None, typer.Option(help="A system message to begin with.")] = None,
) -> None:
    """Talk with an instruction-tuned model."""
    factory, params = generation
    if params.n > 1 or params.logprobs or params.top_logprobs:
        raise RequestError("A chat shows one answer as text. For --n and log-probabilities, use `generate --chat`.")
    engine = factory.load()
    from paddle_infer.engine.engine import core_of  # It imports Paddle.

    opening = [{"role": "system", "content": system}] if system else []
    engine.chat_prompt([*opening, {"role": "user", "content": "?"}])  # Fails now if there is no template.
    has_turns = core_of(engine).prompts.tokenizer("chat").chat_template is not None
    if not has_turns:
        print("This model has no chat template, so it answers each message without the earlier ones.", file=sys.stderr)
    if hasattr(sys.stdin, "reconfigure"):
        # Bytes that are not text then fail their own line, rather than the whole chat.
        sys.stdin.reconfigure(errors="surrogateescape")
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - importing it gives `input` editing and history
        print(_HELP, file=sys.stderr)

    messages, failed = opening, False
    while (line := _read_line(interactive)) not in ("/exit", "/quit"):
        if line == "/reset":
            messages = opening
        elif line:
            asked = [*(messages if has_turns else opening), {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _answer(engine, asked, params)}]
            except (RequestError, NumericalError) as error:
                failed = True
                print(f"error: {error} /reset forgets the conversation so far.", file=sys.stderr)
    if failed and not interactive:
        raise typer.Exit(1)


def _read_line(interactive: bool) -> str:
    try:
        return input(">>> " if interactive else "").strip()
    except EOFError:
        print(end="\n" if interactive else "")
        return "/exit"


def _answer(engine: "Engine", messages: list[dict[str, str]], params: SamplingParams) -> str:
    """Prints the answer as it comes, and the model's reasoning on stderr."""
    text = ""
    with contextlib.suppress(KeyboardInterrupt):
        if params.samples > 1 or params.num_beams > 1:
            result = engine.chat(messages, params)
            text, reason = result.text, result.finish_reason
            if result.reasoning:
                print(result.reasoning, end="\n\n", file=sys.stderr, flush=True)
            print(text, end="")
        else:
            reasoning = False
            for chunk in engine.stream(engine.chat_prompt(messages), params):
                reasoning = reasoning or bool(chunk.reasoning)
                print(
                    chunk.reasoning, end="\n\n" if reasoning and chunk and not text else "", file=sys.stderr, flush=True
                )
                text, reason = text + chunk, chunk.finish_reason or "stop"
                print(chunk, end="", flush=True)
        if reason == "length":
            print(" [cut off by --max-new-tokens or the context]", end="", file=sys.stderr, flush=True)
    print(flush=True)
    return text
