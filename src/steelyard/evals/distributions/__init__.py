"""Measures whole distributions: the KL divergence from another model, and the scores that `score` writes."""
