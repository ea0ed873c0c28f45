"""Finds a model's files and its adapter's, without downloading weights that could not be loaded."""

import os
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from paddle_infer.checkpoint.contents import Checkpoint, read_checkpoint, read_config
from paddle_infer.checkpoint.folder import VOCABULARY_FILES, is_adapter, is_export
from paddle_infer.checkpoint.lora_config import read_lora_config
from paddle_infer.checkpoint.quantized.tensors import read_method
from paddle_infer.checkpoint.source import Name, base_of, find_adapter, find_folder, is_hub_name, is_same_place
from paddle_infer.errors import CheckpointError, RequestError
from paddle_infer.files import PROCESSOR_FILES, TOKENIZER_FILES
from paddle_infer.models.adapted import with_adapter
from paddle_infer.models.loader import find_family
from paddle_infer.options import EngineOptions
from paddle_infer.specs import WeightFormat, checked_format

# Words by which the name of a mirror or of a quantised copy differs from the model's.
_COPY_WORDS = re.compile(r"meta|hf|unsloth|bnb|gptq|awq|gguf|quantized|\d+bits?|(int|fp|bf)\d+|w\da\d+|g\d+")


@dataclass(frozen=True)
class ModelSource:
    """A model's local files. It can be sent to a rank."""

    path: Path  # A checkpoint's folder, an export's, or a GGUF file.
    adapter: Path | None = None
    weight_format: WeightFormat | None = None  # What the adapter is to be merged into. None stands for auto.

    @property
    def exported(self) -> bool:
        return is_export(self.path)

    @property
    def tokenizer_path(self) -> Path:
        return self._adapter_if_it_has(VOCABULARY_FILES)

    @property
    def processor_path(self) -> Path:
        return self._adapter_if_it_has(PROCESSOR_FILES)

    def absolute(self) -> "ModelSource":
        return replace(self, path=self.path.absolute(), adapter=self.adapter and self.adapter.absolute())

    def read_checkpoint(self) -> Checkpoint:
        checkpoint = read_checkpoint(self.path)
        return with_adapter(checkpoint, self.adapter, self.weight_format) if self.adapter else checkpoint

    def _adapter_if_it_has(self, names: tuple[str, ...]) -> Path:
        return self.adapter if self.adapter and any((self.adapter / name).exists() for name in names) else self.path


def find_model(model: Name, options: EngineOptions | None = None) -> ModelSource:
    """Of the options, `revision`, `adapter` and `weights` count."""
    options = options or EngineOptions()
    if options.adapter is None:
        path = find_folder(model, _check_family, options.revision)
        if not is_adapter(path):
            return ModelSource(path)
        path, adapter = _find_base(path), path
    elif is_same_place(model, options.adapter):
        path = adapter = find_folder(model, _check_family, options.revision, with_adapter=True)
        if is_adapter(path):
            path = _find_base(adapter)
    else:
        adapter = find_adapter(options.adapter)
        _check_is_named_base(model, read_lora_config(adapter).base)
        path = find_folder(model, _check_family, options.revision)
    if is_adapter(path):
        raise RequestError(f"{path} is an adapter too, and only one can be applied. Give its base as the model.")
    if is_export(path):
        raise RequestError(
            f"{path} is an export, whose weights are packed already, so it cannot take an adapter. "
            "Export its checkpoint again, with the adapter."
        )
    source = ModelSource(path, adapter, checked_format(options.weights))
    if source.tokenizer_path != adapter and (unused := [it for it in TOKENIZER_FILES if (adapter / it).exists()]):
        warnings.warn(
            f"The adapter in {adapter} has {', '.join(unused)} but no vocabulary, so the base model's tokenizer and "
            "chat template are used. To use its own, save the whole tokenizer into its folder.",
            stacklevel=2,
        )
    return source


def _find_base(adapter: Path) -> Path:
    base, revision = base_of(adapter)
    try:
        return find_folder(base, _check_family, revision)
    except CheckpointError as error:
        raise CheckpointError(
            f"The adapter in {adapter} is for the base model {os.fspath(base)!r}. {error} "
            "To use a copy that is elsewhere, give it as the model, and this folder as the adapter."
        ) from error


def _check_is_named_base(model: Name, base: str | None) -> None:
    """A model and its instruction-tuned sibling have the same shapes, so only their names can tell."""
    if base and "/" in base and is_hub_name(base) and is_hub_name(model) and _words(str(model)) != _words(base):
        raise RequestError(
            f"The adapter was trained on {base!r}, but the model is {model!r}. Give that base, or give the adapter "
            "alone as the model. To apply it to this model all the same, download the model and give its folder."
        )


def _words(name: str) -> list[str]:
    repository = name.partition(":")[0].split("/")[:2][-1]
    return [word for word in re.split(r"[-_.]", repository.lower()) if not _COPY_WORDS.fullmatch(word)]


def _check_family(folder: Path) -> None:
    config = read_config(folder)
    if config.values.get("model_type"):  # PaddleNLP's older configs have none, and their weights help to tell.
        find_family(config)
    read_method(config)
