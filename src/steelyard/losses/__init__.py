"""Turns log-probabilities and weights into a loss."""
