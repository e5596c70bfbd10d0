"""The release, which runs and checkpoints record."""

__version__ = "0.3.0"
