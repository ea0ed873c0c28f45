"""PaddleNLP's predictor: rows with `src` and `tgt` gain an `output`."""

import itertools
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_infer.cli.options import EngineFlags, SamplingFlags
from paddle_infer.cli.outcomes import needs_json, outcomes
from paddle_infer.cli.paddlenlp.decoding import DEFAULT_SRC_LENGTH, sampling_params
from paddle_infer.cli.paddlenlp.model import (
    checked_device,
    model_settings,
    note,
    note_what_has_no_effect,
    refuse_overlaps,
)
from paddle_infer.cli.prompt_jobs import Job, NumberedRows, RunRows, Written, plan_job, prompt_file, run_job
from paddle_infer.engine.startup import import_paddle_quietly
from paddle_infer.errors import RequestError
from paddle_infer.generation.params import SamplingParams
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.outputs.result_files import result_row
from paddle_infer.jobs.outputs.run_settings import run_settings

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine
    from paddle_infer.processing.chat import Message
    from paddle_infer.processing.prompt import PromptLike

_DEMO_PROMPT = "Hello! Who are you?"


def predict(theirs: Mapping[str, Any], ours: Collection[str], given: Mapping[str, Any]) -> None:
    """`ours` are those of `generate`'s flags that were given too, and `given` is the parameters that they set."""

    def given_for(group: type) -> dict[str, Any]:
        return {field.name: given[field.name] for field in fields(group) if field.name in given}

    if "--output_path" in theirs:
        raise RequestError("--output_path belongs to export_model.py. Give --output_file for the results.")
    refuse_overlaps(theirs, ours, {"--data_file": "--input", "--output_file": "--output", "--chat_template": "--chat"})
    flags = EngineFlags(**given_for(EngineFlags) | model_settings(theirs, ours))
    params = sampling_params(theirs, ours, given_for(SamplingFlags))
    job = _job(theirs, given)
    flags = _for_mode(flags, theirs)
    chat = True if given.get("chat") else _wants_template(theirs.get("--chat_template"), flags)
    src_length = theirs.get("--src_length", DEFAULT_SRC_LENGTH)
    note_what_has_no_effect(theirs)

    def settings() -> dict[str, Any]:
        return run_settings(flags, params, chat_template="none" if chat is False else None, src_length=src_length)

    def start() -> RunRows:
        prompter = _Prompter(flags.load(), flags.folder(), chat, src_length)
        return lambda rows: _run(prompter, params, theirs.get("--batch_size"), theirs.get("--benchmark", False), rows)

    run_job(job, settings, start, _show, answer="output")


def _job(theirs: Mapping[str, Any], given: Mapping[str, Any]) -> Job:
    column = given.get("prompt_column", "src" if "--data_file" in theirs else None)
    kind = given.get("input_format")
    path = theirs.get("--data_file", given.get("input_file"))
    file = prompt_file(path, kind, column, given.get("input_encoding"), given.get("input_quoting"))
    prompts = given.get("prompts")
    if not file and not prompts:
        note(f"There is no --data_file, so the prompt is {_DEMO_PROMPT!r}.")
        prompts = [_DEMO_PROMPT] * theirs.get("--batch_size", 1)
    output = Path(theirs.get("--output_file", given.get("output", "output.json")))
    return plan_job([Row({"src": prompt, "tgt": ""}, prompt) for prompt in prompts or []], file, output)


def _for_mode(flags: EngineFlags, theirs: Mapping[str, Any]) -> EngineFlags:
    """Checks the mode and the weights against what the folder is, and chooses the device."""
    import_paddle_quietly()
    from paddle_infer.checkpoint.folder import is_export
    from paddle_infer.runtime.export.manifest import read_manifest

    flags = replace(flags, device=checked_device(theirs, flags.backend))  # Before the model is downloaded.
    folder, mode = flags.folder(), theirs.get("--mode")
    if not is_export(folder):
        if mode == "static":
            raise RequestError(
                f"--mode static runs a folder written by this export_model.py, and {flags.model} is not one. "
                "Export the checkpoint with it, or give --mode dynamic."
            )
        return flags
    if mode == "dynamic":
        raise RequestError(f"--mode dynamic runs a checkpoint, but {flags.model} is an export. Give --mode static.")
    card = read_manifest(folder).card
    flag = next((flag for flag in ("--quant_type", "--dtype") if flag in theirs), None)
    if flag == "--dtype" and card.weights.startswith("int"):
        note(f"--dtype has no effect: the export's weights are {card.weights}, and the rest is float32.")
        return replace(flags, weights="auto")
    if flag and flags.weights != card.weights:
        raise RequestError(
            f"{flag} {theirs[flag]} does not fit {flags.model}, whose weights are {card.weights}. Leave it out, or "
            "export the checkpoint again with it."
        )
    return flags


