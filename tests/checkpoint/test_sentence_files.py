"""What an embedder's or a reranker's folder may not hold, and PaddleNLP's encoders."""

import json
import shutil

import numpy as np
import paddle
import pytest

from paddle_infer import CheckpointError, Engine, RequestError
from paddle_infer.checkpoint.modules import module_files
from tests.support.checkpoints import edit_json
from tests.support.encoder_models import WIDTH, load_runner, run_texts, save_embedder, save_reranker, write_json
from tests.support.paddlenlp import paddlenlp_transformers, randomised

DENSE, POOLING, TRANSFORMER = "2_Dense/config.json", "1_Pooling/config.json", "sentence_bert_config.json"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"), dense=[{"in_features": WIDTH, "out_features": 5}])


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "position_embedding_type", "relative_key"),
        ("config.json", "is_decoder", True),
        (POOLING, "pooling_mode", "median"),
        (POOLING, "pooling_mode", []),
        (DENSE, "in_features", 9),
        (DENSE, "activation_function", "my_package.Tanh"),
        (DENSE, "module_input_name", "token_embeddings"),
        (TRANSFORMER, "max_seq_length", 0),
        (TRANSFORMER, "processing_kwargs", {"text": {"max_length": 4}}),
        ("config_sentence_transformers.json", "default_prompt_name", "absent"),
        ("config_sentence_transformers.json", "prompts", {"query": 3}),
        ("config_sentence_transformers.json", "model_type", "SparseEncoder"),
    ],
)
def test_an_option_that_would_change_the_vectors_is_refused_by_name(folder, file, key, value):
    edit_json(folder / file, **{key: value})
    with pytest.raises(CheckpointError, match=f"{file}: {key}"):
        load_runner(folder)


@pytest.mark.parametrize(
    ("index", "change", "named"),
    [
        (2, {"type": "sentence_transformers.models.LSTM"}, "LSTM as module 2"),
        (1, {"type": "custom_st.Pooling"}, "custom_st.Pooling as module 1"),
        (2, {"path": "../elsewhere"}, "a folder inside the model's"),
        (1, {"path": "absent"}, "absent/config.json"),
        (0, {"path": "0_BERT"}, "0_BERT"),
    ],
)
def test_a_module_that_cannot_run_is_refused_by_name(folder, index, change, named):
    modules = json.loads((folder / "modules.json").read_text())
    modules[index] |= change
    write_json(folder / "modules.json", modules)
    with pytest.raises(CheckpointError, match=named):
        load_runner(folder)


def test_the_modules_files_are_listed_for_a_download(original):
    listing = {POOLING, DENSE, "2_Dense/model.safetensors", "2_Dense/pytorch_model.bin", "onnx/model.onnx"}
    assert module_files(original, listing.__contains__) == [POOLING, DENSE, "2_Dense/model.safetensors"]


def test_a_classifier_of_several_labels_and_a_mean_pooled_decoder_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="3 labels"):
        load_runner(save_reranker(tmp_path / "classifier", num_labels=3))
    with pytest.raises(CheckpointError, match=r"mode mean.*decoder such as llama"):
        load_runner(save_embedder(tmp_path / "decoder", "llama"))


@pytest.mark.parametrize("options", [{"tensor_parallel": 2}, {"calibration": "auto", "weights": "int4"}])
def test_options_for_decoders_are_refused_by_name(original, options):
    with pytest.raises(RequestError, match=f"cannot take {next(iter(options))}"):
        Engine.from_pretrained(original, **options)


@pytest.mark.parametrize(("name", "options"), [("Ernie", {"use_task_id": True}), ("Bert", {})])
def test_paddlenlp_s_encoders(name, options, tmp_path):
    library, ids, types = paddlenlp_transformers(), [2, 9, 3, 7, 8, 3], [0, 0, 0, 1, 1, 1]
    sizes = {"hidden_size": 24, "num_attention_heads": 2, "intermediate_size": 37, "num_hidden_layers": 2}
    config = getattr(library, f"{name}Config")(vocab_size=50, num_labels=1, **sizes, **options)
    model = randomised(getattr(library, f"{name}ForSequenceClassification")(config))
    score = paddle.nn.functional.sigmoid(model(paddle.to_tensor([ids]), paddle.to_tensor([types])))
    model.save_pretrained(str(tmp_path / "reranker"))
    np.testing.assert_allclose(run_texts(load_runner(tmp_path / "reranker"), [ids], 0, [3]), score, atol=1e-5)
    model.base_model.save_pretrained(str(tmp_path / "embedder"))
    vector = model.base_model(paddle.to_tensor([ids]))[0].mean(1)
    np.testing.assert_allclose(run_texts(load_runner(tmp_path / "embedder"), [ids]), vector, atol=1e-5)
