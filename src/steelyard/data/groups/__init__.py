"""Finds the answers that belong together, for prompt ids, pairs, the shared mask and the holdout."""
