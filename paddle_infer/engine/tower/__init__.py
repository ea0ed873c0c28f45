"""Runs a tower of patches, a few layers between one step of the decoder and the next."""
