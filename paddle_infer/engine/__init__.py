"""Requests, the scheduler that batches them, and the Engine that users call."""
