"""Finds checkpoints, reads them lazily, and remaps their tensors."""
