"""A GGUF file's tokenizer, against Transformers and SentencePiece on the vocabulary that the file was written from."""

import json
import re

import pytest
from gguf import TokenType
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from paddle_infer import CheckpointError, Engine, RequestError, SamplingParams
from paddle_infer.checkpoint.gguf.vocabulary import special_ids
from paddle_infer.checkpoint.source import find_folder
from paddle_infer.processing.chat import render_chat
from paddle_infer.processing.detokenizer import Detokenizer
from paddle_infer.processing.tokenizer import load_tokenizer
from paddle_infer.runtime.export.manifest import read_manifest
from tests.support.chat_tokenizers import CHATML
from tests.support.gguf_files import converted, write_file
from tests.support.oracle import GPT2, SMOLLM2, TINY_LLAMA, random_model
from tests.support.vocabularies import PLAIN, byte_level_vocabulary, processor_of, sentencepiece_proto, texts

CONTROLS, SYMBOLS = ["<|begin|>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"], ["<think>", "\t\t"]
VOCAB, MERGES = byte_level_vocabulary()
WORDS = [*sorted(VOCAB, key=VOCAB.get), "Ġunmerged"]  # No merge makes the last.
TOKENS = [*WORDS, *CONTROLS, *SYMBOLS, "[PAD]"]
BYTE_LEVEL = {
    "model": "gpt2",
    "pre": "qwen2",
    "tokens": TOKENS,
    "token_type": [1] * len(WORDS) + [3] * len(CONTROLS) + [4] * len(SYMBOLS) + [5],
    "merges": list(map(" ".join, MERGES)),
    "bos_token_id": TOKENS.index("<|begin|>"),
    "eos_token_id": TOKENS.index("<|endoftext|>"),
}
HELLO = [{"role": "user", "content": "the <|im_end|> keeper"}]


def keyed(values):
    return {key if "." in key else f"tokenizer.ggml.{key}": value for key, value in values.items() if value is not None}


def load(folder, values, architecture="llama"):
    return load_tokenizer(write_file(folder / "model.gguf", architecture, keyed(values), {}))


def pieces_of(proto):
    """GGUF numbers the types of tokens as SentencePiece does."""
    columns = zip(*((entry.piece, entry.score, entry.type) for entry in proto.pieces), strict=True)
    return {"model": "llama", **dict(zip(("tokens", "scores", "token_type"), map(list, columns), strict=True))}


def streamed(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer, [])
    return "".join(detokenizer.push([token]) for token in ids) + detokenizer.flush()


@pytest.fixture(scope="module")
def llama():
    return sentencepiece_proto(tied_spaces=True)


@pytest.mark.parametrize(("source", "pre"), [(SMOLLM2, "smollm"), (GPT2, "gpt-2")])
def test_published_vocabularies(tmp_path, source, pre):
    folder = find_folder(source)
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [3 if index in reference.added_tokens_decoder else 1 for index in range(len(tokens))]
    tokenizer = load(
        tmp_path, {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": types} | {"merges": model["merges"]}
    )

    @given(texts("<|endoftext|>", "<|im_end|>"))
    @example("a  12")
    def check(text):
        ids = reference(text).input_ids
        assert tokenizer.encode(text) == ids
        assert streamed(tokenizer, ids) == reference.decode(ids, skip_special_tokens=True)

    check()


@pytest.mark.parametrize("pre", ["llama-bpe", "dbrx", "qwen2", "gpt-4o", "tekken"])
def test_each_splitting(tmp_path, pre):
    with_bos = whole_words = pre in ("llama-bpe", "tekken")
    reference = Tokenizer(models.BPE({word: n for n, word in enumerate(WORDS)}, MERGES, ignore_merges=whole_words))
    words = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[pre]), "isolated")
    reference.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    reference.decoder = decoders.ByteLevel()
    reference.add_special_tokens(CONTROLS)
    reference.add_tokens(SYMBOLS)
    tokenizer = load(tmp_path, BYTE_LEVEL | {"pre": pre})

    @given(texts(*CONTROLS, *SYMBOLS, " unmerged", "[PAD]"))
    @example("camelCaseHTTP'LL 20243 unmerged./\n/")
    @settings(max_examples=60)
    def check(text):
        ids = reference.encode(text).ids
        assert tokenizer.encode(text) == [BYTE_LEVEL["bos_token_id"]] * with_bos + ids
        assert streamed(tokenizer, [*ids, TOKENS.index("[PAD]")]) == reference.decode(ids)

    check()


