"""Sets up a training run, and runs its loop."""
