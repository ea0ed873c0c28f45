"""The real PaddleNLP as the oracle, on small models and tokenizers that are built here."""

import base64
import functools
import importlib.util
import io
import json
import os
import sys
import tempfile
from importlib.machinery import ModuleSpec
from unittest import mock

import huggingface_hub
import numpy as np
import paddle
import sentencepiece
import tokenizers

# PaddleNLP imports these for its data sets, servers and downloads. Its models and tokenizers use none of them,
# and they are slow to install, so `make` leaves them out.
_UNUSED = ["aistudio_sdk", "aistudio_sdk.hub", "datasets", "fastapi", "jieba", "multiprocess", "pandas", "uvicorn"]
_UNUSED += ["seqeval", "seqeval.metrics", "seqeval.metrics.sequence_labeling", "sklearn", "sklearn.metrics"]

_SHARED = {"vocab_size": 401, "num_hidden_layers": 2, "max_position_embeddings": 96, "intermediate_size": 67}
OPT = _SHARED | {"hidden_size": 42, "word_embed_proj_dim": 42, "num_attention_heads": 3}
LLAMA = _SHARED | {"hidden_size": 60, "num_attention_heads": 6, "num_key_value_heads": 2}
_ENCODER = {"intermediate_size": 37, "num_hidden_layers": 3, "num_attention_heads": 2}
BLIP2 = {
    "vision_config": _ENCODER | {"hidden_size": 26, "image_size": 21, "patch_size": 7},
    "qformer_config": _ENCODER | {"hidden_size": 22},
    "text_config": OPT,
    "num_query_tokens": 5,
}
_CLASSES = {
    "opt": ("OPTConfig", "OPTForCausalLM", OPT),
    "llama": ("LlamaConfig", "LlamaForCausalLM", LLAMA),
    "blip-2": ("Blip2Config", "Blip2ForConditionalGeneration", BLIP2),
}
_PROSE = [
    "the keeper of the light climbed the stairs in the evening and trimmed the wick",
    "he wrote the weather and the passing ships in his book  and then he slept",
    "in 2024 the keeper's café had 314 visitors    and three letters",
]


@functools.cache
def paddlenlp_transformers():
    """Imported on first use, so that only the process that runs these tests pays for it."""
    absent = [name for name in _UNUSED if importlib.util.find_spec(name.partition(".")[0]) is None]
    sys.modules.update({name: mock.MagicMock(__spec__=ModuleSpec(name, None)) for name in absent})
    # Transformers needs huggingface_hub 2, which lacks a function that PaddleNLP imports for its uploads.
    uploads = mock.patch.object(huggingface_hub, "repo_type_and_id_from_hf_id", create=True)
    # It replaces this method of Paddle's, which the other tests must find as it was.
    parameter = paddle.base.framework.EagerParamBase
    method = mock.patch.object(parameter, "to", parameter.to)
    try:
        with uploads, method, tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, PPNLP_HOME=home):
            import paddlenlp
    finally:
        for name in absent:
            del sys.modules[name]
    paddlenlp.utils.log.logger.disable()
    return paddlenlp.transformers


def random_model(family, **options):
    config_class, model_class, sizes = _CLASSES[family]
    library = paddlenlp_transformers()
    return randomised(getattr(library, model_class)(getattr(library, config_class)(**sizes | options)))


def randomised(model):
    """Every parameter, norms and biases too, so that none can be misplaced unnoticed."""
    random = np.random.default_rng(0)
    for name, parameter in model.state_dict().items():
        noise = random.standard_normal(parameter.shape, np.float32)
        is_vector = parameter.ndim == 1
        parameter.set_value(0.2 * noise + name.endswith("weight") if is_vector else 0.2 * noise)
    model.eval()
    return model


@paddle.no_grad()
def reference_logits(model, token_ids, **inputs):
    output = model(input_ids=paddle.to_tensor([token_ids]), return_dict=True, **inputs)
    return output.logits[0].numpy()


def _byte_pairs(*special_tokens):
    model = tokenizers.ByteLevelBPETokenizer()
    model.train_from_iterator(_PROSE, 340, min_frequency=1, show_progress=False, special_tokens=list(special_tokens))
    return model


def gpt_tokenizer(folder, **options):
    """With OPT's special tokens. `folder` takes the files that it is made from."""
    files = _byte_pairs("<s>", "<pad>", "</s>", "<unk>").save_model(str(folder))
    like_opt = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    return paddlenlp_transformers().GPTTokenizer(*files, **like_opt | {"add_bos_token": True} | options)


def llama_tokenizer(folder, training=None, **options):
    llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "split_digits": True}
    llama |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "vocab_size": 360}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_PROSE), model_writer=model, minloglevel=2, **llama | (training or {})
    )
    (folder / "pieces").write_bytes(model.getvalue())
    return paddlenlp_transformers().LlamaTokenizer(str(folder / "pieces"), **options)


def llama3_tokenizer(folder):
    library = paddlenlp_transformers()
    bytes_by_letter = {letter: byte for byte, letter in library.gpt.tokenizer.bytes_to_unicode().items()}
    vocabulary = json.loads(_byte_pairs().to_str())["model"]["vocab"]
    spelt = {rank: base64.b64encode(bytes(map(bytes_by_letter.get, token))) for token, rank in vocabulary.items()}
    (folder / "ranks").write_bytes(b"".join(b"%s %d\n" % (token, rank) for rank, token in spelt.items()))
    return library.Llama3Tokenizer(str(folder / "ranks"), eos_token="<|end_of_text|>")
