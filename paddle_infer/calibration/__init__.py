"""Rounds a model's matrices to four bits so that their outputs on a text change least."""
