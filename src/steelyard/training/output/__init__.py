"""What a run shows and keeps: its messages, logs, saved models and result."""
