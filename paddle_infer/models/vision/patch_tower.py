"""A tower for images of any size, with its projector. It runs in stages, so that other work can come between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import paddle
from paddle import Tensor

from paddle_infer.batch import BLOCK_TOKENS, Step
from paddle_infer.card import PatchCard, VisionCard
from paddle_infer.checkpoint.remap import Rule
from paddle_infer.layers.linear import FusedLinear
from paddle_infer.layers.norms import norm_layer
from paddle_infer.layers.parallel_linear import ColumnParallelLinear, RowParallelLinear
from paddle_infer.layers.sharding import if_shared
from paddle_infer.layers.stack import FusedMultiTransformer
from paddle_infer.models.family import VisionBlueprint
from paddle_infer.ops.backend import Backend
from paddle_infer.preprocessing import Preprocessing
from paddle_infer.specs import LinearSpec, NormSpec, Shard, TransformerSpec, WeightFormat


@dataclass(frozen=True)
class PatchTowerSpec:
    transformer: TransformerSpec
    patch_size: int
    merge: int
    feature_width: int
    projector_norm: NormSpec  # Of each patch, before the merge.
    position_side: int = 0
    final_norm: bool = False  # The layers end in a norm of their own.
    window: int = 0
    full_layers: tuple[int, ...] = ()

    @property
    def card(self) -> PatchCard:
        stack = self.transformer
        attention = 2 * (stack.heads + stack.kv_heads) * stack.head_size
        weights = stack.width * (attention + (2 + stack.kind.gated) * stack.kind.intermediate)
        sizes = (self.patch_size, self.merge, stack.layers, stack.width, weights)
        return PatchCard(*sizes, self.position_side, self.window, self.full_layers)


def patch_blueprint(
    spec: PatchTowerSpec, rules: Sequence[Rule], image_token_id: int | None, preprocessing: Preprocessing
) -> VisionBlueprint:
    """Rules fill `patches`, `table`, `tower` (the layers), `norm`, `projector_norm`, `merged` and `features`."""
    each_layer = [
        replace(rule, target=rule.target.replace("tower", f"tower.{layer}", 1), first_layer=layer)
        for rule in rules
        if rule.target.startswith("tower.")
        for layer in range(spec.transformer.layers)
    ]
    side = spec.patch_size * spec.merge
    return VisionBlueprint(
        VisionCard(side, 1, spec.feature_width, image_token_id, preprocessing=preprocessing, patches=spec.card),
        lambda *storage: PatchTower(spec, *storage),
        [*each_layer, *(rule for rule in rules if not rule.target.startswith("tower."))],
    )


class PatchTower(paddle.nn.Layer):
    """Its rows are the patches of several images, end to end. Those that the projector merges are neighbours."""

    def __init__(self, spec: PatchTowerSpec, backend: Backend, weight_format: WeightFormat, shard: Shard) -> None:
        super().__init__()
        self.spec = spec
        stack, width = replace(spec.transformer, coarse_attention=True), spec.transformer.width
        self.patches = FusedLinear(LinearSpec(3 * spec.patch_size**2, width), backend, "float32")
        # Interpolation is a product with the table, which spares four gathered copies of the rows.
        table = LinearSpec(spec.position_side**2, width)
        self.table = FusedLinear(table, backend, "float32") if spec.position_side else None
        merged = width * spec.merge**2
        storage = (backend, weight_format, if_shared(shard, stack.heads, stack.kind.intermediate, merged))
        self.tower = paddle.nn.LayerList([FusedMultiTransformer(each, *storage) for each in stack.split(1)])
        self.norm = norm_layer(backend, width, stack.norm) if spec.final_norm else None
        self.projector_norm = norm_layer(backend, width, spec.projector_norm)
        self.merged = ColumnParallelLinear(LinearSpec(merged, merged, "gelu"), *storage)
        self.features = RowParallelLinear(merged, spec.feature_width, *storage)

    def forward(self, stage: int, inputs: Mapping[str, Tensor]) -> Tensor:
        """The stages are the embedding, each layer, the final norm and the projector. See `vision_inputs`."""
        hidden, layers = inputs["hidden"], len(self.tower)
        if stage == 0:
            hidden = self.patches(inputs["patches"])
            return hidden if self.table is None else hidden + self.table(inputs["position_weights"])
        if stage <= layers:
            return self._attend(self.tower[stage - 1], inputs)
        if stage == layers + 1:
            return hidden.clone() if self.norm is None else self.norm(hidden)
        return self.features(self.merged(self.projector_norm(hidden).reshape([-1, self.merged.spec.inputs])))

    def _attend(self, layer: FusedMultiTransformer, inputs: Mapping[str, Tensor]) -> Tensor:
        """Each sequence is all bidirectional prefix. Its keys and values are scratch, which ends with the layer."""
        rows, lengths, layout = inputs["rows"], inputs["lengths"], layer.cache_spec()
        step = Step(
            token_ids=None,
            embeds=None,
            positions=rows,
            offsets=inputs["offsets"],
            past_lengths=paddle.zeros_like(lengths),
            prefix_lengths=lengths,
            block_tables=inputs["block_tables"],
            wanted_rows=rows,
        )
        blocks = paddle.shape(rows)[0] // BLOCK_TOKENS + paddle.shape(lengths)[0]
        cache = paddle.zeros([layout.layers, blocks, *layout.block_shape], layout.dtype)
        return layer(inputs["hidden"], step, cache, rotary_positions=inputs["rotary_positions"])
