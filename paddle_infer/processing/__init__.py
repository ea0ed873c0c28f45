"""Prompts in and text out: tokenizers, chat templates, images and streaming."""
