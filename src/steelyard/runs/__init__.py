"""A run's folder: its files, its checkpoints, and the formats of earlier releases."""
