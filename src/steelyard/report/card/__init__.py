"""What a saved model tells other tools: its card, a program that uses it, and its generation settings."""
