"""Exports a model for Paddle Inference: the same as `paddle-infer export`."""

import sys

from paddle_infer.cli.app import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
