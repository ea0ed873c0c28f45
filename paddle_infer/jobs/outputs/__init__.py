"""Writes results: JSON Lines that a later run can continue, and the gallery."""
