"""What decides a run's results, so that a later run can tell whether it may continue them."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from paddle_infer.engine.factory import EngineFactory
from paddle_infer.generation.params import SamplingParams
from paddle_infer.jobs.outputs.checksums import adapter_checksum, model_checksums, sampled_checksum
from paddle_infer.options import EngineOptions

Settings = dict[str, Any]

_PART_NAMES = {
    "config": "config or EOS ids",
    "template": "chat template",
    "tokenizer": "tokenizer or its chat template",
    "modules": "pooling or dense modules",
    "programs": "exported programs",
}


def run_settings(factory: EngineFactory, task_settings: Settings) -> Settings:
    """Leaves out what is at its default, so that a new flag does not outdate earlier rows."""
    source = factory.source()
    folder = source.path
    return {
        "model": f"{Path(os.path.abspath(factory.model)).name}@{sampled_checksum(folder)}",
        **answer_settings(factory.options),
        **({"calibration": name} if (name := factory.options.calibration_name) else {}),  # In place of the text.
        **({"adapter": f"files {adapter_checksum(source.adapter)}"} if source.adapter else {}),  # Under any name.
        **{name: value for name, value in task_settings.items() if value is not None},
        "checksums": model_checksums(folder),
    }


def answer_settings(values: EngineOptions | SamplingParams) -> Settings:
    """The fields that change answers and are not at their defaults."""
    return {
        field.name: value
        for field in fields(values)
        if field.metadata["changes_answers"] and (value := getattr(values, field.name)) != field.default
    }


def lacks_checksums(theirs: Settings, ours: Settings) -> bool:
    """The first release's rows do. Their model is known only by its name and `sampled_checksum`."""
    return "checksums" in ours and not isinstance(theirs.get("checksums"), dict)


def difference(theirs: Settings, ours: Settings) -> str | None:
    """How an earlier row's settings differ from this run's, as words to follow "written with"."""
    if theirs == ours:
        return None
    ignored = ["checksums"]
    if theirs.get("revision") != ours.get("revision"):  # First, as it is why the files differ.
        return f"{_as_flags(theirs, ['revision'])}, but this run has {_as_flags(ours, ['revision'])}"
    if "checksums" in ours and not lacks_checksums(theirs, ours):
        ignored.append("model")  # The same files are the same model, under any name.
        if parts := _differing(theirs["checksums"], ours["checksums"]):
            names = "; ".join(_PART_NAMES.get(part, part) for part in parts)
            return f"a --model whose files differ from this run's ({names})"
    if flags := [name for name in _differing(theirs, ours) if name not in ignored]:
        return f"{_as_flags(theirs, flags)}, but this run has {_as_flags(ours, flags)}"
    return None


def _differing(theirs: Settings, ours: Settings) -> list[str]:
    return [name for name in theirs | ours if theirs.get(name) != ours.get(name)]


def _as_flags(settings: Settings, names: list[str]) -> str:
    flags = {name: f"--{name.replace('_', '-')}" for name in names}
    return " and ".join(
        f"{flag} {settings[name]!r}" if name in settings else f"the default {flag}" for name, flag in flags.items()
    )
