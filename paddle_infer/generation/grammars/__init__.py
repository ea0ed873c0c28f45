"""Turns a request's schema, pattern, choices or grammar into a matcher of llguidance."""
