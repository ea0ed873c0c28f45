"""Exports that carry the op library and a script, and run where there is only Paddle."""

import ctypes
import json
import runpy
import shutil
import subprocess
import sys
from unittest import mock

import paddle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import Engine
from paddle_infer.errors import ExportError
from paddle_infer.ops.library import library_path, load_library
from tests.support import phi3
from tests.support.command import assert_refused, run_command, run_python
from tests.support.encoder_models import save_embedder
from tests.support.oracle import reference_greedy

LIBRARY = library_path().name
TEXTS = ["the cat is on a mat of wool, as cats often are in a quiet room", "yes"]
WITHOUT_OUR_PACKAGES = (
    "import runpy, sys; sys.modules.update(paddle_infer=None, tokenizers=None); del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def import_script(folder):
    """This process has the installed ops, and Paddle takes no second copy. The script gets those."""
    script = runpy.run_path(str(folder / "run.py"))["main"].__globals__
    script["ctypes"] = mock.Mock(CDLL=mock.Mock(return_value=load_library()), c_char_p=ctypes.c_char_p)
    script["_register_once"] = mock.Mock()
    return script


def run_main(script, *arguments):
    with mock.patch("sys.argv", ["run.py", "--threads", "1", *arguments]):
        script["main"]()


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """A Phi-3, as its switch of rotary tables asks the most of the script."""
    source, folder = tmp_path_factory.mktemp("phi3"), tmp_path_factory.mktemp("bundle")
    model = phi3.save_phi3(source, max_position_embeddings=80)
    outcome = run_command("export", "--model", source, "--output", folder, "--weights", "float32", "--bundle-ops")
    assert outcome.code == 0 and "with the ops and run.py" in outcome.err, outcome
    return folder, model


@pytest.fixture(scope="module")
def script(decoder):
    script = import_script(decoder[0])
    return script | {"step": script["load_program"](threads=1)}


@pytest.fixture
def copied(decoder, tmp_path):
    return shutil.copytree(decoder[0], tmp_path / "moved é")


def until_stop(tokens, stop=2):
    return tokens[: tokens.index(stop) + 1] if stop in tokens else tokens


def test_a_moved_folder_generates_without_paddle_infer(decoder, copied, tmp_path):
    prompts = [" ".join(map(str, prompt)) for prompt in phi3.PROMPTS]
    flags = ["--max-new-tokens", 6, "--threads", 1]
    outcome = run_python("-c", WITHOUT_OUR_PACKAGES, copied / "run.py", *flags, *prompts, cwd=tmp_path)
    assert outcome.code == 0, outcome
    expected = [until_stop(reference_greedy(decoder[1], prompt, 6)) for prompt in phi3.PROMPTS]
    assert [json.loads(line)["token_ids"] for line in outcome.out.splitlines()] == expected


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 50), min_size=1, max_size=80), max_size=3), st.integers(1, 9))
def test_any_batch_gets_the_tokens_of_transformers(decoder, script, prompts, count):
    prompts = [(prompt * 9)[:80] for prompt in prompts]  # Most would be short, and far from the context's end.
    expected = [until_stop(reference_greedy(decoder[1], prompt, min(count, 81 - len(prompt)))) for prompt in prompts]
    assert script["generate"](script["step"], prompts, count) == expected


def test_samples_follow_the_seed_and_top_p(script):
    def sample(**options):
        return script["generate"](script["step"], phi3.PROMPTS[:2], 8, **options)

    assert sample(temperature=5, seed=1) == sample(temperature=5, seed=1) != sample(temperature=5, seed=2)
    assert sample(temperature=5, top_p=1e-6) == sample()


