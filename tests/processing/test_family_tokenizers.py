"""Small tokenizers in the files and settings that Qwen, ERNIE, Gemma 3 and Phi-3 publish, against AutoTokenizer."""

import json

import pytest
from hypothesis import given, settings
from tokenizers import AddedToken, Tokenizer, normalizers, processors
from transformers import AutoTokenizer

from paddle_infer.processing.chat import render_chat
from paddle_infer.processing.tokenizer import load_tokenizer
from tests.support.vocabularies import byte_level_vocabulary, processor_of, sentencepiece_proto, texts

TOKENS = ["<s>", "</s>", "<bos>", "<|im_end|>", "<think>", "<|end|>", "<end_of_turn>", "<|begin_of_sentence|>"]
TOKENS += ["<mask:1>", "<mask:6>", "<|LOC_0|>", "<sep>"]
TEMPLATE = (
    "{{ bos_token or '' }}{{ cls_token or '' }}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ sep_token or eos_token }}\n{% endfor %}"
)


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def write_settings(folder, model_type, tokenizer_class, **config):
    config |= {"tokenizer_class": tokenizer_class, "chat_template": TEMPLATE}
    write_json(folder, config={"model_type": model_type}, tokenizer_config=config)


def described(content, special=True, **flags):
    return {"content": content, "special": special, "normalized": False, **flags}


def write_pieces(folder, **options):
    proto = sentencepiece_proto(**options)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    return {entry.piece: index for index, entry in enumerate(proto.pieces)}


def qwen(folder):
    vocab, merges = byte_level_vocabulary()
    write_json(folder, vocab=vocab)
    (folder / "merges.txt").write_text("".join(f"{left} {right}\n" for left, right in merges))
    added = [described("<|endoftext|>"), described("<|im_end|>"), described("<think>", special=False)]
    config = {"bos_token": None, "unk_token": None, "eos_token": "<|im_end|>", "add_bos_token": False}
    write_settings(folder, "qwen3", "Qwen2Tokenizer", added_tokens_decoder=dict(enumerate(added, len(vocab))), **config)


def ernie(folder, name="Ernie4_5_Tokenizer", **options):
    symbols = [*"0123456789", "<|begin_of_sentence|>", "<|end_of_sentence|>", "<mask:1>", "<mask:6>"]
    options = {"add_dummy_prefix": False, "user_defined_symbols": symbols, "control_symbols": ["<sep>"]} | options
    ids = write_pieces(folder, **options)
    roles = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<unk>", "mask": "<mask:1>"}
    roles |= {"cls": "<|begin_of_sentence|>", "sep": "<|end_of_sentence|>", "header_start": "<mask:6>"}
    named = {f"{role}_token": token for role, token in roles.items()} | {"additional_special_tokens": ["<|LOC_0|>"]}
    write_json(folder, added_tokens={"<|LOC_0|>": len(ids)})
    code = {"AutoTokenizer": [f"tokenization_ernie4_5.{name}", None]}
    write_settings(folder, "ernie4_5", name, auto_map=code, **named)


def gemma(folder):
    special = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"}
    symbols = ["<mask>", "<end_of_turn>", "\n", "\n\n", "</s>"]
    ids = write_pieces(folder, add_dummy_prefix=False, user_defined_symbols=symbols, **special)
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<end_of_turn>"]
    added = {ids[token]: described(token, token in specials) for token in specials + symbols}
    write_settings(folder, "gemma3_text", "GemmaTokenizer", add_bos_token=True, added_tokens_decoder=added)


def saved_again(make):
    def save(folder):
        make(folder)
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder)

    return save


def phi3(folder):
    """Its tokenizer.json has the older way of adding a space, though its config says `legacy: false`."""
    size = len(write_pieces(folder))
    write_settings(folder, "llama", "LlamaTokenizer")
    model = Tokenizer.from_str(AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str())
    model.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    model.pre_tokenizer, model.post_processor = None, processors.TemplateProcessing("$A")
    added = {2: described("</s>", special=False, rstrip=True), size: described("<|endoftext|>")}
    added[size + 1] = described("<|end|>", rstrip=True)
    model.add_tokens([AddedToken(**token) for token in added.values()])
    model.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "add_bos_token": False, "legacy": False}
    write_settings(folder, "phi3", "LlamaTokenizer", added_tokens_decoder=added, **config)


FOLDERS = {
    "qwen merges": qwen,
    "qwen json": saved_again(qwen),
    "ernie torch": ernie,
    "ernie paddle": lambda folder: ernie(folder, "ErnieBotTokenizer"),
    "ernie spaced": lambda folder: ernie(folder, add_dummy_prefix=True),
    "ernie json": saved_again(ernie),
    "gemma pieces": gemma,
    "gemma json": saved_again(gemma),
    "phi3 json": phi3,
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_ids_text_and_chat_equal_transformers(tmp_path, kind):
    FOLDERS[kind](tmp_path)
    tokenizer, reference = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    messages = [{"role": "user", "content": "the keeper"}]
    assert render_chat(tokenizer, messages) == reference.apply_chat_template(messages, tokenize=False)

    @given(texts(*TOKENS))
    @settings(max_examples=60)
    def check(text):
        ids = reference(text).input_ids
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)

    check()


def test_runs_of_spaces_that_share_a_score_are_split_as_sentencepiece_splits_them(tmp_path):
    """Transformers breaks such ties by id, when it has no tokenizer.json."""
    write_pieces(tmp_path, tied_spaces=True)
    tokenizer, reference = load_tokenizer(tmp_path), processor_of(sentencepiece_proto(tied_spaces=True))
    for count in range(60):
        text = "the" + " " * count + "keeper"
        assert tokenizer.encode(text, False) == reference.encode(text)
