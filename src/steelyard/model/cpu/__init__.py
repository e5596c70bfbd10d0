"""Shortcuts for a CPU."""
