"""Runs engines on Ray, which the extra `ray` installs."""
