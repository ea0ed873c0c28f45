"""The two ways to resume: prompts by their place in the input, and images by their path."""
