"""The server under load: `python -m tools.benchmark.serving`."""
