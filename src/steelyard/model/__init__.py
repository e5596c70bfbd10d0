"""Loads a model and runs it: the chunked LM head, tree attention, and the other verified fast paths."""
