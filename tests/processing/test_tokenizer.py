"""Tokenizers from each kind of file, against AutoTokenizer and SentencePiece."""

import io
import json
import re
import shutil

import pytest
import sentencepiece
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from paddle_infer import CheckpointError, RequestError
from paddle_infer.checkpoint.source import find_folder
from paddle_infer.processing.tokenizer import load_tokenizer
from tests.support.oracle import GPT2, SMOLLM2

PIECES = [" ", "  ", "    ", "\t", "\t\t", "\n", "\r\n", "\xa0", "the", " keeper", "'s", " .", "2024", "3.14", "²", "é"]
PIECES += ["e\u0301", "日本語", "👩‍🔬", "▁"]
SPECIALS = ["<s>", "</s>", "<pad>", "<unk>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tool>"]
PLAIN = st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=10).map("".join)
TEXTS = st.lists(PLAIN | st.sampled_from(SPECIALS), max_size=4).map("".join)
PROSE = """the keeper of the light climbed the stairs in the evening and trimmed the wick
he wrote the weather and the passing ships in his book  and then he slept
in 2024 the keeper's café had 314 visitors    and three letters"""


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def copy_files(source, folder, *names):
    for name in names:
        shutil.copyfile(find_folder(source) / name, folder / name)


def train(folder, **options):
    """With Llama's settings."""
    llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "split_digits": True}
    llama |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "vocab_size": 360}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()), model_writer=model, minloglevel=2, **llama | options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def like_gpt2(folder):
    copy_files(GPT2, folder, "vocab.json", "merges.txt")
    write_json(folder, config={"model_type": "gpt2"})


def like_opt(folder):
    copy_files(GPT2, folder, "merges.txt")
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *json.loads((find_folder(GPT2) / "vocab.json").read_text())]
    roles = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    described = {role: {"content": token, "normalized": True, "__type": "AddedToken"} for role, token in roles.items()}
    write_json(folder, config={"model_type": "opt"}, vocab={token: n for n, token in enumerate(tokens)})
    write_json(folder, tokenizer_config={"add_bos_token": True, **described}, special_tokens_map=roles)


def like_phi(folder):
    like_gpt2(folder)
    added = {token: 50257 + n for n, token in enumerate(["    ", "  ", "\t\t"])}
    write_json(folder, config={"model_type": "phi"}, added_tokens=dict(sorted(added.items())))
    write_json(folder, tokenizer_config={"tokenizer_class": "CodeGenTokenizer"})


def with_prefix_space(folder):
    like_gpt2(folder)
    added = {"50257": {"content": "<tool>", "lstrip": True, "rstrip": True, "special": True}}
    write_json(folder, tokenizer_config={"add_prefix_space": True, "added_tokens_decoder": added})


def like_llama(folder, symbols=(), **config):
    train(folder, user_defined_symbols=list(symbols))
    write_json(folder, tokenizer_config={"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **config})


def saved_again(make):
    def save(folder):
        make(folder)
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder)

    return save


FOLDERS = {
    "smollm2": lambda folder: copy_files(SMOLLM2, folder, "config.json", "tokenizer.json", "tokenizer_config.json"),
    "gpt2": lambda folder: copy_files(GPT2, folder, "config.json", "tokenizer.json", "tokenizer_config.json"),
    "gpt2 merges": like_gpt2,
    "opt merges": like_opt,
    "opt json": saved_again(like_opt),
    "phi merges": like_phi,
    "prefix space": with_prefix_space,
    "sentencepiece": like_llama,
    "sentencepiece json": saved_again(like_llama),
    "sentencepiece legacy": lambda folder: like_llama(folder, legacy=True, add_eos_token=True),
    "sentencepiece unspaced": lambda folder: like_llama(folder, add_prefix_space=False, add_bos_token=False),
    "sentencepiece symbols": lambda folder: like_llama(folder, symbols=["<tool>"]),
}


@pytest.fixture(scope="module", params=FOLDERS)
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    FOLDERS[request.param](folder)
    # For SmolLM2, AutoTokenizer departs from tokenizer.json; a test below says where.
    reader = PreTrainedTokenizerFast if request.param == "smollm2" else AutoTokenizer
    return load_tokenizer(folder), reader.from_pretrained(folder)


@given(text=TEXTS)
@example(text="a <tool> the<s> the  2024\t\t    x")
@settings(max_examples=100)
def test_ids_and_text_equal_transformers(pair, text):
    tokenizer, reference = pair
    ids = reference(text).input_ids
    assert tokenizer.encode(text) == ids
    assert tokenizer.encode(text, add_special_tokens=False) == reference(text, add_special_tokens=False).input_ids
    assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)


