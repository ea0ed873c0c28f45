import gc
import re
import shutil
import weakref

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from paddle_infer import Engine
from paddle_infer.layers.linear import FusedLinear
from paddle_infer.ops.library import MissingLibraryError
from paddle_infer.ops.native.backend import CpuBackend
from paddle_infer.ops.native.weights import PackedWeights
from paddle_infer.runtime.dynamic import DynamicRunner
from paddle_infer.runtime.export.predictor import PredictorRunner
from paddle_infer.verification.passage import built_in_prose
from tests.support import vision
from tests.support.checkpoints import ABSENT, edit_json, edit_tensors, save_tiny
from tests.support.command import assert_refused, run_command
from tests.support.encoder_models import save_embedder, save_reranker
from tests.support.oracle import reference_logits
from tests.support.paddleocr import respell_as_published

CONTEXT = 48


def verify(folder, *options, only=None):
    skipped = [
        word for check in ("backends", "export", "quality") if only and check != only for word in ("--skip", check)
    ]
    return run_command("verify", "--model", folder, "--threads", 1, "--tokens", 100, *skipped, *options)


def section(outcome, check):
    """A check's status and lines, as one line."""
    return " ".join(re.search(rf"^{check} (.*\n( .*\n)*)", outcome.out, re.MULTILINE)[1].split())