def _wants_template(value: str | None, flags: EngineFlags) -> bool | None:
    """None means that a template is used if the model has one."""
    if value is None or value.lower() == "none":
        return None if value is None else False
    folder = flags.folder().resolve()
    if value != flags.model and Path(value).resolve() not in (folder, folder / "chat_template.json"):
        raise RequestError(
            f"--chat_template {value} is not supported: only none, or the model's own. Save the template in the "
            "model's folder as chat_template.jinja."
        )
    return True


class _Prompter:
    """Makes a row's prompt as PaddleNLP does, but refuses where that would drop a part of it."""

    def __init__(self, engine: "Engine", folder: Path, chat: bool | None, src_length: int) -> None:
        from paddle_infer.processing.tokenizer import load_tokenizer

        self.engine = engine
        tokenizer = load_tokenizer(folder)
        self._tokenizer = tokenizer and tokenizer.within(engine.info.context_length)
        self._chat = bool(self._tokenizer and self._tokenizer.chat_template) if chat is None else chat
        self._src_length = src_length
        if self._chat:
            engine.chat_prompt([{"role": "user", "content": "?"}])  # A template that is missing or bad fails once.

    def __call__(self, row: Row) -> "PromptLike | RequestError":
        try:
            return RequestError(row.error) if row.error else self._prompt(row)
        except RequestError as refusal:
            return refusal

    def _prompt(self, row: Row) -> "PromptLike":
        turns = [row.prompt] if isinstance(row.prompt, str) else row.prompt
        if not turns or not all(isinstance(turn, str) and turn for turn in turns):
            return self._checked(row.prompt, len(row.prompt))  # Token ids, or something for the engine to refuse.
        if self._chat:
            prompt = self.engine.chat_prompt(_conversation(turns, row.fields.get("tgt")))
            return self._checked(prompt, 0 if prompt.token_ids is None else len(prompt.token_ids))
        if len(turns) > 1:
            raise RequestError(f"src has {len(turns)} turns, which need a chat template. Give one string instead.")
        return self._checked(turns[0], len(self._tokenizer.encode(turns[0])) if self._tokenizer else 0)

    def _checked(self, prompt: "PromptLike", tokens: int) -> "PromptLike":
        if tokens > self._src_length:
            raise RequestError(
                f"The prompt has {tokens} tokens, but --src_length is {self._src_length}. Raise it, or shorten the "
                "prompt; prompts are never cut."
            )
        return prompt


def _conversation(questions: list[str], answers: object) -> list["Message"]:
    """The answer to the last question is the target, which the model must not see."""
    earlier = answers[: len(questions) - 1] if isinstance(answers, list) else []
    if len(earlier) < len(questions) - 1:
        raise RequestError(f"src has {len(questions)} turns, so tgt must be a list with the answers between them.")
    contents = [*itertools.chain.from_iterable(zip(questions, earlier, strict=False)), questions[-1]]
    return [{"role": "assistant" if place % 2 else "user", "content": each} for place, each in enumerate(contents)]


def _run(
    prompter: _Prompter, params: SamplingParams, batch_size: int | None, benchmark: bool, rows: NumberedRows
) -> Iterator[tuple[Row, Written]]:
    started, tokens, remaining = time.perf_counter(), 0, iter(rows)
    for first in remaining:
        batch = itertools.chain([first], itertools.islice(remaining, batch_size and batch_size - 1))
        for row, outcome in outcomes(prompter.engine, ((number, row, prompter(row)) for number, row in batch), params):
            written = result_row(row.fields, outcome, answer="output")
            if not isinstance(outcome, str):
                tokens += sum(len(each.token_ids) for each in outcome.candidates or [outcome])
                del written["finish_reason"]  # PaddleNLP's rows have neither.
                if not needs_json(params) and not _is_ids(row.prompt):
                    written.pop("token_ids", None)
            yield row, written
    if benchmark:
        seconds = time.perf_counter() - started
        print(f"Generated {tokens} tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s.", file=sys.stderr)


def _is_ids(prompt: str | list[Any]) -> bool:
    return isinstance(prompt[0], int)


def _show(row: Row, written: Written) -> None:
    if "error" not in written:
        for title, value in (("Source", row.prompt), ("Target", written.get("tgt", "")), ("Output", written["output"])):
            print(f"{'*' * 11}{title}{'*' * 10}\n{value}", flush=True)
