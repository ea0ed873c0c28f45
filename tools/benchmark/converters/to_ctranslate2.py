"""Converts a checkpoint for CTranslate2. Arguments: CHECKPOINT QUANTIZATION OUTPUT."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ctranslate2.converters import TransformersConverter, utils
from ctranslate2.converters.transformers import ModelLoader, register_loader
from ctranslate2.specs import Activation, TransformerDecoderModelSpec
from ctranslate2.specs.common_spec import LinearSpec


class NumberedVocabularyConverter(TransformersConverter):
    """CTranslate2 takes tokens as strings. Naming each by its id makes any id a valid input."""

    def load_tokenizer(self, tokenizer_class: Any, checkpoint: str, **options: Any) -> Any:
        size = json.loads(Path(checkpoint, "config.json").read_text())["vocab_size"]
        vocabulary = {str(token): token for token in range(size)}
        special_tokens = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"), "0")
        return SimpleNamespace(get_vocab=lambda: vocabulary, convert_ids_to_tokens=str, **special_tokens)


@register_loader("PhiConfig")
class CurrentPhiLoader(ModelLoader):
    """CTranslate2 runs Phi, but its own loader reads only a layout that Transformers no longer writes."""

    @property
    def architecture_name(self) -> str:
        return "PhiForCausalLM"

    def get_model_spec(self, model: Any) -> TransformerDecoderModelSpec:
        config = model.config
        head_size = config.hidden_size // config.num_attention_heads
        spec = TransformerDecoderModelSpec.from_config(
            config.num_hidden_layers,
            config.num_attention_heads,
            activation=Activation.GELUTanh,
            rotary_dim=int(head_size * config.rope_parameters["partial_rotary_factor"]),
            rotary_interleave=False,
            parallel_residual=True,
            shared_layer_norm=True,
        )
        spec.decoder.scale_embeddings = False
        self.set_embeddings(spec.decoder.embeddings, model.model.embed_tokens)
        self.set_layer_norm(spec.decoder.layer_norm, model.model.final_layernorm)
        self.set_linear(spec.decoder.projection, model.lm_head)
        for target, layer in zip(spec.decoder.layer, model.model.layers, strict=True):
            attention = layer.self_attn
            utils.fuse_linear(
                target.self_attention.linear[0],
                [self._linear_spec(part) for part in (attention.q_proj, attention.k_proj, attention.v_proj)],
            )
            self.set_linear(target.self_attention.linear[1], attention.dense)
            self.set_layer_norm(target.shared_layer_norm, layer.input_layernorm)
            self.set_linear(target.ffn.linear_0, layer.mlp.fc1)
            self.set_linear(target.ffn.linear_1, layer.mlp.fc2)
        return spec

    def set_vocabulary(self, spec: Any, tokens: list[str]) -> None:
        spec.register_vocabulary(tokens)

    def set_config(self, config: Any, model: Any, tokenizer: Any) -> None:
        config.bos_token = config.eos_token = config.unk_token = tokenizer.eos_token

    def _linear_spec(self, module: Any) -> LinearSpec:
        spec = LinearSpec()
        self.set_linear(spec, module)
        return spec


def main(checkpoint: str, quantization: str, output: str) -> None:
    NumberedVocabularyConverter(checkpoint).convert(output, quantization=quantization)


if __name__ == "__main__":
    main(*sys.argv[1:])
