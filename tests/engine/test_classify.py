"""`classify` against sums over whole sequences of logits, each computed by itself."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers

from paddle_infer import Engine, Prompt, RequestError
from paddle_infer.checkpoint.source import find_folder
from paddle_infer.generation.label_tree import LabelTree
from paddle_infer.generation.labels import MAX_LABELS
from tests.support.chat_tokenizers import CHATML, save_tokenizer, trained
from tests.support.checkpoints import save_tiny
from tests.support.oracle import SMOLLM2
from tests.support.vision import build, random_image

CONTEXT = 96
LABELS = ["cat", "cat said", "cat said no", "cat sat", "the", "them", "user", "q"]


def save(folder, tokenizer, **config):
    save_tiny(folder, "llama", vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=CONTEXT)
    save_tokenizer(folder, tokenizer, **config)
    return folder


@pytest.fixture(scope="module", params=["byte_level", "metaspace", "prepend"])
def model(request, tmp_path_factory):
    tokenizer = trained(request.param)
    return Engine.from_pretrained(save(tmp_path_factory.mktemp("labels"), tokenizer), "float32", "cpu"), tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("labels"), trained("byte_level"))


def brute_force(engine, tokenizer, prompt, labels, spaces):
    """The probability of each label, before normalising. It tokenizes each prompt and label as one text."""
    head, chances = tokenizer.encode(prompt).ids, {}
    for label, space in itertools.product(labels, spaces):
        ids = tokenizer.encode(prompt + space + label).ids
        assert ids[: len(head)] == head
        logits = engine.logits(ids)[0].astype(np.float64)
        table = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        chances[label, tuple(ids)] = math.prod(table[at - 1, ids[at]] for at in range(len(head), len(ids)))
    own = {}
    for label, ids in sorted(chances, key=lambda key: -len(key[1])):
        own[label, ids] = chances[label, ids] - sum(own[key] for key in own if key[1][: len(ids)] == ids)
    return {label: sum(own[key] for key in own if key[0] == label) for label in labels}


def assert_equals(result, chances, rel=1e-4):
    total = sum(chances.values())
    assert list(result.probabilities) == list(chances)
    assert result.probabilities == pytest.approx({label: chances[label] / total for label in chances}, rel=rel, abs=0)
    assert result.coverage == pytest.approx(total, rel=rel)
    assert result.label == max(chances, key=chances.get)


@pytest.mark.parametrize(
    ("prompt", "read_as", "spaces"),
    [
        ("the Z", "the Z", [" "]),
        ("the Z?", "the Z?", [" "]),
        ("the Z ", "the Z", [" "]),
        ("the Z\n", "the Z\n", [""]),
        ('the Z "', 'the Z "', ["", " "]),
    ],
)
def test_probabilities_equal_a_brute_force_sum(model, prompt, read_as, spaces):
    engine, tokenizer = model
    (result,) = engine.classify(prompt, LABELS)
    assert_equals(result, brute_force(engine, tokenizer, read_as, LABELS, spaces))
    assert result.prompt_tokens == len(tokenizer.encode(read_as).ids)
    assert engine.classify(tokenizer.encode(prompt).ids, LABELS) == [result]


@settings(max_examples=25)
@example(["x", "xy", "xyz", "xyzx"], 31)
@given(st.lists(st.text("xyz", min_size=1, max_size=6), min_size=2, max_size=8, unique=True), st.integers(1, 70))
def test_any_tree_of_labels_after_any_length_of_prompt(model, labels, length):
    engine, tokenizer = model
    assert_equals(engine.classify("Z" * length, labels)[0], brute_force(engine, tokenizer, "Z" * length, labels, [" "]))


def test_the_space_before_a_label_of_another_script_may_be_absent(load, folder):
    engine, labels = load(source=folder), ["好", "不好"]
    assert_equals(engine.classify("Z:", labels)[0], brute_force(engine, trained("byte_level"), "Z:", labels, ["", " "]))


def test_whitespace_around_a_label_changes_only_its_name(load, folder):
    plain, padded = (load(source=folder).classify("Z", labels)[0] for labels in (["x", "yz"], [" x", "yz\n"]))
    assert padded.probabilities == {" x": plain.probabilities["x"], "yz\n": plain.probabilities["yz"]}


def test_a_longer_label_wins_when_the_model_goes_on_to_it():
    tree = LabelTree([("bug", [5]), ("bug report", [5, 6]), ("other", [7])])
    result = tree.classification([0, *np.log([0.4, 0.3, 0.1])], 1)
    assert result.probabilities == pytest.approx({"bug": 0.2, "bug report": 0.6, "other": 0.2})
    assert (result.label, result.coverage) == ("bug report", pytest.approx(0.5))


def test_labels_too_unlikely_for_a_float_are_still_compared():
    result = LabelTree([("a", [1]), ("b", [2])]).classification([0, -2000, -2000 + math.log(3)], 1)
    assert result.probabilities == pytest.approx({"a": 0.25, "b": 0.75})


def test_the_prompt_and_shared_tokens_are_computed_once(load, folder):
    engine = load(source=folder, prefix_caching=False)
    engine.classify("Z" * 40 + "\n", ["x", "y", "z"])
    assert (engine.info.steps, engine.info.tokens_computed) == (1, 41)
    engine.classify("Z" * 40 + "\n", ["xxxx", "xxxy", "yzz"])
    assert (engine.info.steps, engine.info.tokens_computed) == (1 + 2, 41 + 41 + 3 + 2)


@pytest.mark.parametrize("options", [{}, {"step_tokens": 3}, {"blocks": 3}, {"blocks": 3, "prefix_caching": False}])
def test_batches_chunks_and_preemption_change_no_bit(load, folder, options):
    prompts, labels = ["Z" * length for length in (30, 64, 5, 33)], [*LABELS, "xyz" * 5]
    alone, engine = load(source=folder), load(source=folder, **options)
    assert engine.classify(prompts, labels) == [alone.classify(prompt, labels)[0] for prompt in prompts]
    assert bool(engine.info.preemptions) == ("blocks" in options)


def test_embeddings_stand_for_a_prompt(load, folder):
    engine = load(source=folder)
    prompt = Prompt(embeds=np.ones((3, engine._runner.card.embedding_width)))
    chance = {label: sum(math.exp(sum(engine.score(prompt, gap + label)[0])) for gap in ("", " ")) for label in "xy"}
    assert_equals(engine.classify(prompt, ["x", "y"])[0], chance)


@pytest.mark.parametrize("family", ["paligemma", "idefics"])
def test_labels_see_the_image(load, tmp_path, family):
    build(family, tmp_path)
    engine, labels = load(source=tmp_path), ["cat", "dog"]
    prompt = Prompt(text="What is it?", images=[random_image(0)])
    space = "" if family == "paligemma" else " "  # Its prompts end with a line break.
    chances = {label: math.exp(sum(engine.score(prompt, space + label)[0])) for label in labels}
    assert_equals(engine.classify(prompt, labels)[0], chances)


THOUGHT = "<think>\n\n</think>\n\n"
SWITCHED = "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"


@pytest.mark.parametrize(
    ("ending", "options", "thought"),
    [
        ("", None, ""),
        ("{{ '<think>\\n' }}", None, THOUGHT),
        (SWITCHED, None, THOUGHT),
        (SWITCHED, {"enable_thinking": False}, THOUGHT),
    ],
)
def test_a_chats_labels_are_scored_where_the_answer_starts(load, tmp_path, ending, options, thought):
    tokenizer, labels = trained("byte_level"), ["x", "yz"]
    engine = load(source=save(tmp_path, tokenizer, chat_template=CHATML + ending))
    prompt = engine.chat_prompt([{"role": "user", "content": "Z"}], template_options=options)
    text = f"<|im_start|>user\nZ<|im_end|>\n<|im_start|>assistant\n{thought}"
    assert_equals(engine.classify(prompt, labels)[0], brute_force(engine, tokenizer, text, labels, [""]))


def test_classify_iter_is_lazy_and_yields_errors_in_place(load, folder):
    engine = load(source=folder)
    outcomes = engine.classify_iter(itertools.cycle(["Z", "", " "]), iter(["x", "y"]))
    first, second, third = itertools.islice(outcomes, 3)
    outcomes.close()
    assert [first, third] == engine.classify(["Z", " "], ["x", "y"])
    assert isinstance(second, RequestError) and "empty" in str(second)


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ("yes,no", "list of strings"),
        (None, "list of strings"),
        (["yes"], "at least two"),
        ([1, 2], "1 is not"),
        (["yes", " "], "empty"),
        (["yes", "yes "], "'yes' is given twice"),
        (["yes", "no<|im_end|>"], "special token <|im_end|>"),
        (["yes", "\ud800"], "not valid Unicode"),
        (["yes", "x" * (CONTEXT + 1)], "A label has"),
        (map(str, itertools.count()), f"more than {MAX_LABELS}"),
    ],
)
def test_bad_labels_are_refused_before_any_prompt(load, folder, labels, words):
    with pytest.raises(RequestError) as refusal:
        load(source=folder).classify_iter([], labels)
    assert words in str(refusal.value)


def test_labels_with_the_same_tokens_are_refused(load, tmp_path):
    tokenizer = trained("byte_level")
    tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(RequestError, match="'Yes' and 'yes' have the same tokens"):
        load(source=save(tmp_path, tokenizer)).classify("Z", ["Yes", "yes"])


def test_the_last_token_of_a_label_needs_no_room(load, folder):
    engine, prompts = load(source=folder), ["Z", "Z" * (CONTEXT - 1) + "\n"]
    assert engine.classify(prompts, ["x", "y"])[1].prompt_tokens == CONTEXT
    with pytest.raises(RequestError, match=f"Prompt 1: .* longest label has {CONTEXT + 1} tokens"):
        engine.classify(prompts, ["x", "yy"])


def test_a_model_without_a_tokenizer_says_so(engine):
    with pytest.raises(RequestError, match="no tokenizer, which classify needs"):
        engine.classify([1, 2], ["x", "y"])


def test_smollm2_finishes_a_name_that_starts_like_another_label(smollm2):
    tokenizer = Tokenizer.from_file(str(find_folder(SMOLLM2) / "tokenizer.json"))
    prompt, labels = "The Statue of Liberty stands in the harbor of", ["New", "New York", "New Orleans", "Paris"]
    (result,) = smollm2.classify(prompt + " ", labels)
    assert result.label == "New York"
    assert_equals(result, brute_force(smollm2, tokenizer, prompt, labels, [" "]), rel=1e-3)
