"""Metrics that compare a generated text with its reference texts. None needs torch or a download."""
