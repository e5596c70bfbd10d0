"""Looks at a run before it starts, without the weights: `plan` and `inspect`."""
