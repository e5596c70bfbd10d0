"""The public functions. Each resolves its arguments, such as a run's folder, and calls the lower layers."""
