"""Summaries and embeddings against other engines: `python -m tools.benchmark.encoders`."""
