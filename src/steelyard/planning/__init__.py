"""`plan` and `inspect`, which examine a run before it starts without loading the model's weights."""
