"""Exports a checkpoint for Paddle Inference. Arguments: CHECKPOINT WEIGHTS OUTPUT."""

import sys

from paddle_infer import Engine


def main(checkpoint: str, weights: str, output: str) -> None:
    Engine.from_pretrained(checkpoint, weights=weights, backend="cpu").export(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
