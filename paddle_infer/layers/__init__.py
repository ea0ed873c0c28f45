"""Layers over packed tokens. Each owns its weights and calls one op."""
