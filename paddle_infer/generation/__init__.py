"""How logits become tokens and results. Nothing here knows of caches or models."""
