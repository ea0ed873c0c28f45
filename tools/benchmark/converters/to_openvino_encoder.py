"""Converts a BERT for OpenVINO, or quantises the result. Arguments: SOURCE WEIGHT_FORMAT OUTPUT."""

import shutil
import sys
from pathlib import Path

import nncf
import openvino

from ..adapters.padded import padded_inputs
from ..texts import load_tokenizer, split_paragraphs
from .to_openvino import MODEL_FILE, export

CALIBRATION_TEXTS = 128


def quantize(source: str, weight_format: str, output: str) -> None:
    """Weights only for "int8". For "static-int8" the inputs too, as sentence-transformers' own export does."""
    shutil.copytree(source, output, ignore=shutil.ignore_patterns("openvino_model.*"))
    model = openvino.Core().read_model(Path(source, MODEL_FILE))
    if weight_format == "int8":
        model = nncf.compress_weights(model)
    else:
        tokenizer = load_tokenizer(source)
        _, texts = split_paragraphs(tokenizer)
        samples = [padded_inputs([tokenizer.encode(text).ids]) for text in texts[:CALIBRATION_TEXTS]]
        model = nncf.quantize(
            model, nncf.Dataset(samples), subset_size=len(samples), model_type=nncf.ModelType.TRANSFORMER
        )
    openvino.save_model(model, Path(output, MODEL_FILE), compress_to_fp16=False)


def main(source: str, weight_format: str, output: str) -> None:
    if weight_format == "fp32":
        export(source, weight_format, output, task="feature-extraction")
    else:
        quantize(source, weight_format, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
