"""Tensor parallelism: a process for each shard of the model, and the runner that drives them."""
