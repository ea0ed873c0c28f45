"""Reads what sentence-transformers does around a model: pooling, later modules, prompts and the length limit."""

import os
from pathlib import Path

import paddle

from paddle_infer.card import POOLING_MODES, EmbeddingCard, NamedPrompt
from paddle_infer.checkpoint.folder import check_file
from paddle_infer.checkpoint.modules import (
    MODEL_SETTINGS_FILE,
    MODULES_FILE,
    TRANSFORMER_SETTINGS_FILES,
    Module,
    list_modules,
)
from paddle_infer.checkpoint.remap import module as module_rules
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.errors import CheckpointError
from paddle_infer.files import read_json
from paddle_infer.layers.fused import fused_layers
from paddle_infer.layers.loading import load_layers
from paddle_infer.models.encoders.pooling import ACTIVATIONS, Dense, DenseSpec, Normalize, Truncate
from paddle_infer.ops.backend import Backend

# Before `pooling_mode`, each mode had a flag. Their results lie side by side in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Options of the Transformer module that would change the tokens or the model.
_OVERRIDES = (
    *(f"{part}_{kind}" for part in ("model", "tokenizer", "processor", "config") for kind in ("args", "kwargs")),
    *("processing_kwargs", "tokenizer_name_or_path", "query_length", "document_length", "query_expansion"),
)


