"""Reads a LoRA adapter's tensors, and gives them the names and layouts that Transformers has."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.checkpoint.folder import adapter_files
from paddle_infer.checkpoint.lora_config import LoraConfig, PeftConfig, read_lora_config
from paddle_infer.checkpoint.paddlenlp import translated_tensors
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import TensorEntry, Tensors, open_weight_file
from paddle_infer.checkpoint.weight_files import PADDLE_FILE, SAFETENSORS_FILE, TORCH_FILE
from paddle_infer.checkpoint.wrappers import without_wrappers
from paddle_infer.errors import TensorError

_KINDS = {".bin": TORCH_FILE, ".pdparams": PADDLE_FILE}
# A state dict that was saved by hand still has the adapter's name, `default`, in its keys.
_LORA_KEY = re.compile(
    r"(?P<module>.+)\.lora_(embedding_)?(?P<role>A|B|magnitude_vector)(\.default)?(\.weight|(?P<bias>\.bias))?"
)
_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_ORIGINAL = ".original_module."
_SAVE_AGAIN = "Save the adapter again into an empty folder."


@dataclass(frozen=True)
class Stored:
    """A tensor that is yet to be read."""

    tensors: Tensors
    key: str
    transposed: bool = False

    @property
    def entry(self) -> TensorEntry:
        return self.tensors.entries[self.key]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape[::-1] if self.transposed else self.entry.shape

    def read(self) -> Array:
        """As float32."""
        values = self.tensors.read(self.key).astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise TensorError(
                f"The tensor {self.entry.stored_key} in {self.entry.file} has non-finite values (NaN or infinity). "
                "Use an undamaged copy, or one from before the training diverged."
            )
        return values.T if self.transposed else values


@dataclass(frozen=True)
class Update:
    """Adds `scale * up @ down` to a matrix, or `scale * up` to a bias."""

    module: str  # As the adapter's config names it.
    scale: float
    up: Stored  # [outputs, rank]
    down: Stored | None  # [rank, inputs]
    magnitude: Stored | None = None  # With DoRA, the norm that each output's weights are then given.

    def fits(self, shape: tuple[int, ...]) -> bool:
        """`shape` has the outputs first."""
        return shape == (self.up.shape[0], *(self.down.shape[1:] if self.down else ()))

    def apply(self, weights: Array) -> None:
        """Changes float32 weights in place. They have the outputs first."""
        up = self.up.read() * np.float32(self.scale)
        if self.down is None:
            weights += up
            return
        down = self.down.read()
        weights += (up.reshape(len(up), -1) @ down.reshape(len(down), -1)).reshape(weights.shape)
        if self.magnitude:
            norms = np.sqrt(np.square(weights).reshape(len(up), -1).sum(axis=1, dtype=np.float64))
            factors = self.magnitude.read().ravel() / np.where(norms > 0, norms, 1)
            weights *= factors.astype(np.float32).reshape(-1, *[1] * (weights.ndim - 1))


@dataclass(frozen=True)
class Adapter:
    """Each table is by the name of the base's tensor."""

    config: LoraConfig
    updates: dict[str, Update] = field(default_factory=dict)
    overwritten: dict[str, Stored] = field(default_factory=dict)  # New values, which a tied tensor shares.
    copies: dict[str, Stored] = field(default_factory=dict)  # New values, which a tied tensor does not share.


class _AdapterFiles(Tensors):
    def __init__(self, folder: Path) -> None:
        self.entries, self._stored = {}, {}
        for file in adapter_files(folder):
            tensors, _ = open_weight_file(file, _KINDS.get(file.suffix, SAFETENSORS_FILE))
            self.entries |= {key: TensorEntry(file, key, it.shape, it.dtype) for key, it in tensors.items()}
            self._stored |= tensors
        if not self.entries:
            raise TensorError(f"The adapter in {folder} has no tensors. {_SAVE_AGAIN}")
        for key in self.entries:
            self.check_is_float(key)