def assert_fails(outcome, check, *words):
    assert outcome.code == 1 and f"Failed: {check}." in outcome.out, outcome
    assert all(word in section(outcome, check) for word in words), outcome.out


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """The command collects garbage before each load, which would walk all of Torch and Transformers."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verified")
    reference = save_tiny(folder, "llama", num_hidden_layers=3, max_position_embeddings=CONTEXT)
    words = ["?", *dict.fromkeys(re.findall(r"\w+", built_in_prose()))][:211]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    gc.freeze()
    return folder, reference, tokenizer


@pytest.fixture(scope="module")
def folder(saved):
    return saved[0]


@pytest.fixture(scope="module")
def exported(folder, tmp_path_factory):
    export = tmp_path_factory.mktemp("export")
    Engine.from_pretrained(folder, backend="cpu").export(export)
    return export


@pytest.fixture(scope="module")
def idefics(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics")
    vision.build("idefics", folder)
    return folder


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def test_a_healthy_model_passes_with_one_model_in_memory(folder, monkeypatch):
    loaded, most = weakref.WeakSet(), []

    def counting(original):
        def build(self, *arguments, **options):
            most.append(len(loaded))
            original(self, *arguments, **options)
            loaded.add(getattr(self, "model", self))

        return build

    for runner in (DynamicRunner, PredictorRunner):
        monkeypatch.setattr(runner, "__init__", counting(runner.__init__))
    gc.disable()
    try:
        outcome = verify(folder)
    finally:
        gc.enable()
    assert outcome.code == 0 and outcome.out.endswith("No check failed.\n"), outcome
    assert section(outcome, "tensors").startswith("ok 30 stored: 30 used, 0 skipped")
    assert section(outcome, "backends").startswith("ok cpu and portable") and section(outcome, "export")[:2] == "ok"
    assert {"int8", "int4", "uint4"} <= set(section(outcome, "quality").split())
    assert "Loading" in outcome.err and "Loading" not in outcome.out
    assert most == [0] * 7


@pytest.mark.parametrize("weights", ["float16", "bfloat16", "int8", "int4", "uint4"])
def test_healthy_backends_agree_in_every_format(folder, weights):
    outcome = verify(folder, "--weights", weights, only="backends")
    assert outcome.code == 0 and section(outcome, "backends").startswith("ok"), outcome


def test_spare_tensors_are_listed_with_their_reasons(tmp_path):
    save_tiny(tmp_path, "llama", tie_word_embeddings=True)
    rotary = {f"model.layers.{layer}.self_attn.rotary_emb.inv_freq": torch.ones(5) for layer in range(2)}
    edit_tensors(tmp_path, lambda state: state | rotary | {"lm_head.weight": state["model.embed_tokens.weight"]})
    report = section(verify(tmp_path, only="tensors"), "tensors")
    assert "23 stored: 20 used, 3 skipped" in report
    assert "1 x tied copy of the embedding: lm_head.weight" in report and "2 x rotary buffer" in report


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"model.norm.weight": None, "extra": torch.ones(1)},
            ["missing tensor model.norm.weight", "unexpected", "extra"],
        ),
        ({"model.norm.weight": torch.ones(3)}, ["model.norm.weight", "[3]", "[54]"]),
        ({"model.norm.weight": torch.full([54], torch.nan)}, ["model.norm.weight", "non-finite"]),
    ],
)
def test_a_bad_tensor_is_named(folder, tmp_path, changes, words):
    damaged = copy_of(folder, tmp_path)
    edit_tensors(damaged, lambda state: {key: value for key, value in (state | changes).items() if value is not None})
    assert_fails(verify(damaged), "tensors", *words)


@pytest.mark.parametrize("size", [3, 40, 211])
def test_a_tokenizer_that_does_not_fit_fails(folder, exported, tmp_path, size):
    """Only the one of 40 tokens can spell any of the prose."""
    vocab = {chr((97 if size == 40 else 0x4E00) + index): index for index in range(size)}
    for source in (folder, exported):
        changed = shutil.copytree(source, tmp_path / source.name)
        Tokenizer(models.BPE(vocab, [])).save(str(changed / "tokenizer.json"))
        words = ["no tokens"] if size == 211 else [f"has {size} tokens", "211"]
        assert_fails(verify(changed, only="tensors"), "tokenizer", *words)


def corrupt_native(monkeypatch, is_target, factor):
    """Scales the chosen matrices as the native backend stores them."""
    store = PackedWeights.store_matrix

    def store_wrongly(self, name, layer, values, *others):
        store(self, name, layer, values * np.float32(factor) if is_target(name, layer, values) else values, *others)

    monkeypatch.setattr(PackedWeights, "store_matrix", store_wrongly)


@pytest.mark.parametrize(
    ("weights", "matrix", "layer", "factor"),
    [
        ("float32", "attention.input", 0, 1.002),
        ("float32", "feed_forward.output", 2, 1.002),
        ("int8", "attention.output", 1, 1.3),
        ("int4", "feed_forward.input", 2, 1.2),
    ],
)
def test_a_wrong_matrix_is_traced_to_its_layer(folder, monkeypatch, weights, matrix, layer, factor):
    corrupt_native(monkeypatch, lambda *stored: stored[:2] == (f"{matrix}.weight", layer), factor)
    outcome = verify(folder, "--weights", weights, only="backends")
    assert_fails(outcome, "backends", f"first differ in layer {layer}")
    assert "also over" not in outcome.out


@pytest.mark.parametrize(("is_head", "place"), [(False, "embedding"), (True, "final norm and head")])
def test_one_wrong_row_of_the_vocabulary_is_found(folder, monkeypatch, is_head, place):
    store = FusedLinear.store

    def store_wrongly(self, name, layer, values, slot):
        if self.backend.name == "cpu" and name == "matrix.weight" and bool(self._norm) == is_head:
            values = np.concatenate([values[:-1], -values[-1:]])
        store(self, name, layer, values, slot)

    monkeypatch.setattr(FusedLinear, "store", store_wrongly)
    assert_fails(verify(folder, only="backends"), "backends", f"first differ in {place}")


def test_a_fault_of_the_whole_stack_fails_too(folder, monkeypatch):
    bind = CpuBackend.transformer

    def bind_wrongly(self, spec, *others):
        run = bind(self, spec, *others)
        return run if spec.layers == 1 else lambda *inputs: run(*inputs) + 0.1

    monkeypatch.setattr(CpuBackend, "transformer", bind_wrongly)
    assert_fails(verify(folder, only="backends"), "backends", "as a whole")


def test_an_image_model_is_traced_through_its_tower(idefics, monkeypatch):
    corrupt_native(monkeypatch, lambda name, layer, values: (layer, values.shape) == (1, (35, 51)), 1.01)
    outcome = verify(idefics, only="backends")
    assert_fails(outcome, "backends", "first differ in vision layer 1", "image features differ")
    assert "also over" not in outcome.out and "2 x part of the image tower" in section(outcome, "tensors")


def test_a_tower_of_patches_passes_and_a_fault_in_it_is_traced(tiny_paddleocr, tmp_path, monkeypatch):
    respell_as_published(folder := shutil.copytree(tiny_paddleocr[0], tmp_path / "published"))
    outcome = verify(folder, "--skip", "quality")
    assert outcome.code == 0 and "1 x second table of positions" in section(outcome, "tensors"), outcome
    second = tiny_paddleocr[1].model.visual.vision_model.encoder.layers[1].mlp.fc2.weight.detach().numpy()
    corrupt_native(monkeypatch, lambda name, layer, values: np.array_equal(values, second), 1.01)
    outcome = verify(folder, only="backends")
    assert_fails(outcome, "backends", "first differ in vision layer 1", "image features differ")
    assert "also over" not in outcome.out


@pytest.fixture(scope="module")
def with_encoders(tmp_path_factory, tiny_t5, tiny_blip2_t5):
    return {
        "t5": tiny_t5[0],
        "blip-2": tiny_blip2_t5[0],
        "embedder": save_embedder(tmp_path_factory.mktemp("embedder"), "mpnet"),
        "decoder": save_embedder(tmp_path_factory.mktemp("decoder"), "qwen3", "lasttoken"),
        "reranker": save_reranker(tmp_path_factory.mktemp("reranker")),
    }


@pytest.mark.parametrize(
    ("kind", "skipped"),
    [("t5", "quality"), ("blip-2", "export"), ("embedder", "quality"), ("decoder", "export"), ("reranker", "export")],
)
def test_healthy_models_with_encoders_pass(with_encoders, kind, skipped):
    outcome = verify(with_encoders[kind], "--weights", "int8", "--skip", skipped)
    assert outcome.code == 0 and outcome.out.endswith(f"No check failed. Skipped: {skipped}.\n"), outcome


@pytest.mark.parametrize(
    ("kind", "matrix", "place"),
    [
        ("t5", "cross_attention.output", "layer 1"),
        ("t5", "attention.output", "encoder layer 1"),
        ("embedder", "feed_forward.output", "layer 1"),
        ("reranker", "attention.output", "layer 1"),
    ],
)
def test_a_wrong_matrix_is_traced_in_models_with_encoders(with_encoders, monkeypatch, kind, matrix, place):
    corrupt_native(monkeypatch, lambda *stored: stored[:2] == (f"{matrix}.weight", 1), 1.01)
    assert_fails(verify(with_encoders[kind], only="backends"), "backends", f"first differ in {place}")


def test_an_embedders_cosine_is_that_of_its_vectors(with_encoders, tmp_path):
    folder, text = with_encoders["embedder"], "the quick brown fox"
    (tmp_path / "own.txt").write_text(text)
    exact, rounded = (Engine.from_pretrained(folder, weights).embed([text])[0] for weights in ("float32", "int4"))
    report = section(verify(folder, "--weights", "int4", "--text", tmp_path / "own.txt", only="quality"), "quality")
    assert float(report.split()[-1]) == pytest.approx(exact @ rounded, abs=1e-5) and exact @ rounded < 0.9999


def changed_export(exported, tmp_path, file, old, new):
    changed = copy_of(exported, tmp_path)
    content = (changed / file).read_bytes()
    assert old in content and len(old) == len(new)
    (changed / file).write_bytes(content.replace(old, new))
    return changed


def test_a_changed_weight_of_an_export_is_traced_to_its_layer(saved, exported, tmp_path):
    folder, reference, _ = saved
    assert verify(folder, "--export", exported, only="export").code == 0
    gain = reference.model.layers[1].post_attention_layernorm.weight.detach().numpy()
    changed = changed_export(exported, tmp_path, "model.pdiparams", gain.tobytes(), (2 * gain).tobytes())
    assert_fails(verify(folder, "--export", changed, only="export"), "export", "first differ in layer 1 logits")


def test_a_changed_program_is_traced_by_the_cache(folder, exported, tmp_path):
    changed = changed_export(exported, tmp_path, "model.json", b"activation=silu", b"activation=relu")
    outcome = verify(folder, "--export", changed, only="export")
    assert_fails(outcome, "export", "in layer 0, or the keys and values of layer 1", "all weights are equal")


def test_an_export_alone_is_checked_by_its_checksums(folder, exported, tmp_path):
    changed = changed_export(exported, tmp_path, "tokenizer.json", b'"the"', b'"thy"')
    (changed / "README.md").write_text("Mine")
    report = section(verify(changed, only="export"), "export")
    assert report.startswith("ok its programs and weights are whole")
    assert "README.md was added, tokenizer.json was changed" in report

    shutil.copy(exported / "tokenizer.json", changed)
    program = changed / "model.json"
    program.write_bytes(program.read_bytes().replace(b"Linear", b"linear"))  # It changes no logit.
    assert_fails(verify(changed), "export", "model.json is damaged")
    assert_fails(verify(folder, "--export", changed, only="export"), "export", "model.json does not have its checksum")

    edit_json(changed / "paddle_infer.json", checksums=ABSENT)
    report = section(verify(changed, only="export"), "export")
    assert report.startswith("ok") and "could not be checked" in report and "whole" not in report


def test_an_export_that_is_cut_off_or_of_another_model_fails(folder, tiny_folder, exported, tmp_path):
    assert_fails(verify(tiny_folder, "--export", exported, only="export"), "export", "context_length is 48, not 512")
    damaged = copy_of(exported, tmp_path)
    (damaged / "model.pdiparams").write_bytes(b"")
    assert_fails(verify(damaged), "export", "cut off")


def log_probabilities(logits_of, ids):
    windows = [ids[start : start + CONTEXT] for start in range(0, len(ids) - 1, CONTEXT - 1)]
    return torch.cat([torch.tensor(logits_of(window))[:-1] for window in windows]).double().log_softmax(-1)


def test_kl_and_perplexity_are_those_of_transformers(saved, exported, tmp_path):
    folder, reference, tokenizer = saved
    text = built_in_prose()[300:1500]
    (tmp_path / "own.txt").write_text(text, "utf-16")
    ids = tokenizer.encode(text).ids[:100]
    engine = Engine.from_pretrained(folder, "int4")
    exact = log_probabilities(lambda window: reference_logits(reference, window), ids)
    rounded = log_probabilities(lambda window: engine.logits([window])[0], ids)
    perplexities = [torch.nn.functional.nll_loss(each, torch.tensor(ids[1:])).exp().item() for each in (exact, rounded)]
    divergence = torch.nn.functional.kl_div(rounded, exact, log_target=True, reduction="batchmean").item()

    report = section(verify(folder, "--weights", "int4", "--text", tmp_path / "own.txt", only="quality"), "quality")
    figures = re.search(r"first 100 tokens of \S+own.txt .* float32 \S+ (\S+) int4 \S+ (\S+) (\S+)", report).groups()
    assert float(figures[1]) == pytest.approx(divergence, rel=5e-3)  # It is printed to three digits.
    assert [float(figures[0]), float(figures[2])] == pytest.approx(perplexities, abs=0.01)

    alone = verify(exported, "--text", tmp_path / "own.txt")
    assert alone.code == 0 and alone.out.endswith("No check failed. Skipped: tensors, backends.\n")
    assert f"perplexity {figures[0]} " in section(alone, "quality") and section(alone, "export").startswith("ok")


def test_without_native_ops_or_a_tokenizer_it_says_what_is_left_out(tiny_folder, monkeypatch):
    def fail():
        raise MissingLibraryError("The native ops were not built")

    monkeypatch.setattr("paddle_infer.ops.native.backend.load_library", fail)
    monkeypatch.setattr("paddle_infer.ops.selection._warn_once", lambda message: None)
    outcome = verify(tiny_folder, "--skip", "export", "--weights", "int8")
    assert outcome.code == 0 and section(outcome, "backends").startswith("skipped the native ops are not installed")
    assert "100 random token ids" in section(outcome, "quality") and "no tokenizer" in section(outcome, "quality")


def test_bad_requests_are_refused(folder, tiny_folder, exported, tmp_path):
    for name, content in {"empty": b" \n", "latin": b"caf\xe9 au lait", "word": b"river"}.items():
        (tmp_path / name).write_bytes(content)
        assert_refused(verify(folder, "--text", tmp_path / name), name)
    assert_refused(verify(folder, "--text", tmp_path / "absent"), "absent", "--text")
    assert_refused(verify(tiny_folder, "--text", tmp_path / "word"), "no tokenizer")
    assert_refused(verify(folder, "--export", folder), "paddle_infer.json")
    assert_refused(verify(exported, "--export", exported), "checkpoint")
    assert_refused(verify(folder, "--export", exported, "--weights", "int8"), "float32", "--weights")
    assert_refused(verify(folder, "--skip", "all"), "backends, export, quality")
    unknown = copy_of(folder, tmp_path)
    edit_json(unknown / "config.json", model_type="mamba")
    outcome = verify(unknown)
    assert (outcome.code, outcome.out) == (2, "") and "mamba" in outcome.err
