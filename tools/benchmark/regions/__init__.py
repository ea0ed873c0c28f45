"""Times PaddleOCR-VL on regions of a page: `python -m tools.benchmark.regions`."""
