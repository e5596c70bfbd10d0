"""Measures what a run's negative weights did: where the probability went, and whether positive rows lost some."""
