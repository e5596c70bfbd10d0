"""Chooses the examples of each step and collates them into batches. Nothing here runs on a GPU."""
