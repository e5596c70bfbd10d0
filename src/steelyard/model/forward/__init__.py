"""Runs a model's forward pass on a batch, and chooses and verifies the fast paths for it."""
