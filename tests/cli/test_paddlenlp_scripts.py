"""The scripts, called as PaddleNLP's are."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from unittest import mock

import paddle
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from paddle_infer import Engine, SamplingParams
from paddle_infer.cli.paddlenlp import scripts
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.jobs.tasks.generate import row_seed
from tests.support import command
from tests.support.adapters import save_adapter
from tests.support.command import assert_refused
from tests.support.oracle import reference_greedy

SOURCES = ["One", "你好，请问你是谁?", "A longer prompt than all the others are", "Four", "5"]
ROWS = [{"src": source, "tgt": f"答 {number}"} for number, source in enumerate(SOURCES)]


def script(name, flags):
    with mock.patch.object(command, "main", getattr(scripts, name)):
        return command.run_command(*shlex.split(flags))


def write_data(rows):
    Path("dev.json").write_text("".join(json.dumps(row) + "\n" for row in rows))


def results():
    return [json.loads(line) for line in Path("output.json").read_text().splitlines()]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(ROWS)


@pytest.fixture(scope="module")
def engine(model):
    return Engine.from_pretrained(model)


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inference")
    flags = f"--model_name_or_path {model} --inference_model --output_path={folder} --dtype float32 --batch_size 4"
    outcome = script("export_model", flags)
    assert outcome.code == 0 and "--batch_size: not stored" in outcome.err, outcome
    return folder


@pytest.fixture
def predict(model, engine, monkeypatch):
    """Notes the parameters of each batch."""

    def predict(flags):
        with mock.patch.object(engine, "generate_iter", wraps=engine.generate_iter) as generate_iter:
            outcome = script("predictor", f"--model_name_or_path {model} {flags}")
        predict.params = [call.kwargs["params"] for call in generate_iter.call_args_list]
        return outcome

    monkeypatch.setattr(EngineFactory, "load", lambda _: engine)
    return predict


def test_five_prompts_in_batches_of_four_give_transformers_answers_in_both_modes(model, exported):
    tokenizer, reference = AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model)
    expected = []
    for row in ROWS:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": row["src"]}], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = reference.generate(**inputs, do_sample=False, min_new_tokens=1, max_new_tokens=4)[0, -4:]
        expected.append(row | {"output": tokenizer.decode(tokens, skip_special_tokens=True)})
    assert len({row["output"] for row in expected}) > 1
    for mode, folder in (("dynamic", model), ("static", exported)):
        outcome = script(
            "predictor",
            f"--model_name_or_path {folder} --mode {mode} --inference_model True --block_attn --dtype=float32 "
            "--device cpu --batch_size 4 --data_file dev.json --decode_strategy greedy_search --max_length 4",
        )
        assert (outcome.code, outcome.err) == (0, "") and results() == expected
        assert "你好" in Path("output.json").read_text() and outcome.out.count("*Output*") == 5
        Path("output.json").unlink()


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("--stop e", {"max_new_tokens": 1024, "temperature": 0.95, "top_p": 0.7, "stop": "e"}),
        ("--max_length=2 --top_p 0 --min_length 2 --benchmark", {"min_new_tokens": 2, "ignore_eos": True}),
        ("--max_length 2 --top_k 3 --top_p 1 --temperature 2 --benchmark false", {"top_k": 3, "temperature": 2}),
        ("--max_length 2 --decode_strategy beam_search --num-beams 2 --lora_path None", {"num_beams": 2}),
        ("--max-new-tokens 2 --sampler greedy --repetition_penalty 2 --quant_type ''", {"repetition_penalty": 2}),
    ],
)
def test_decoding_flags_and_their_defaults(predict, flags, fields):
    outcome = predict(flags)
    assert outcome.code == 0 and ("tokens/s" in outcome.err) == ("ignore_eos" in fields), outcome
    assert predict.params == [SamplingParams(**{"max_new_tokens": 2, "min_new_tokens": 1} | fields)]
    assert [list(row) for row in results()] == [["src", "tgt", "output"]]


def test_a_prompt_above_src_length_fails_alone(predict, engine):
    flags = "--data_file dev.json --chat_template none --src_length 1 --max_length 2 --batch_size 2"
    outcome = predict(f"{flags} --decode_strategy greedy_search --top_p 0.5 --inference_model false")
    assert outcome.code == 1 and len(predict.params) == 3
    assert "--top_p has no effect" in outcome.err and "--inference_model false has no effect" in outcome.err
    assert ["--src_length is 1" in row.get("error", "") for row in results()] == [False, True, True, False, False]
    assert results()[3]["output"] == engine.generate(["Four"], SamplingParams(max_new_tokens=2))[0].text


def test_several_turns_are_a_conversation(predict, engine):
    write_data([{"src": ["Hi", "More"], "tgt": ["Yes", "Target"], "output": 1}, {"src": ["Hi", "More"], "tgt": "Yes"}])
    assert predict("--data_file dev.json --top_p 0 --max_length 3").code == 1
    turns = [("user", "Hi"), ("assistant", "Yes"), ("user", "More")]
    expected = engine.chat([{"role": role, "content": text} for role, text in turns], SamplingParams(max_new_tokens=3))
    answered, failed = results()
    assert (answered["output"], answered["input_output"]) == (expected.text, 1) and "tgt" in failed["error"]
    refused = predict("--data_file dev.json --chat_template none")
    assert refused.code == 2 and "2 turns" in refused.err and results() == [answered, failed]


def test_each_row_has_its_own_seed_whatever_the_batch_size(predict, engine):
    write_data([{"src": "Roll"}] * 5)
    params = SamplingParams(max_new_tokens=3, min_new_tokens=1, temperature=0.95, top_p=0.7)
    expected = engine.generate(["Roll"] * 5, [replace(params, seed=row_seed(4, number)) for number in range(5)])
    for batch_size in (2, 5):
        assert (
            predict(f"--data_file dev.json --chat_template none --max_length 3 --seed 4 --batch_size {batch_size}").code
            == 0
        )
        assert [row["output"] for row in results()] == [result.text for result in expected]


@pytest.mark.parametrize("template", ["", "--chat_template none"])
def test_a_far_too_long_row_fails_alone_without_being_tokenized(predict, template):
    write_data([{"src": "word " * 200_000}, {"src": "Hi"}])
    assert predict(f"--data_file dev.json --max_length 1 {template}").code == 1
    failed, answered = results()
    assert "more than" in failed["error"] and "output" in answered


def test_lora_path_is_merged(tiny_folder, tiny_reference):
    adapted = save_adapter("adapter", tiny_reference, target_modules="all-linear", lora_alpha=30)
    write_data([{"src": [5, 6]}])
    flags = f"--model_name_or_path {tiny_folder} --lora_path adapter --data_file dev.json --top_p 0 --max_length 4"
    assert script("predictor", f"{flags} --benchmark").code == 0
    assert (
        results()[0]["token_ids"] == reference_greedy(adapted, [5, 6], 4) != reference_greedy(tiny_reference, [5, 6], 4)
    )


def test_quant_type_makes_a_quantised_export(tiny_folder):
    flags = f"--model_name_or_path {tiny_folder} --output_path int8 --dtype float16"
    assert script("export_model", f"{flags} --quant_type weight_only_int8").code == 0
    write_data([{"src": [5, 6]}])
    outcome = script("predictor", "--model_name_or_path int8 --dtype float16 --data_file dev.json --top_p 0")
    params = SamplingParams(max_new_tokens=1024, min_new_tokens=1)
    [expected] = Engine.from_pretrained(tiny_folder, "int8").generate([[5, 6]], params)
    assert "weights are int8" in outcome.err and results()[0]["token_ids"] == expected.token_ids
    Engine.from_pretrained(tiny_folder, "uint4").export("uint4")
    outcome = script("predictor", "--model_name_or_path uint4 --dtype float16 --data_file dev.json --max_length 2")
    assert outcome.code == 0 and "weights are uint4" in outcome.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lora_path one --adapter other", ["--lora_path", "--adapter"]),
        ("--export_precache", ["--export_precache"]),
        ("--model_prefix llama", ["--model_prefix"]),
        ("--quant_type a8w8", ["--quant_type", "weight_only_int8"]),
        ("--block_attn maybe", ["--block_attn", "true"]),
        ("--batch_size 0", ["--batch_size"]),
        ("--top_p most", ["--top_p"]),
        ("--max_length --benchmark", ["--max_length needs a value"]),
        ("--num_beams 2", ["--num_beams", "--num-beams"]),
        ("--no_such_flag 2", ["--no_such_flag"]),
        ("--device npu", ["--device npu"]),
        ("--device gpu:99", ["--device gpu:99", "cpu"]),
        ("--mode static", ["--mode static", "export_model.py"]),
        ("--chat_template other.json", ["--chat_template"]),
        ("--decode_strategy beam_search", ["--num-beams"]),
        ("--total_max_length 100", ["2048", "--total_max_length"]),
        ("--min_length 9 --max_length 8", ["--min_length"]),
        ("--max_length 2 --max-new-tokens 2", ["--max_length", "--max-new-tokens"]),
        ("--output_path folder", ["--output_path"]),
        ("--output_file dev.json", ["overwrite"]),
        ("--model_name_or_path {exported} --mode dynamic", ["--mode static"]),
        ("--model_name_or_path {exported} --dtype float16", ["--dtype float16", "float32"]),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(predict, exported, flags, words):
    assert_refused(predict("--data_file dev.json " + flags.format(exported=exported)), *words)
    assert [path.name for path in Path().iterdir()] == ["dev.json"]


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="This Paddle supports GPUs.")
@pytest.mark.parametrize(("name", "flags"), [("predictor", "Hi"), ("export_model", "--output out")])
def test_a_gpu_needs_a_paddle_for_gpus(model, name, flags):
    assert_refused(script(name, f"--model {model} --device gpu {flags}"), "--device gpu", "paddlepaddle-gpu")


def test_the_export_script_refuses_by_name(model, monkeypatch):
    assert_refused(script("export_model", f"--model_name_or_path {model}"), "--output_path")
    assert_refused(script("export_model", "--output_path out"), "--model_name_or_path")
    assert_refused(script("export_model", "--data_file dev.json"), "--data_file", "predictor.py")
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    assert_refused(script("export_model", f"--model_name_or_path {model} --output_path out"), "distributed.launch")


def test_a_value_or_a_prompt_is_never_taken_for_a_flag_of_paddlenlps(model, engine, monkeypatch):
    monkeypatch.setattr(EngineFactory, "load", lambda _: engine)
    [expected] = engine.generate(["--top_k"], SamplingParams(max_new_tokens=2))
    outcome = script("predictor", f"--model {model} --max-new-tokens 2 --stop --mode -- --top_k")
    assert outcome[:2] == (0, expected.text + "\n")
    assert all(flag in script("predictor", "--help").out for flag in ("--src_length", "--max-new-tokens"))
