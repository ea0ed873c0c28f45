"""Reads draws and log-probabilities from a step's logits, on the host or beside them on a GPU."""
