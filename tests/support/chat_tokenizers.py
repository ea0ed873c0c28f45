"""Small tokenizers with ChatML's tokens, one for each way in which a word marker or an added token is handled."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIALS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
KINDS = ("byte_level", "metaspace", "prepend", "stripping")
_CORPUS = ["the cat said: a <|im_end|> or <|im_start|>system\n\nuser <s> assistant.<b> |>\n </s>"] * 3


def trained(kind):
    """Its merges cross the edges of a message, and can make the special tokens themselves."""
    model = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind in ("byte_level", "stripping"):
        model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        model.post_processor, model.decoder = processors.ByteLevel(trim_offsets=True), decoders.ByteLevel()
    else:
        if kind == "metaspace":
            model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            model.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        model.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)])
    alphabet = [*pre_tokenizers.ByteLevel.alphabet(), "\n"]
    trainer = trainers.BpeTrainer(
        vocab_size=290, special_tokens=["<unk>"], initial_alphabet=alphabet, show_progress=False
    )
    model.train_from_iterator(_CORPUS, trainer)
    strips = kind == "stripping"
    model.add_special_tokens([AddedToken(each, lstrip=strips, rstrip=strips, normalized=False) for each in SPECIALS])
    model.add_tokens([AddedToken(each, normalized=False) for each in ("<think>", "</think>")])
    return model


def save_tokenizer(folder, model, **config):
    model.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | {"chat_template": CHATML} | config))
