"""Opens a GGUF file as a checkpoint."""

from pathlib import Path

from paddle_infer.checkpoint.gguf.architectures import ARCHITECTURES
from paddle_infer.checkpoint.gguf.config import ROTARY_TENSORS, config_values
from paddle_infer.checkpoint.gguf.files import gguf_parts
from paddle_infer.checkpoint.gguf.header import Header, read_header
from paddle_infer.checkpoint.gguf.tensors import GgufTensors, check_types
from paddle_infer.checkpoint.gguf.vocabulary import special_ids
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.errors import CheckpointError


def read_gguf(file: Path) -> tuple[Settings, Tensors, Settings]:
    """The config, the tensors and the settings for generation."""
    header, label = _read_parts(file), f"{file.name}: "
    metadata = Settings(header.metadata, label)
    if metadata.values.get("general.type") in ("adapter", "mmproj", "clip-vision", "imatrix"):
        metadata.refuse("general.type", "model: give the file of the language model itself")
    architecture = metadata.choice("general.architecture", None, ARCHITECTURES)
    check_types(header.tensors)
    prefix = metadata.values["general.architecture"] + "."
    own = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
    config = Settings(config_values(architecture, Settings(own, label + prefix), header.tensors), label)
    weights = {name: info for name, info in header.tensors.items() if name not in ROTARY_TENSORS}
    return config, GgufTensors(weights, architecture, config), Settings(special_ids(header.metadata), label)


def _read_parts(file: Path) -> Header:
    """Of a model that is split, the first part has the metadata, and each part some of the tensors."""
    files = gguf_parts(file)
    first = read_header(files[0])
    count = first.metadata.get("split.count") or 1
    if count != len(files):
        raise CheckpointError(
            f"{files[0]} says that its model is in {count} file(s), but its name says {len(files)}. Keep the parts "
            "of a split model in one folder, under their own names, such as model-00001-of-00003.gguf."
        )
    tensors = dict(first.tensors)
    for index, part in enumerate(files[1:], 1):
        header = read_header(part)
        place = header.metadata.get("split.no"), header.metadata.get("split.count")
        if place != (index, count) or header.tensors.keys() & tensors.keys():
            raise CheckpointError(f"{part} is not part {index + 1} of {files[0].name}. Download all the parts again.")
        tensors |= header.tensors
    return Header(first.metadata, tensors)
