"""What each command computes for a row."""
