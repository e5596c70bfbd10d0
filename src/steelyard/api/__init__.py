"""The public functions. Each resolves its arguments, such as a run's folder or a model's name, and calls down."""
