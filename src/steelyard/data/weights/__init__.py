"""Splits text into weighted pieces, and sets their weights from marks, spans, rules and rewards."""
