"""BERT and the encoders that differ from it only in their embeddings, their names and a position bias."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from paddle_infer.checkpoint.remap import Rule, module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.models.family import ACTIVATIONS, read_epsilon, read_layers
from paddle_infer.models.position_bias import position_bias_rule
from paddle_infer.specs import LayerSpec, NormSpec, TransformerSpec

# The heads for pretraining and for classifying, and buffers that old checkpoints carry.
UNUSED_KEYS = r"(pooler|cls|lm_head)\..*|embeddings\.(position|token_type)_ids"
_LAYER = "encoder.layer.{}."
_MPNET_BUCKETS, _MPNET_REACH = 32, 128


@dataclass(frozen=True)
class EncoderSpec:
    """A bidirectional post-norm stack, on the normalised sum of several embeddings."""

    transformer: TransformerSpec
    vocab_size: int
    position_rows: int
    token_types: int = 0
    task_types: int = 0  # Every token takes the first.
    padding_id: int | None = None  # If set, positions count on from this row, and skip any token of this id.

    @property
    def context_length(self) -> int:
        return self.position_rows - (0 if self.padding_id is None else self.padding_id + 1)


@dataclass(frozen=True)
class EncoderBlueprint:
    spec: EncoderSpec
    rules: list[Rule]  # They fill a BidirectionalEncoder.
    classifier: tuple[str, str] = ("pooler.dense", "classifier")  # A cross-encoder's matrices, with tanh between.


def bert(config: Settings, tensors: Tensors) -> EncoderBlueprint:
    plain = _encoder(config, tensors, "attention.self.", ("query", "key", "value"), "attention.output.dense")
    rules = [
        *module("stack.attention.post_norm", _LAYER + "attention.output.LayerNorm"),
        *module("token_types.matrix", "embeddings.token_type_embeddings", bias=False),
    ]
    return EncoderBlueprint(replace(plain.spec, token_types=config.size("type_vocab_size", 2)), plain.rules + rules)


def ernie(config: Settings, tensors: Tensors) -> EncoderBlueprint:
    plain = bert(config, tensors)
    if not config.flag("use_task_id", False):
        return plain
    rules = module("task_types.matrix", "embeddings.task_type_embeddings", bias=False)
    return EncoderBlueprint(replace(plain.spec, task_types=config.size("task_type_vocab_size", 3)), plain.rules + rules)


def roberta(config: Settings, tensors: Tensors) -> EncoderBlueprint:
    return _like_roberta(bert(config.with_values({"vocab_size": 50265}), tensors), config)


def xlm_roberta(config: Settings, tensors: Tensors) -> EncoderBlueprint:
    return _like_roberta(bert(config, tensors), config)


def mpnet(config: Settings, tensors: Tensors) -> EncoderBlueprint:
    """Transformers fixes its buckets and its padding id, whatever the config says."""
    plain = _encoder(config.with_values({"vocab_size": 30527}), tensors, "attention.attn.", "qkv", "attention.attn.o")
    if config.size("relative_attention_num_buckets", _MPNET_BUCKETS) != _MPNET_BUCKETS:
        config.refuse("relative_attention_num_buckets", str(_MPNET_BUCKETS))
    stack = replace(plain.spec.transformer, position_bias_reach=_MPNET_REACH)
    bias = "encoder.relative_attention_bias.weight"
    rules = [
        *module("stack.attention.post_norm", _LAYER + "attention.LayerNorm"),
        position_bias_rule("stack", bias, stack.heads, _MPNET_BUCKETS, _MPNET_REACH, two_sided=True),
    ]
    biased = EncoderBlueprint(replace(plain.spec, transformer=stack), plain.rules + rules)
    return _like_roberta(biased, config.with_values({}, pad_token_id=1))


ENCODERS: dict[str, Callable[[Settings, Tensors], EncoderBlueprint]] = {
    "bert": bert,
    "ernie": ernie,
    "mpnet": mpnet,
    "roberta": roberta,
    "xlm-roberta": xlm_roberta,
}


def _like_roberta(plain: EncoderBlueprint, config: Settings) -> EncoderBlueprint:
    padding = config.values.get("pad_token_id", 1)
    if type(padding) is not int or not 0 <= padding < plain.spec.position_rows - 1:
        config.refuse("pad_token_id", "a token id that is less than max_position_embeddings - 1")
    spec = replace(plain.spec, padding_id=padding)
    return EncoderBlueprint(spec, plain.rules, ("classifier.dense", "classifier.out_proj"))


def _encoder(
    config: Settings, tensors: Tensors, attention: str, projections: tuple[str, ...] | str, output: str
) -> EncoderBlueprint:
    """What all the families share."""
    config.forbid("is_decoder", "add_cross_attention", "pruned_heads")
    config.choice("position_embedding_type", "absolute", {"absolute": None})
    tensors.rename({r"(bert|ernie|mpnet|roberta)\.": ""})
    tensors.rename_endings({"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"})
    width, heads = config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    layer_spec = LayerSpec(config.size("intermediate_size", 3072), config.choice("hidden_act", "gelu", ACTIVATIONS))
    stack = TransformerSpec(
        (layer_spec,) * read_layers(config, "num_hidden_layers", 12, tensors, _LAYER),
        width,
        heads,
        heads,
        config.quotient("num_attention_heads", width, heads),
        NormSpec("layer", read_epsilon(config, 1e-12)),
        keeps_cache=False,
    )
    rules = [
        *module("words.matrix", "embeddings.word_embeddings", bias=False),
        *module("positions.matrix", "embeddings.position_embeddings", bias=False),
        *module("norm", "embeddings.LayerNorm"),
        *module("stack.attention.input", *(_LAYER + attention + name for name in projections)),
        *module("stack.attention.output", _LAYER + output),
        *module("stack.feed_forward.input", _LAYER + "intermediate.dense"),
        *module("stack.feed_forward.output", _LAYER + "output.dense"),
        *module("stack.feed_forward.post_norm", _LAYER + "output.LayerNorm"),
    ]
    spec = EncoderSpec(stack, config.size("vocab_size", 30522), config.size("max_position_embeddings", 512))
    return EncoderBlueprint(spec, rules)
