"""Runs a model: the chunked LM head, attention over a prefix tree, and the verification of fast paths."""
