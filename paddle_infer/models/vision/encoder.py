"""A tower and its connector."""

import paddle
from paddle import Tensor

from paddle_infer.layers.parallel_linear import GatheredLinear
from paddle_infer.models.vision.tower import Tower, TowerSpec
from paddle_infer.ops.backend import Backend
from paddle_infer.specs import LinearSpec, Shard, WeightFormat


class ImageEncoder(paddle.nn.Layer):
    """One tile in; out come its features, and the mean of the tower's tokens.

    The tower's tokens pass the resampler, if there is one, and then projections that lie side by side.
    """

    def __init__(
        self,
        tower: TowerSpec,
        resampler: paddle.nn.Layer | None,
        projections: list[LinearSpec],
        backend: Backend,
        weight_format: WeightFormat,
        shard: Shard,
    ) -> None:
        super().__init__()
        self.tower = Tower(tower, backend, weight_format, shard)
        self.resampler = resampler
        self.projections = paddle.nn.LayerList(
            [GatheredLinear(spec, backend, weight_format, shard) for spec in projections]
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.tower(pixels)
        resampled = tokens if self.resampler is None else self.resampler(tokens)
        return paddle.concat([projection(resampled) for projection in self.projections], axis=1), tokens.mean(0)
