"""Converts a checkpoint for OpenVINO GenAI, or quantises the result. Arguments: SOURCE WEIGHT_FORMAT OUTPUT."""

import shutil
import subprocess
import sys
from pathlib import Path

import nncf
import openvino

MODEL_FILE = "openvino_model.xml"
# What optimum-cli chooses, but that its group of 128 does not divide SmolLM2's width of 576.
COMPRESSION = {
    "int8": {"mode": nncf.CompressWeightsMode.INT8_ASYM},
    "int4": {"mode": nncf.CompressWeightsMode.INT4_ASYM, "group_size": 64, "ratio": 1.0},
}


def export(checkpoint: str, weight_format: str, output: str, task: str = "text-generation-with-past") -> None:
    command = [str(Path(sys.executable).with_name("optimum-cli")), "export", "openvino"]
    command += ["--model", checkpoint, "--library", "transformers", "--task", task, "--weight-format", weight_format]
    subprocess.run([*command, output], check=True)


def quantize(source: str, weight_format: str, output: str) -> None:
    """Starts from the 16-bit export, so that a model is traced only once."""
    shutil.copytree(source, output, ignore=shutil.ignore_patterns("openvino_model.*"))
    model = nncf.compress_weights(openvino.Core().read_model(Path(source, MODEL_FILE)), **COMPRESSION[weight_format])
    # optimum-cli asks for a 16-bit cache only with unquantised weights.
    options = model.get_rt_info("runtime_options").value
    options.pop("KV_CACHE_PRECISION", None)
    model.set_rt_info(options, "runtime_options")
    openvino.save_model(model, Path(output, MODEL_FILE), compress_to_fp16=False)


def main(source: str, weight_format: str, output: str) -> None:
    convert = quantize if weight_format in COMPRESSION else export
    convert(source, weight_format, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
