"""The whole generation loop as one static program, for deployments that have no Python scheduler."""
