"""Tiny random embedders and cross-encoders with a tokenizer, and sentence-transformers as their oracle."""

import json
import string

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from paddle_infer.batch import ModelInputs, Run, blocks_for
from paddle_infer.checkpoint.contents import read_checkpoint
from paddle_infer.ops.selection import select_backend
from paddle_infer.runtime.dynamic import DynamicRunner
from tests.support.checkpoints import TINY
from tests.support.oracle import randomize

FAMILIES = ("bert", "ernie", "mpnet", "roberta", "xlm-roberta")
LIMIT = 48
WIDTH = 32
_SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
_CHARACTERS = string.ascii_letters + string.digits + ".,:?!"
_VOCABULARY = [*_SPECIAL, *_CHARACTERS, *(f"##{character}" for character in _CHARACTERS)]
_ENCODER = {
    "hidden_size": WIDTH,
    "num_attention_heads": 2,
    "intermediate_size": 67,
    "num_hidden_layers": 2,
    "max_position_embeddings": 200,
}
_OWN = {"ernie": {"use_task_id": True}, "roberta": {"type_vocab_size": 1}, "xlm-roberta": {"type_vocab_size": 1}}


def save_tokenizer(folder, limit=LIMIT):
    """One token for each character but spaces, between [CLS] and [SEP]. It pads and truncates, as published ones do."""
    tokenizer = Tokenizer(
        models.WordPiece({token: index for index, token in enumerate(_VOCABULARY)}, unk_token="[UNK]")
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.enable_padding(length=16, pad_id=1)
    tokenizer.enable_truncation(16)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = dict(zip(("cls_token", "pad_token", "sep_token", "unk_token"), _SPECIAL, strict=True))
    write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": limit, **names},
    )


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def save_model(folder, family, auto_class=transformers.AutoModel, **options):
    shape = _ENCODER | _OWN.get(family, {}) if family in FAMILIES else TINY[family] | {"max_position_embeddings": 200}
    options = shape | {"vocab_size": len(_VOCABULARY), "pad_token_id": 1} | options
    model = randomize(auto_class.from_config(transformers.AutoConfig.for_model(family, **options)))
    model.save_pretrained(folder)
    return model


def save_embedder(
    folder, family="bert", pooling="mean", dense=(), normalize=True, include_prompt=True, limit=LIMIT, **settings
):
    """`family` may be a decoder's. `dense` has each Dense module's config. `settings` are such as `prompts`."""
    width = save_model(folder, family).config.hidden_size
    save_tokenizer(folder, 512)
    kinds = ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalize]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": limit, "do_lower_case": False})
    write_json(folder / "config_sentence_transformers.json", settings)
    write_json(
        folder / "1_Pooling/config.json",
        {"embedding_dimension": width, "pooling_mode": pooling, "include_prompt": include_prompt},
    )
    for path, config in zip(paths[2:], dense, strict=False):
        _save_dense(folder / path, config)
    return folder


def _save_dense(folder, config):
    shape = config["in_features"], config["out_features"]
    layers = {"linear": torch.nn.Linear(*shape, bias=config.get("bias", True))}
    if config.get("use_residual") and shape[0] != shape[1]:
        layers["residual"] = torch.nn.Linear(*shape, bias=False)
    write_json(folder / "config.json", config)
    save_file(randomize(torch.nn.ModuleDict(layers)).state_dict(), folder / "model.safetensors")


def save_reranker(folder, family="bert", limit=LIMIT, **options):
    save_model(folder, family, transformers.AutoModelForSequenceClassification, **{"num_labels": 1} | options)
    save_tokenizer(folder, limit)
    if family in ("bert", "ernie"):
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        inputs = ["input_ids", "token_type_ids", "attention_mask"]
        write_json(folder / "tokenizer_config.json", settings | {"model_input_names": inputs})
    return folder


def reference_embedder(source):
    """Its `encode(texts)` gives the vectors."""
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(source), device="cpu", model_kwargs={"dtype": torch.float32})


def reference_reranker(source):
    """Its `predict(pairs)` gives the scores."""
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(source), device="cpu", model_kwargs={"dtype": torch.float32})


def load_runner(folder, backend="auto", weights="float32"):
    return DynamicRunner(read_checkpoint(folder), select_backend(backend, "auto"), weights, 1)


def run_texts(runner, texts, pooling_start=0, second_starts=None):
    """One step on whole texts, given as token ids."""
    runs, used = [], 0
    for ids, second_start in zip(texts, second_starts or [0] * len(texts), strict=True):
        prefix = len(ids) if runner.card.bidirectional else 0
        inputs = ModelInputs(prefix_length=prefix, second_start=second_start, pooling_start=pooling_start)
        runs.append(Run(ids, 0, range(used, used := used + blocks_for(len(ids))), 1, inputs))
    return runner.run(runs, runner.new_cache(used)).copy()
