"""Evaluation inside a Trainer: when it runs, what its results are called, and which model they pick."""
