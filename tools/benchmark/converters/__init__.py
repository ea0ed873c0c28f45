"""Scripts that write one model in one engine's format. Each runs in that engine's environment."""
