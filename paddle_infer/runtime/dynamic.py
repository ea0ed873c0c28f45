"""Runs a model that was loaded from a checkpoint."""

from collections.abc import Mapping, Sequence

from paddle import Tensor

from paddle_infer.checkpoint.contents import Checkpoint
from paddle_infer.layers.calibrated import CalibratedMatrices
from paddle_infer.models.loader import load_model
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
        card, self.model, self.image_encoder = load_model(checkpoint, backend, weight_format, shard, calibrated)
        super().__init__(card, backend, threads, step_inputs(card))

    def _forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        with computing_on(self.backend):
            return forward_step(self.model, inputs)

    def _encode_prompts(self, inputs: Mapping[str, Tensor]) -> None:
        with computing_on(self.backend):
            encode_step(self.model, inputs)

    def _encode(self, pixels: Tensor) -> Sequence[Tensor]:
        assert self.image_encoder is not None
        with computing_on(self.backend):
            return self.image_encoder(pixels)
