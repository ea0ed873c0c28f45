"""Embedders and rerankers: models whose step gives a vector or a score for each text."""
