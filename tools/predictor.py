"""Generates text from a checkpoint or an export: `paddle-infer generate`, which here takes PaddleNLP's flags too."""

import sys

from paddle_infer.cli.paddlenlp.scripts import predictor

if __name__ == "__main__":
    predictor(sys.argv[1:])
