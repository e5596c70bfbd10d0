"""The Arrow table of examples, and its cache."""
