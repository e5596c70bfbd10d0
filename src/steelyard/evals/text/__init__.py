"""Metrics that compare a generated text with its references. None needs torch or a download."""