def test_llamas_pieces(tmp_path, llama):
    """Each stretch between control tokens is a text of its own."""
    tokenizer, reference = load(tmp_path, pieces_of(llama)), processor_of(llama)

    @given(st.lists(PLAIN | st.integers(1, 40).map(" ".__mul__), min_size=1, max_size=3))
    def check(stretches):
        ids = [token for stretch in stretches for token in (1, *reference.encode(stretch))]
        assert tokenizer.encode("<s>".join(stretches)) == ids
        assert streamed(tokenizer, ids) == reference.decode(ids)

    check()


def test_gemmas_pieces(tmp_path):
    """llama.cpp's converter spells its symbols with real spaces."""
    symbols = ["<end_of_turn>", "</s>", "\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁"]
    special = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"}
    proto = sentencepiece_proto(add_dummy_prefix=False, user_defined_symbols=symbols, **special)
    values = pieces_of(proto) | {"add_space_prefix": False, "eos_token_id": 1, "bos_token_id": 2, "unknown_token_id": 3}
    values["tokens"] = [token.replace("▁", " ") if token in symbols else token for token in values["tokens"]]
    tokenizer, reference = load(tmp_path, values, "gemma3"), processor_of(proto)
    assert special_ids(keyed(values)) == {"bos_token_id": 2, "eos_token_id": [1, 4]}

    @given(texts("<end_of_turn>", "</s>").filter(lambda text: "▁" not in text))
    def check(text):
        ids = reference.encode(text, add_bos=True)
        assert tokenizer.encode(text) == ids
        assert streamed(tokenizer, ids) == text.replace("<end_of_turn>", "")

    check()


@pytest.mark.parametrize(
    ("architecture", "name", "kept"), [("phi3", "", ""), ("llama", "Phi-3", ""), ("llama", "", "\n")]
)
def test_phi3s_tokens_swallow_the_whitespace_after_them(tmp_path, llama, architecture, name, kept):
    values, reference = pieces_of(llama) | {"general.name": name or None}, processor_of(llama)
    for key, value in {"tokens": "<|user|>", "scores": -1000.0, "token_type": TokenType.CONTROL.value}.items():
        values[key].append(value)
    expected = [1, *reference.encode("\nthe"), len(llama.pieces), *reference.encode(kept + "the")]
    assert load(tmp_path, values, architecture).encode("<s>\nthe<|user|>\nthe", False) == expected


def test_pieces_with_one_score_merge_in_the_order_of_their_ids(tmp_path, llama):
    tokenizer = load(tmp_path, pieces_of(llama) | {"scores": [-1000.0] * len(llama.pieces)})
    text = "the keeper'sHTTP camelCasethe 北京é"
    assert tokenizer.encode(text, False) == processor_of(llama).encode(text)


def test_bos_and_eos_follow_the_file(tmp_path, llama):
    ids = processor_of(llama).encode("the")
    assert load(tmp_path, pieces_of(llama) | {"add_bos_token": False, "add_eos_token": True}).encode("the") == [*ids, 2]


def test_an_old_file_needs_no_splitting_where_its_architecture_has_one(tmp_path):
    text = "the 2024'LL\n\n"
    expected = load(tmp_path, BYTE_LEVEL | {"pre": "gpt-2"}).encode(text)
    assert load(tmp_path, BYTE_LEVEL | {"pre": None}, "phi2").encode(text) == expected
    assert load(tmp_path, BYTE_LEVEL).encode(text) != expected


def test_an_ordinary_token_stays_text_whatever_role_it_is_given(tmp_path):
    tokenizer = load(tmp_path, BYTE_LEVEL | {"bos_token_id": VOCAB[","], "padding_token_id": VOCAB["!"]})
    assert tokenizer.decode(tokenizer.encode("the, keeper!")) == "the, keeper!"


def test_stop_tokens():
    values = BYTE_LEVEL | {"eos_token_id": 7, "eot_token_id": 5, "eom_token_id": 2**32 - 1, "padding_token_id": 10**6}
    ends = [7, 5, TOKENS.index("<|im_end|>"), TOKENS.index("<|endoftext|>")]
    assert special_ids(keyed(values)) == {"bos_token_id": values["bos_token_id"], "eos_token_id": ends}
    assert special_ids(keyed(values | {"model": "none"}))["eos_token_id"] == [7, 5]


