"""The `paddle-infer` command."""
