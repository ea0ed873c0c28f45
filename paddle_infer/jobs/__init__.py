"""Batch jobs: rows in and results out, in this process or on Ray Data."""
