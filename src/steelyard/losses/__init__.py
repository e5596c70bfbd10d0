"""Log-probabilities and weights to a loss."""
