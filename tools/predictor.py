"""Generates text from a checkpoint or an exported folder: the same as `paddle-infer generate`."""

import sys

from paddle_infer.cli.app import main

if __name__ == "__main__":
    main(["generate", *sys.argv[1:]])
