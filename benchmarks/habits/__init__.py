"""Removing a habit. `methods.py` compares the methods."""
