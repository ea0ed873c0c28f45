"""Times paddle-infer against other CPU engines. Run `python -m tools.benchmark --help`."""
