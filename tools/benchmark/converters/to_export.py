"""Exports a checkpoint for Paddle Inference. Arguments: CHECKPOINT WEIGHTS OUTPUT [CALIBRATION]."""

import sys

from paddle_infer import Engine


def main(checkpoint: str, weights: str, output: str, calibration: str | None = None) -> None:
    Engine.from_pretrained(checkpoint, weights=weights, backend="cpu", calibration=calibration).export(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