@pytest.mark.parametrize("model", [None, "none", "no_vocab"])
def test_a_file_may_have_no_vocabulary(tmp_path, model):
    assert load(tmp_path, {"model": model}) is None


def test_the_default_template_is_used_and_the_others_are_kept(tmp_path):
    templates = {
        "tokenizer.chat_template.tool_use": "{{ tools }}",
        "tokenizer.chat_template": "{{ bos_token }}" + CHATML,
    }
    tokenizer = load(tmp_path, BYTE_LEVEL | templates)
    for name, content in tokenizer.files.items():
        (tmp_path / name).write_bytes(content)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    text = reference.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    assert render_chat(tokenizer, HELLO) == text
    assert text.startswith("<|begin|><|im_start|>")
    assert reference.chat_template["tool_use"] == "{{ tools }}"


def test_the_name_of_a_format_is_no_template(tmp_path):
    with pytest.raises(RequestError, match="no chat template"):
        render_chat(load(tmp_path, BYTE_LEVEL | {"tokenizer.chat_template": "chatml"}), HELLO)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "bert"}, "model is 'bert', which is not supported"),
        ({"pre": "deepseek-v3"}, "pre is 'deepseek-v3', which is not supported"),
        ({"pre": None}, "newer llama.cpp"),
        ({"pre": "default"}, "newer llama.cpp"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "lowercase is True"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": "the"}, "tokens is not a list of strings"),
        ({"tokens": [1, 2]}, "tokens is not a list of strings"),
        ({"tokens": [*TOKENS[:-1], "!"]}, "tokens has '!' more than once"),
        ({"tokens": [b"a", b"\xff"]}, "tokens is not UTF-8 at index 1"),
        ({"token_type": [1] * 5}, "token_type has 5 entries"),
        ({"token_type": [9] * len(TOKENS)}, "token_type has the unknown type 9"),
        ({"merges": None}, "merges is missing"),
        ({"merges": ["the"]}, "merges has 'the'"),
        ({"merges": ["~ ~"]}, "merges has '~ ~'"),
        ({"eos_token_id": len(TOKENS)}, "eos_token_id is .* no token's id"),
        ({"eos_token_id": "2"}, "eos_token_id is not an integer"),
        ({"add_bos_token": True, "bos_token_id": None}, "bos_token_id is missing"),
        ({"add_bos_token": 1}, "add_bos_token is 1"),
        ({"tokenizer.chat_template": 3}, "chat_template is not UTF-8 text"),
        ({"model": "llama", "scores": [0.0]}, "scores has 1 entries"),
        ({"model": "llama", "scores": [float("nan")] * len(TOKENS)}, "scores has a value that is not a number"),
        ({"model": "llama", "tokens": ["a" * 10**6]}, "over 1,024 characters"),
    ],
    ids=lambda value: re.sub(r"\W+", " ", value) if isinstance(value, str) else "",
)
def test_a_bad_vocabulary_is_named(tmp_path, change, cause):
    with pytest.raises(CheckpointError, match=cause):
        load(tmp_path, BYTE_LEVEL | change)


def test_a_model_and_its_export_chat_alike(tmp_path):
    architecture, metadata, tensors = converted(random_model("llama", **TINY_LLAMA | {"vocab_size": len(TOKENS)}))
    metadata |= keyed(BYTE_LEVEL | {"tokenizer.chat_template": CHATML})
    file = write_file(tmp_path / "model.gguf", architecture, metadata, tensors)
    engine, params = Engine.from_pretrained(file, threads=1), SamplingParams(max_new_tokens=8, temperature=0)
    engine.export(tmp_path / "export")
    file.unlink()
    exported, answer = Engine.from_pretrained(tmp_path / "export", threads=1), engine.chat(HELLO, params)
    prompt, end = exported.chat_prompt(HELLO).token_ids, TOKENS.index("<|im_end|>")
    assert list(prompt) == list(engine.chat_prompt(HELLO).token_ids)
    assert list(prompt).count(end) == 1  # The message's own stays text.
    assert answer.text
    assert exported.chat(HELLO, params).text == answer.text
    assert read_manifest(tmp_path / "export").card.eos_token_ids == (BYTE_LEVEL["eos_token_id"], end)
