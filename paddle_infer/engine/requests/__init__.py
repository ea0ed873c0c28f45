"""The kinds of request: what each asks of a step, and how it ends."""
