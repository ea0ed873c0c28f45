"""Exported folders: writing them, checking them and running them."""