def read_adapter(folder: Path, base_config: Settings) -> Adapter:
    """It reads only the files' structure. `base_config` is in Transformers' spelling."""
    config, files = read_lora_config(folder), _AdapterFiles(folder)
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    whole: list[tuple[str, Stored]] = []
    for key in files.entries:
        if match := _LORA_KEY.fullmatch(name := without_wrappers(key)):
            role = match["role"] + (match["bias"] or "")
            if role in modules[match["module"]]:
                raise TensorError(f"The adapter has {key} under two spellings. {_SAVE_AGAIN}")
            modules[match["module"]][role] = Stored(files, key)
        else:
            whole.append((name, Stored(files, key)))

    adapter = Adapter(config)
    if isinstance(config, PeftConfig):
        for module, parts in modules.items():
            adapter.updates.update(_peft_updates(config, module, parts))
        for name, stored in whole:
            is_copy = _ORIGINAL not in name and (_COPY.search(name) or config.trains_a_copy(name))
            (adapter.copies if is_copy else adapter.overwritten)[_COPY.sub("", name).replace(_ORIGINAL, ".")] = stored
    else:
        for module, parts in modules.items():
            adapter.updates.update(_paddle_updates(config, module, parts, base_config))
        for name, stored in whole:
            adapter.overwritten.update(_translated(name, stored, base_config))
    return adapter


def _peft_updates(config: PeftConfig, module: str, parts: Mapping[str, Stored]) -> Iterator[tuple[str, Update]]:
    is_embedding = any(".lora_embedding_" in part.key for part in parts.values())  # Which takes no bias.
    has_bias = config.has_lora_bias and not is_embedding
    _check_roles(module, parts, {"A", "B", *["magnitude_vector"] * config.uses_dora, *["B.bias"] * has_bias})
    update = _update(config, module, parts["B"], parts["A"], parts.get("magnitude_vector"))
    yield f"{module}.weight", update
    if has_bias:
        yield f"{module}.bias", Update(module, update.scale, _checked_vector(parts["B.bias"], update.up), None)


def _paddle_updates(
    config: LoraConfig, module: str, parts: Mapping[str, Stored], base_config: Settings
) -> Iterator[tuple[str, Update]]:
    """B has the outputs of its module's matrix, so it is renamed, split and transposed as that would be."""
    _check_roles(module, parts, {"A", "B"})
    down = Stored(parts["A"].tensors, parts["A"].key, transposed=True)
    for name, up in _translated(f"{module}.weight", parts["B"], base_config):
        yield name, _update(config, module, up, down)


def _translated(name: str, stored: Stored, base_config: Settings) -> Iterator[tuple[str, Stored]]:
    alone = copy.copy(stored.tensors)
    alone.entries = {name: stored.entry}
    translated = translated_tensors(alone, base_config)
    return ((key, Stored(translated, key)) for key in translated.entries)


def _update(config: LoraConfig, module: str, up: Stored, down: Stored, magnitude: Stored | None = None) -> Update:
    rank, scale = config.rank_and_scale(module)
    # A convolution's B has trailing ones.
    if len(up.shape) < 2 or (up.shape[1], prod(up.shape[2:]), down.shape[:1]) != (rank, 1, (rank,)):
        raise TensorError(
            f"{config.path} gives {module} the rank {rank}, but its tensors have the shapes {list(down.shape)} and "
            f"{list(up.shape)}. Check that the config and the tensors are of the same adapter."
        )
    return Update(module, scale, up, down, magnitude and _checked_vector(magnitude, up))


def _checked_vector(vector: Stored, up: Stored) -> Stored:
    if not vector.shape or prod(vector.shape) != up.shape[0]:
        raise TensorError(
            f"The adapter's {vector.key} has shape {list(vector.shape)}, but its module has {up.shape[0]} outputs. "
            f"{_SAVE_AGAIN}"
        )
    return vector


def _check_roles(module: str, parts: Mapping[str, Stored], expected: set[str]) -> None:
    for fault, roles in (("lacks", expected - parts.keys()), ("does not expect", parts.keys() - expected)):
        if roles:
            raise TensorError(
                f"The adapter {fault} {module}.lora_{min(roles)}, going by its config. "
                "Check that the config and the tensors are of the same adapter."
            )
