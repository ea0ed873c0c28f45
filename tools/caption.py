"""Captions image files and folders: the same as `paddle-infer caption`."""

import sys

from paddle_infer.cli.app import main

if __name__ == "__main__":
    main(["caption", *sys.argv[1:]])
