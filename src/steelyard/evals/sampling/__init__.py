"""Samples answers to prompts, grades them, and makes rows of them that can be trained on."""