class Pipeline:
    """The sentence-transformers files of a folder. Where there are none, that library's defaults hold."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self.modules = folder, list_modules(folder)
        self._check_order()
        # Without modules.json, sentence-transformers reads neither file.
        self._model = self._settings(MODEL_SETTINGS_FILE) if self.modules else Settings({})
        found = (self._settings(name) for name in TRANSFORMER_SETTINGS_FILES if self.modules)
        self._transformer = next((each for each in found if each.values), Settings({}))
        self._transformer.forbid(*_OVERRIDES)
        if "message" in self._transformer.section("modality_config").values:
            self._transformer.refuse("modality_config", "for plain text, with no chat template")

    @property
    def pools(self) -> bool:
        return len(self.modules) > 1

    @property
    def lower_case(self) -> bool:
        return self._transformer.flag("do_lower_case", False)

    def length_limit(self, context_length: int) -> int:
        """Never more than the model has positions for."""
        if "max_seq_length" in self._transformer.values:
            return min(context_length, self._transformer.size("max_seq_length", highest=2**128))
        # Transformers saves 1e30 for a tokenizer that has no limit.
        stated = self._settings("tokenizer_config.json").number("model_max_length", context_length, 1, float("inf"))
        return int(min(context_length, stated))

    def embedder(self, width: int, backend: Backend) -> tuple[EmbeddingCard, list[paddle.nn.Layer]]:
        """The card, and the layers that follow pooling, loaded."""
        if self.modules and not self.pools:
            raise CheckpointError(f"{MODULES_FILE} has no Pooling module, so the model gives no vector for a text.")
        self._model.choice("model_type", "SentenceTransformer", {"SentenceTransformer": None})
        pooling = self._module_settings(self.modules[1], is_needed=True) if self.modules else Settings({})
        modes = _read_modes(pooling)
        width, head = width * len(modes), list[paddle.nn.Layer]()
        for module in self.modules[2:]:
            settings = self._module_settings(module, is_needed=module.kind == "Dense")
            for key in ("module_input_name", "module_output_name"):
                settings.choice(key, "sentence_embedding", {"sentence_embedding": None})
            head.append(self._load_dense(module, settings, width, backend) if module.kind == "Dense" else Normalize())
            width = head[-1].spec.outputs if module.kind == "Dense" else width
        if (kept := self._model.size("truncate_dim", width)) < width:
            head, width = [*head, Truncate(kept)], kept
        normalized = bool(head) and isinstance(head[-1], Normalize)
        include_prompt = pooling.flag("include_prompt", True)
        return EmbeddingCard(width, modes, normalized, *self._prompts(), include_prompt, self.lower_case), head

    def score_activation(self, config: Settings) -> str:
        """A cross-encoder's, from the newest of the three places that releases have saved it in."""
        self._model.forbid("default_prompt_name")
        places = [
            (self._model, "activation_fn"),
            (config.section("sentence_transformers"), "activation_fn"),
            (config, "sbert_ce_default_activation_function"),
        ]
        settings, key = next((place for place in places if place[1] in place[0].values), places[0])
        return _read_activation(settings, key, "Sigmoid", ("Identity", "Sigmoid"))

    def _check_order(self) -> None:
        for index, module in enumerate(self.modules):
            if module.kind not in (("Transformer",), ("Pooling",), ("Dense", "Normalize"))[min(index, 2)]:
                raise CheckpointError(
                    f"{MODULES_FILE} has {module.kind} as module {index}, which is not supported. The modules must "
                    "be Transformer, then Pooling, then any of Dense and Normalize."
                )
        if self.modules and self.modules[0].path:
            raise CheckpointError(
                f"{MODULES_FILE} keeps the Transformer module in {self.modules[0].path}, as early releases of "
                "sentence-transformers did. Load the model with a current one, and save it again."
            )

    def _settings(self, name: str, is_needed: bool = False) -> Settings:
        if self._folder is None:
            return Settings({})
        check_file(path := self._folder / name)
        return Settings(read_json(path) if is_needed or os.path.exists(path) else {}, f"{name}: ")

    def _module_settings(self, module: Module, is_needed: bool) -> Settings:
        if is_needed and not module.path:
            raise CheckpointError(f"{MODULES_FILE} gives {module.kind} no folder. Save the model again.")
        return self._settings(f"{module.path}/config.json", is_needed) if module.path else Settings({})

    def _load_dense(self, module: Module, settings: Settings, width: int, backend: Backend) -> Dense:
        assert self._folder is not None
        if settings.size("in_features") != width:
            settings.refuse("in_features", f"{width}, which the module before it gives")
        activation = _read_activation(settings, "activation_function", "Tanh", tuple(ACTIVATIONS))
        spec = DenseSpec(width, settings.size("out_features"), activation, settings.flag("use_residual", False))
        dense, rules = Dense(spec, backend), module_rules("linear.matrix", "linear", bias=settings.flag("bias", True))
        if dense.residual is not None:
            rules += module_rules("residual.matrix", "residual", bias=False)
        load_layers(fused_layers(dense), Tensors(self._folder / module.path), rules, ignored="")
        return dense

    def _prompts(self) -> tuple[tuple[NamedPrompt, ...], str | None]:
        prompts = self._model.section("prompts")
        for name, text in prompts.values.items():
            if not isinstance(text, str) or (name + text).encode(errors="ignore").decode() != name + text:
                prompts.refuse(name, "a text")
        default = None
        if "default_prompt_name" in self._model.values:
            default = self._model.choice("default_prompt_name", None, {name: name for name in prompts.values})
        return tuple(NamedPrompt(*prompt) for prompt in prompts.values.items()), default


def _read_modes(pooling: Settings) -> tuple[str, ...]:
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if pooling.flag(flag, False)]
    modes = pooling.values.get("pooling_mode", flagged or "mean")
    modes = modes if isinstance(modes, list) else [modes]
    if not 0 < len(modes) <= len(POOLING_MODES) or not all(mode in POOLING_MODES for mode in modes):
        pooling.refuse("pooling_mode", f"one or several of {', '.join(POOLING_MODES)}")
    return tuple(modes)


def _read_activation(settings: Settings, key: str, default: str, choices: tuple[str, ...]) -> str:
    """It is saved as the import path of a class of PyTorch's. Nothing is imported."""
    path = str(settings.values.get(key, f"torch.nn.{default}"))
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in choices:
        settings.refuse(key, f"one of torch.nn's {', '.join(choices)}")
    return name
