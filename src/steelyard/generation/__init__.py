"""Text from a model: the rules that apply, the search, and its batches."""
