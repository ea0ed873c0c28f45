"""The public causal language model."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import paddle
from paddle import Tensor
from paddle.jit.sot.utils import no_eval_frame

from paddle_infer.checkpoint.contents import Checkpoint
from paddle_infer.checkpoint.paddlenlp import is_paddlenlp_object
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import ArrayTensors
from paddle_infer.engine.budget import new_scheduler
from paddle_infer.engine.engine import Engine, ParamsLike
from paddle_infer.errors import CheckpointError, RequestError
from paddle_infer.machine import checked_threads
from paddle_infer.models.encoders.bert import ENCODERS
from paddle_infer.models.loader import find_family
from paddle_infer.models.source import find_model
from paddle_infer.nn.generation import Generated, generate_padded
from paddle_infer.nn.padded_batch import check_one_input, checked_batch
from paddle_infer.nn.padded_step import padded_logits
from paddle_infer.nn.state import FUSED_PREFIX, copy_state, fused_name, is_fused, same_layout
from paddle_infer.ops.backend import computing_on
from paddle_infer.ops.selection import select_backend, select_place
from paddle_infer.ops.transfers import to_device
from paddle_infer.options import EngineOptions
from paddle_infer.processing.tokenizer import Tokenizer, load_tokenizer
from paddle_infer.runtime.dynamic import DynamicRunner
from paddle_infer.runtime.export.writing import export_model
from paddle_infer.specs import checked_format
from paddle_infer.validation import check_flag, check_integer


class FusedCausalLM(paddle.nn.Layer):
    """A text model of any family, for inference on padded batches. See docs/reference/layers.md."""

    def __init__(
        self,
        config: Any,
        weights: str = "auto",
        backend: str = "auto",
        threads: int | None = None,
        *,
        device: str = "auto",
    ) -> None:
        """`config` is config.json's content, or has a `to_dict`. Give the layer weights with `set_state_dict`."""
        super().__init__()
        self._weight_format = checked_format(weights)
        self._threads = checked_threads(threads)
        self._config = _as_settings(config)
        if "model_type" in self._config.values:  # PaddleNLP's older configs name only a class.
            find_family(self._config)
            if self._config.values["model_type"] in ENCODERS:
                self._config.refuse("model_type", "a decoder's: an encoder embeds or reranks, with Engine")
        self._backend = select_backend(backend, device)
        self._generation = Settings({})
        self._tokenizer: Tokenizer | None = None
        self._runner: DynamicRunner | None = None
        self._engine: Engine | None = None
        self._is_traced = False
        self.eval()

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        weights: str = "auto",
        backend: str = "auto",
        threads: int | None = None,
        *,
        device: str = "auto",
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
    ) -> "FusedCausalLM":
        """Loads a Hugging Face name or a checkpoint folder."""
        select_place(backend, device)  # Before anything is downloaded.
        found = find_model(source, EngineOptions(weights, revision=revision, adapter=adapter))
        if found.exported:
            raise CheckpointError(
                f"{found.path} is an export, which is a program rather than a layer. Give its checkpoint, "
                "or run it with Engine.from_pretrained."
            )
        checkpoint = found.read_checkpoint()
        layer = cls(checkpoint.config, weights, backend, threads, device=device)
        layer._generation, layer._tokenizer = checkpoint.generation, load_tokenizer(found.tokenizer_path)
        layer._load(checkpoint)
        return layer

    def set_state_dict(
        self, state_dict: Mapping[str, Any], use_structured_name: bool = True
    ) -> tuple[list[str], list[str]]:
        """Takes the unfused weights of Transformers or PaddleNLP, or the `state_dict()` of a layer like this one.

        A state dict that does not fit raises an error and changes nothing, so the lists of missing and unexpected
        keys that Paddle's layers return are always empty.
        """
        if not use_structured_name:
            raise RequestError("use_structured_name must be True: the fused weights have no parameter names.")
        if not isinstance(state_dict, Mapping) or not all(isinstance(key, str) for key in state_dict):
            raise CheckpointError("state_dict must be a dict from names to arrays or tensors.")
        if is_fused(state_dict):
            copy_state(state_dict, self.state_dict(), self._backend.place)
        else:
            self._load(Checkpoint(self._config, ArrayTensors(state_dict), self._generation))
        return [], []

    # Paddle binds these to its own method rather than to ours.
    set_dict = load_dict = set_state_dict

    def forward(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, inputs_embeds: Tensor | None = None
    ) -> Tensor:
        """Float32 logits [batch, length, vocabulary]. Padding, where the mask is 0, is not computed and gets zeros."""
        return _logits(self, input_ids, attention_mask, inputs_embeds)

    def generate(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        params: ParamsLike | Sequence[ParamsLike] = None,
        *,
        inputs_embeds: Tensor | None = None,
        pad_token_id: int | None = None,
        **settings: Any,
    ) -> Generated:
        """Continues each row. `params` is as for `Engine.generate`; `settings` are fields of `SamplingParams`."""
        card = self._loaded().card
        batch = checked_batch(card, input_ids, attention_mask, inputs_embeds)
        if pad_token_id is None:
            pad_token_id = (*self._config.token_ids("pad_token_id", ()), *card.eos_token_ids, 0)[0]
        pad_token_id = check_integer("pad_token_id", pad_token_id, -(2**63), 2**63 - 1)
        return generate_padded(self.engine(), batch, params, settings, pad_token_id, self._backend.place)

    def engine(self) -> Engine:
        """An engine on this layer's weights, for text, chat, streams and scores."""
        if self._engine is None or self._engine.closed:
            runner = self._loaded()
            # No prefix cache: a parent layer's set_state_dict changes the weights without telling this layer.
            options = EngineOptions(prefix_caching=False)
            self._engine = Engine(runner, self._tokenizer, None, new_scheduler(runner, options), options)
        return self._engine

    def to_static(self, folder: str | os.PathLike[str], *, loop: bool = False) -> None:
        """Writes the folder that `Engine.export` writes. See docs/reference/export.md."""
        check_flag("loop", loop)
        export_model(self._loaded(), self._tokenizer.files if self._tokenizer else {}, folder, loop=loop)

    def __deepcopy__(self, memo: object) -> NoReturn:
        # A copy's ops would stay bound to the original's weights.
        raise RequestError("A FusedCausalLM cannot be copied. Share this one, or build another from the same weights.")

    def _loaded(self) -> DynamicRunner:
        if self._runner is None:
            raise RequestError(
                "The layer has no weights yet. Call its own set_state_dict with the unfused weights; "
                "a parent layer's does not reach it."
            )
        return self._runner

    def _load(self, checkpoint: Checkpoint) -> None:
        # The keys of a saved state dict name the format, so `auto` must not depend on the processor.
        tensors = checkpoint.tensors
        weight_format = self._weight_format or (None if tensors.quantized_format() else tensors.stored_format())
        new = DynamicRunner(checkpoint, self._backend, weight_format, self._threads)
        if new.card.vision:
            raise CheckpointError(
                f"A {new.card.family} model takes images, and FusedCausalLM is for text models. Use Engine."
            )
        if new.card.encoder:
            raise CheckpointError(
                f"A {new.card.family} model has an encoder, and FusedCausalLM is for decoders. Use Engine."
            )
        if "generate" not in new.card.jobs:
            raise CheckpointError(
                f"This {new.card.family} model can only {new.card.jobs[0]}, and FusedCausalLM generates. Use Engine."
            )
        old = self._runner
        if old is not None and same_layout(old, new):
            # In place, as Paddle's layers do it, so that traced programs and engines see the new weights.
            copy_state(new.model.state_dict(), old.model.state_dict(), self._backend.place)
            return
        if self._is_traced:
            raise CheckpointError(
                "This layer has been traced, and the new weights differ from its own in format or structure, so the "
                "traced program could not use them. Build a new layer for them."
            )
        for name in [name for name in self._sub_layers if name.startswith(FUSED_PREFIX)]:
            delattr(self, name)
        new.model.eval()
        self.add_sublayer(fused_name(new.card), new.model)
        self._runner, self._engine = new, None


