"""The checks of `paddle-infer verify`. `divergence` and `passage` serve the benchmark too."""
