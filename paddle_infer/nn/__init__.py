"""Models as `paddle.nn.Layer`s, for use inside other Paddle code."""
