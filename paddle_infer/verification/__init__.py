"""The checks of `paddle-infer verify`. `divergence` and `passage` need no Paddle, and serve the benchmark too."""
