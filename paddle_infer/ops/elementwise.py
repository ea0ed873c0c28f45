"""Applies Paddle's elementwise functions so that a row's result does not depend on its batch."""

from collections.abc import Callable

from paddle import Tensor


def in_float64(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Takes and returns float32. It is for roots and sigmoids, of few values.

    In float32, Paddle's CPU ops approximate these in whole vectors, but compute a tensor's last few values otherwise.
    """
    return function(values.astype("float64")).astype("float32")
