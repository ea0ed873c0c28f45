"""Reads the config of a LoRA adapter, as PEFT or PaddleNLP writes it."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path

from paddle_infer.checkpoint.folder import MERGE_ADAPTER, PADDLE_ADAPTER_CONFIG, PEFT_CONFIG
from paddle_infer.checkpoint.settings import LARGEST, Settings
from paddle_infer.errors import CheckpointError
from paddle_infer.files import read_json

# Any other option that is set is refused, since both libraries keep adding variants that change the arithmetic.
_SHARED_OPTIONS = {"r", "lora_alpha", "lora_dropout", "target_modules", "base_model_name_or_path"}
_PEFT_OPTIONS = _SHARED_OPTIONS | {
    *("peft_type", "task_type", "revision", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora", "lora_bias"),
    *("modules_to_save", "ensure_weight_tying", "init_lora_weights", "layers_to_transform", "exclude_modules"),
    # The tensors, and the base's family, tell what these did.
    *("bias", "fan_in_fan_out", "layers_pattern", "modules_to_tie", "target_modules_to_tie"),
    # These matter only to training, or only beside an option that is refused.
    *("inference_mode", "auto_mapping", "peft_version", "runtime_config", "eva_config", "megatron_core"),
    *("qalora_group_size", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
}
_PADDLE_OPTIONS = _SHARED_OPTIONS | {
    *("rslora", "tensor_parallel_degree", "scaling", "trainable_modules", "trainable_bias", "merge_weights"),
    *("dtype", "head_dim", "lora_plus_scale", "use_quick_lora", "lorapro"),
}
# The others, such as PiSSA, OLoRA and LoftQ, also change the base's weights before training.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
_TASKS_WITH_ANOTHER_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


class LoraConfig(ABC):
    """A module is named as in the library that trained it, such as `model.layers.0.self_attn.q_proj`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = Settings(read_json(path), f"{path}: ")

    @property
    def base(self) -> str | None:
        return self._text("base_model_name_or_path")

    @property
    def base_revision(self) -> str | None:
        return self._text("revision")

    @abstractmethod
    def rank_and_scale(self, module: str) -> tuple[int, float]: ...

    @abstractmethod
    def surely_targets(self, module: str) -> bool: ...

    def _text(self, key: str) -> str | None:
        value = self.settings.values.get(key, "")
        if not isinstance(value, str) or not value.isprintable():
            self.settings.refuse(key, "a name or a path")
        return value or None

    def _names(self, key: str) -> list[str]:
        value = self.settings.values.get(key, [])
        names = [value] if isinstance(value, str) else value
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            self.settings.refuse(key, "a list of modules")
        return names

    def _matches(self, key: str, pattern: str, module: str) -> bool:
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error as error:
            self.settings.refuse(key, f"made of valid regular expressions ({error.msg})")

    def _refuse_others(self, known: Collection[str], remedy: str) -> None:
        for key, value in self.settings.values.items():
            if value and key not in known:
                raise CheckpointError(
                    f"{self.settings.label(key)} is set, and that option is not implemented. {remedy}. "
                    "If the option matters only to training, take it out of the file."
                )


class PeftConfig(LoraConfig):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        settings = self.settings
        if (kind := settings.values.get("peft_type")) != "LORA":
            raise CheckpointError(
                f"{settings.label('peft_type')} is {kind!r}, and only LORA is implemented. {MERGE_ADAPTER}."
            )
        if settings.values.get("task_type") in _TASKS_WITH_ANOTHER_HEAD:
            settings.refuse("task_type", "CAUSAL_LM, as the engine runs no other head")
        if (start := settings.values.get("init_lora_weights", True)) not in _PLAIN_INITIALISATIONS:
            raise CheckpointError(
                f"{settings.label('init_lora_weights')} is {start!r}, so the adapter was trained on changed weights of "
                "its base. Save it as a plain LoRA, with PEFT's `path_initial_model_for_weight_conversion`, or merge "
                "it with `merge_and_unload()`."
            )
        self._refuse_others(_PEFT_OPTIONS, MERGE_ADAPTER)
        self.uses_dora = settings.flag("use_dora", False)
        self.has_lora_bias = settings.flag("lora_bias", False)
        self.keeps_tied = settings.flag("ensure_weight_tying", False)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        settings, key = self._setting_for(module, "rank_pattern", "r")
        rank = settings.size(key, 8)
        settings, key = self._setting_for(module, "alpha_pattern", "lora_alpha")
        alpha = settings.number(key, 8, lowest=-LARGEST)
        return rank, alpha / (math.sqrt(rank) if self.settings.flag("use_rslora", False) else rank)

    def surely_targets(self, module: str) -> bool:
        values = self.settings.values
        if values.get("layers_to_transform") not in (None, []) or values.get("exclude_modules"):
            return False
        if isinstance(pattern := values.get("target_modules"), str):
            return self._matches("target_modules", pattern, module)
        return any(f".{module}".endswith(f".{name}") for name in self._names("target_modules"))

    def trains_a_copy(self, tensor: str) -> bool:
        """Whether `modules_to_save` covers it. The copy is not tied to what the original was."""
        return any(f"{name}." in tensor for name in self._names("modules_to_save"))

    def _setting_for(self, module: str, patterns: str, usual: str) -> tuple[Settings, str]:
        """The first pattern that matches the end of the name wins."""
        section = self.settings.section(patterns)
        matching = (key for key in section.values if self._matches(patterns, rf"(.*\.)?({key})", module))
        return next(((section, key) for key in matching), (self.settings, usual))


class PaddleLoraConfig(LoraConfig):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if self.settings.number("tensor_parallel_degree", 1, lowest=-1) > 1:
            self.settings.refuse("tensor_parallel_degree", "1: save the adapter with merge_tensor_parallel=True")
        self._refuse_others(_PADDLE_OPTIONS, "Merge the adapter with PaddleNLP, and save it into an empty folder")

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank, alpha = self.settings.size("r", 8), self.settings.number("lora_alpha", 8, lowest=-LARGEST)
        return rank, alpha / (math.sqrt(rank) if self.settings.flag("rslora", False) else rank)

    def surely_targets(self, module: str) -> bool:
        return any(self._matches("target_modules", pattern, module) for pattern in self._names("target_modules"))


def read_lora_config(folder: Path) -> LoraConfig:
    if (folder / PEFT_CONFIG).exists():
        return PeftConfig(folder / PEFT_CONFIG)
    if (folder / PADDLE_ADAPTER_CONFIG).exists():
        return PaddleLoraConfig(folder / PADDLE_ADAPTER_CONFIG)
    raise CheckpointError(
        f"{folder} is not an adapter: it has neither {PEFT_CONFIG} nor {PADDLE_ADAPTER_CONFIG}. "
        "Give the folder that the adapter's `save_pretrained` wrote."
    )