def test_t5_answers_text_as_transformers_does(tiny_t5, tmp_path, capsys):
    source, model, tokenizer = tiny_t5
    Engine.from_pretrained(source, "float32", "cpu").export(tmp_path, bundle_ops=True)
    script = import_script(tmp_path)
    run_main(script, "--text", "--max-new-tokens", "5", *TEXTS)
    for text, line in zip(TEXTS, capsys.readouterr().out.splitlines(), strict=True):
        prompt = torch.tensor([tokenizer(text).input_ids])
        ids = model.generate(prompt, max_new_tokens=5, use_cache=False)[0, 1:].tolist()
        answer = json.loads(line)
        assert (answer["token_ids"], answer["text"]) == (ids, tokenizer.decode(ids, skip_special_tokens=True))
    with mock.patch.dict(sys.modules, tokenizers=None), pytest.raises(ValueError, match="needs the package tokenizers"):
        run_main(script, "--text", "yes")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["The capital"], "not a list of token ids. For text, add --text"),
        (["--text", "The capital"], "has no tokenizer"),
        (["1", ""], "Prompt 2 has 0 tokens"),
        (["1 " * 81], "Prompt 1 has 81 tokens, but the model takes from 1 to 80"),
        (["[1, 99999999999]"], "a token id that is not from 0 to"),
        (["1", "--max-new-tokens", "0"], "max_new_tokens must be at least 1"),
        (["1", "--temperature", "nan"], "temperature from 0"),
    ],
)
def test_bad_input_is_named(script, arguments, message):
    with pytest.raises(ValueError, match=message):
        run_main(script, *arguments)


def test_another_paddle_release_is_refused_before_the_library_loads(copied):
    script, release = import_script(copied), paddle.__version__
    message = f"built for Paddle {release}, but this is Paddle 3.0.0. Install Paddle {release}"
    with mock.patch.object(paddle, "__version__", "3.0.0"), pytest.raises(ValueError, match=message):
        run_main(script, "1")
    script["ctypes"].CDLL.assert_not_called()


@pytest.mark.parametrize("name", [LIBRARY, "model.pdiparams"])
def test_a_file_that_is_cut_off_is_named(copied, name):
    (copied / name).write_bytes((copied / name).read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{name} is missing, cut off or changed"):
        run_main(import_script(copied), "1")


def test_the_library_names_no_folder_to_search(decoder):
    dynamic = subprocess.run(["readelf", "--dynamic", decoder[0] / LIBRARY], capture_output=True, text=True).stdout
    assert "libphi" in dynamic and "PATH" not in dynamic and "[/" not in dynamic


def test_the_engine_uses_nothing_that_is_bundled(decoder, copied):
    """In a new process, where no ops are loaded yet."""
    (copied / "run.py").write_text("raise SystemExit('The script ran.')")
    code = (
        "import sys; from paddle_infer import Engine, SamplingParams; engine = Engine.from_pretrained('.'); "
        "from paddle_infer import Prompt; params = SamplingParams(max_new_tokens=1); "
        "print(engine.generate([Prompt(token_ids=[5, 6])], params)[0].token_ids); "
        "print(*{line.split(maxsplit=5)[-1].strip() for line in open('/proc/self/maps') if 'infer_ops' in line})"
    )
    outcome = run_python("-c", code, cwd=copied, PYTHONPATH=str(library_path().parents[2]))
    assert outcome.out.splitlines() == [str(reference_greedy(decoder[1], [5, 6], 1)), str(library_path().resolve())]
    assert "not as it was exported" not in outcome.err


def test_an_export_replaces_a_bundle_that_was_imported(engine, copied):
    (copied / "__pycache__").mkdir()
    engine.export(copied)
    assert not (copied / "run.py").exists() and not (copied / LIBRARY).exists()


def test_an_embedder_gets_the_ops_and_a_warning(tmp_path, caplog):
    Engine.from_pretrained(save_embedder(tmp_path / "source")).export(tmp_path / "export", bundle_ops=True)
    assert "For this bert model, import its `load_program`" in caplog.text
    script = import_script(tmp_path / "export")
    assert script["load_program"](threads=1).get_input_names()[-1] == "wanted_texts"
    with pytest.raises(ValueError, match="only with models of text"):
        run_main(script, "1")


@pytest.mark.parametrize(("flag", "value"), [("--backend", "portable"), ("--tensor-parallel", 2)])
def test_the_command_refuses_what_cannot_be_bundled_before_it_loads(tmp_path, flag, value):
    outcome = run_command("export", "--model", "./absent", "--output", tmp_path / "new", "--bundle-ops", flag, value)
    assert_refused(outcome, "bundle_ops")


def test_a_portable_engine_has_nothing_to_bundle(tiny_folder, tmp_path):
    with pytest.raises(ExportError, match="no native ops to bundle"):
        Engine.from_pretrained(tiny_folder, backend="portable").export(tmp_path / "new", bundle_ops=True)
    assert not (tmp_path / "new").exists()
