"""Builds a tokenizer from each kind of vocabulary file, with what the side files say about it."""
