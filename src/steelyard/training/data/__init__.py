"""A run's data: its encoded sets, the examples of each step, and the reference model's scores."""
