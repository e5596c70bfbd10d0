"""The loop and the folder of a run."""