@paddle.jit.not_to_static
@no_eval_frame
def _logits(layer: FusedCausalLM, input_ids: Any, attention_mask: Any, inputs_embeds: Any) -> Tensor:
    """Runs as plain Python under both of Paddle's tracers. The one without `full_graph` cannot follow a Step."""
    runner = layer._loaded()
    if paddle.in_dynamic_mode():
        ids, mask, embeds = checked_batch(runner.card, input_ids, attention_mask, inputs_embeds)
        input_ids, attention_mask, inputs_embeds = (
            None if array is None else to_device(array, runner.backend.place)
            for array in (ids, None if mask.all() else mask, embeds)
        )
    else:
        check_one_input(input_ids, inputs_embeds)
        layer._is_traced = True
    runner.backend.use_threads(runner.threads)
    with computing_on(runner.backend):
        return padded_logits(runner.model, runner.card, input_ids, attention_mask, inputs_embeds)


def _as_settings(config: Any) -> Settings:
    if isinstance(config, Settings):
        return config
    if is_paddlenlp_object(config, "PretrainedConfig"):
        config = config.to_diff_dict()  # What it saves. Its full dict can hold objects in place of sections.
    values = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(values, Mapping):
        raise RequestError(
            f"config must be a dict or a model's config object, not {type(config).__name__}. "
            "For a folder or a name, use FusedCausalLM.from_pretrained."
        )
    # A copy, and in the types that config.json would have.
    return Settings(json.loads(json.dumps(dict(values), default=str)), "config: ")
