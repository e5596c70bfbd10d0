"""Text in weighted pieces, and what weights it: marks, spans, rules and rewards."""
