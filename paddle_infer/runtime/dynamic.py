"""Runs a model that was loaded from a checkpoint."""

from collections.abc import Mapping, Sequence

from paddle import Tensor

from paddle_infer.checkpoint.contents import Checkpoint
from paddle_infer.errors import RequestError
from paddle_infer.layers.calibrated import CalibratedMatrices
from paddle_infer.models.causal_lm import CausalLM
from paddle_infer.models.encoders.loader import load_pooled_model
from paddle_infer.models.encoders.pooling import PooledModel
from paddle_infer.models.loader import is_pooled, load_model
from paddle_infer.ops.backend import Backend, computing_on
from paddle_infer.runtime.inputs import encode_step, forward_step, step_inputs
from paddle_infer.runtime.runner import Runner
from paddle_infer.specs import WHOLE, Shard, WeightFormat


class DynamicRunner(Runner):
    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        weight_format: WeightFormat | None,
        threads: int,
        shard: Shard = WHOLE,
        calibrated: CalibratedMatrices | None = None,
    ) -> None:
        backend.use_threads(threads)
        self.shard = shard
        self.network: CausalLM | PooledModel
        self.image_encoder = None
        if is_pooled(checkpoint):
            card, self.network = load_pooled_model(checkpoint, backend, weight_format)
        else:
            card, self.network, self.image_encoder = load_model(checkpoint, backend, weight_format, shard, calibrated)
        super().__init__(card, backend, threads, step_inputs(card))

    @property
    def model(self) -> CausalLM:
        """The network, for the callers that need logits."""
        if isinstance(self.network, PooledModel):
            raise RequestError(f"This needs a model that generates, but this one can only {self.card.jobs[0]}.")
        return self.network

    def _forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        with computing_on(self.backend):
            return forward_step(self.network, inputs)

    def _encode_prompts(self, inputs: Mapping[str, Tensor]) -> None:
        with computing_on(self.backend):
            encode_step(self.model, inputs)

    def _encode_tile(self, pixels: Tensor) -> Sequence[Tensor]:
        assert self.image_encoder is not None
        with computing_on(self.backend):
            return self.image_encoder(pixels)

    def _run_stage(self, stage: int, inputs: Mapping[str, Tensor]) -> Tensor:
        assert self.image_encoder is not None
        with computing_on(self.backend):
            return self.image_encoder(stage, inputs)
