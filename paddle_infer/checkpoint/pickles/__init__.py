"""Reads the weight files of Torch and Paddle, which are pickles, without running them."""
