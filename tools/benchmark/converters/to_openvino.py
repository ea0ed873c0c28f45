"""Converts a checkpoint for OpenVINO GenAI. Arguments: CHECKPOINT WEIGHT_FORMAT OUTPUT."""

import subprocess
import sys
from pathlib import Path


def main(checkpoint: str, weight_format: str, output: str) -> None:
    command = [str(Path(sys.executable).with_name("optimum-cli")), "export", "openvino"]
    command += ["--model", checkpoint, "--task", "text-generation-with-past"]
    command += ["--weight-format", weight_format]
    if weight_format == "int4":
        # The default group of 128 does not divide SmolLM2's width of 576.
        command += ["--group-size", "64", "--ratio", "1.0"]
    subprocess.run([*command, output], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
