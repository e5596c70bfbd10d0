"""Loads a model, gives it an adapter, quantises it, saves it and exports it."""
