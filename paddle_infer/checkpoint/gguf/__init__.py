"""GGUF, the file format of llama.cpp: a model's settings, vocabulary and tensors in one file."""
