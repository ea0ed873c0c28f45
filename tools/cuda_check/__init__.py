"""A program that checks and times the CUDA kernels, with no Paddle."""
