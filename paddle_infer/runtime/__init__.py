"""Runs steps, on a loaded model or on an exported program, and writes exports."""
