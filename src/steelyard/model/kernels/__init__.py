"""Faster equivalents of single operations, for a CPU or a GPU."""
