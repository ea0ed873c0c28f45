"""Exports a model for Paddle Inference: `paddle-infer export`, which here takes PaddleNLP's flags too."""

import sys

from paddle_infer.cli.paddlenlp.scripts import export_model

if __name__ == "__main__":
    export_model(sys.argv[1:])
