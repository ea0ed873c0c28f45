"""Checkpoints whose matrices are packed integers: GPTQ, AWQ and compressed-tensors."""
