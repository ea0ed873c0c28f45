"""predictor.py with PaddleNLP's flags."""

import sys
from collections.abc import Collection, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from paddle_infer.cli.flags import INPUT_FLAGS, SAMPLING_FLAGS, TEXT_ENGINE_FLAGS, WORKER_FLAGS
from paddle_infer.cli.paddlenlp.decoding import DEFAULT_SRC_LENGTH, sampling_params
from paddle_infer.cli.paddlenlp.model import (
    checked_device,
    model_settings,
    note,
    note_what_has_no_effect,
    refuse_overlaps,
)
from paddle_infer.cli.reports import exit_if_any_failed, report_prompt_error
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.job import Job
from paddle_infer.jobs.outputs.result_files import Record
from paddle_infer.jobs.tasks.predict import PredictTask
from paddle_infer.jobs.worklists.prompts import PromptWorklist
from paddle_infer.quantization import QUANTIZED_FORMATS

_DEMO_PROMPT = "Hello! Who are you?"


def predict(theirs: Mapping[str, Any], ours: Collection[str], given: Mapping[str, Any]) -> None:
    """`ours` are those of `generate`'s flags that were given too, and `given` is the parameters that they set."""
    if "--output_path" in theirs:
        raise RequestError("--output_path belongs to export_model.py. Give --output_file for the results.")
    for flag in ("--template", "--system", "--table", "--generation-config"):
        if flag in ours:
            raise RequestError(f"{flag} does not work beside PaddleNLP's flags. Use `paddle-infer generate`.")
    refuse_overlaps(theirs, ours, {"--data_file": "--input", "--output_file": "--output", "--chat_template": "--chat"})
    factory = TEXT_ENGINE_FLAGS.build(**TEXT_ENGINE_FLAGS.pick(given) | model_settings(theirs, ours))
    params = sampling_params(theirs, ours, SAMPLING_FLAGS.pick(given))
    workers = WORKER_FLAGS.build(**WORKER_FLAGS.pick(given))
    worklist = _worklist(theirs, given)
    factory = _for_mode(factory, theirs)
    chat = True if given.get("chat") else _wants_template(theirs.get("--chat_template"), factory)
    note_what_has_no_effect(theirs)
    src_length = theirs.get("--src_length", DEFAULT_SRC_LENGTH)
    task = PredictTask(params, factory, chat, src_length, theirs.get("--batch_size"))
    job = Job(task, factory, workers)
    with worklist.opened(job), closing(job.run(worklist)) as results:
        for row, record in results:
            if "error" in record:
                report_prompt_error(worklist, record)
            else:
                _show(row, record)
        if theirs.get("--benchmark") and job.throughput.tokens:
            tokens, seconds = job.throughput.tokens, job.throughput.seconds
            print(f"Generated {tokens} tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s.", file=sys.stderr)
    exit_if_any_failed(worklist.failed, worklist.done, worklist.output)


def _worklist(theirs: Mapping[str, Any], given: Mapping[str, Any]) -> PromptWorklist:
    column = given.get("prompt_column", "src" if "--data_file" in theirs else None)
    path = theirs.get("--data_file", given.get("input_file"))
    file = INPUT_FLAGS.build(**INPUT_FLAGS.pick(given) | {"input_file": path, "prompt_column": column})
    prompts = given.get("prompts")
    if not file and not prompts:
        note(f"There is no --data_file, so the prompt is {_DEMO_PROMPT!r}.")
        prompts = [_DEMO_PROMPT] * theirs.get("--batch_size", 1)
    output = Path(theirs.get("--output_file", given.get("output", "output.json")))
    return PromptWorklist([Row({"src": prompt, "tgt": ""}, prompt) for prompt in prompts or []], file, output)


def _for_mode(factory: EngineFactory, theirs: Mapping[str, Any]) -> EngineFactory:
    """Checks the mode and the weights against what the folder is, and chooses the device."""
    device = checked_device(theirs, factory.options.backend)  # Before the model is downloaded.
    from paddle_infer.checkpoint.folder import is_export
    from paddle_infer.runtime.export.manifest import read_manifest

    factory = factory.with_options(device=device)
    folder, mode = factory.source().path, theirs.get("--mode")
    if not is_export(folder):
        if mode == "static":
            raise RequestError(
                f"--mode static runs a folder written by this export_model.py, and {factory.model} is not one. "
                "Export the checkpoint with it, or give --mode dynamic."
            )
        return factory
    if mode == "dynamic":
        raise RequestError(f"--mode dynamic runs a checkpoint, but {factory.model} is an export. Give --mode static.")
    card = read_manifest(folder).card
    flag = next((flag for flag in ("--quant_type", "--dtype") if flag in theirs), None)
    if flag == "--dtype" and card.weights in QUANTIZED_FORMATS:
        note(f"--dtype has no effect: the export's weights are {card.weights}, and the rest is float32.")
        return factory.with_options(weights="auto")
    if flag and factory.options.weights != card.weights:
        raise RequestError(
            f"{flag} {theirs[flag]} does not fit {factory.model}, whose weights are {card.weights}. Leave it out, or "
            "export the checkpoint again with it."
        )
    return factory


def _wants_template(value: str | None, factory: EngineFactory) -> bool | None:
    """None means that a template is used if the model has one."""
    if value is None or value.lower() == "none":
        return None if value is None else False
    folder = factory.source().tokenizer_path.resolve()
    if value != factory.model and Path(value).resolve() not in (folder, folder / "chat_template.json"):
        raise RequestError(
            f"--chat_template {value} is not supported: only none, or the model's own. Save the template in the "
            "model's folder as chat_template.jinja."
        )
    return True


def _show(row: Row, record: Record) -> None:
    for title, value in (("Source", row.prompt), ("Target", record.get("tgt", "")), ("Output", record["output"])):
        print(f"{'*' * 11}{title}{'*' * 10}\n{value}", flush=True)