def test_smollm2_differs_from_auto_tokenizer_only_in_whitespace_before_a_number():
    """Transformers 5 drops the file's step that splits numbers off first, and so splits such a run elsewhere."""
    tokenizer, reference = load_tokenizer(find_folder(SMOLLM2)), AutoTokenizer.from_pretrained(SMOLLM2)

    @given(TEXTS.filter(lambda text: not any(char.isnumeric() for char in re.findall(r"(?<=\s\s).", text))))
    def check(text):
        assert tokenizer.encode(text) == reference(text).input_ids

    check()
    assert [tokenizer.decode([token]) for token in tokenizer.encode("a  12")] == ["a", "  ", "1", "2"]


def test_ids_past_the_tokenizer_give_no_text(pair):
    assert pair[0].decode([*pair[0].encode("the"), 60000]).strip() == "the"


def test_half_a_character_is_refused(pair):
    with pytest.raises(RequestError, match="character 1"):
        pair[0].encode("a\udce9")


@pytest.mark.parametrize("options", [{}, {"add_dummy_prefix": False}], ids=str)
def test_ids_equal_sentencepiece_itself(tmp_path, options):
    reference = train(tmp_path, **options)
    tokenizer = load_tokenizer(tmp_path)

    # Before a leading space, SentencePiece adds another and Transformers does not.
    @given(PLAIN.map(lambda text: "the" + text))
    def check(text):
        assert tokenizer.encode(text) == reference.encode(text, add_bos=True)

    check()


def test_gemmas_sentencepiece_model(tmp_path):
    special = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"}
    symbols = ["<start_of_turn>", "\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁"]
    reference = train(tmp_path, add_dummy_prefix=False, user_defined_symbols=symbols, **special)
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.special_tokens["bos_token"], tokenizer.special_tokens["eos_token"]) == ("<bos>", "<eos>")

    @given(st.lists(PLAIN | st.sampled_from(symbols), max_size=4).map("".join))
    def check(text):
        assert tokenizer.encode(text) == reference.encode(text, add_bos=True)
        assert tokenizer.decode(tokenizer.encode(text)) == text.replace("▁", " ")

    check()


@pytest.mark.parametrize("options", [{"model_type": "unigram", "vocab_size": 290}, {"normalization_rule_name": "nfkc"}])
def test_other_sentencepiece_models_are_refused(tmp_path, options):
    train(tmp_path, **options)
    with pytest.raises(CheckpointError, match=r"tokenizer\.model .* tokenizer\.json"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("gpt2", "tokenizer.json"),
        ("gpt2", "tokenizer_config.json"),
        ("gpt2 merges", "vocab.json"),
        ("gpt2 merges", "merges.txt"),
        ("sentencepiece", "tokenizer.model"),
    ],
)
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_cut_off_file_is_named(tmp_path, kind, name, share):
    FOLDERS[kind](tmp_path)
    content = (tmp_path / name).read_bytes()
    kept = content[: int(len(content) * share)]
    (tmp_path / name).write_bytes(kept.rpartition(b"\n")[0] if name == "merges.txt" else kept)
    with pytest.raises(CheckpointError, match=f"{name}.*cut off"):
        load_tokenizer(tmp_path)


def test_vocab_without_merges_is_refused(tmp_path):
    assert load_tokenizer(tmp_path) is None
    copy_files(GPT2, tmp_path, "vocab.json")
    with pytest.raises(CheckpointError, match=r"merges\.txt is missing"):
        load_tokenizer(tmp_path)
