"""Shortcuts for a CPU, which has no compiler at hand. Each is held against the plain path on first use."""
