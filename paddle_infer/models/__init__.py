"""Model families. Each is data: a config turned into a spec, and a table of keys."""
