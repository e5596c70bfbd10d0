"""The files that tell other tools how to use a saved model: its card, a usage program and its generation settings."""
