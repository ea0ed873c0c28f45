"""Reads prompt files as rows, one at a time, without Paddle."""
