"""Reads a row's fields and their values, fills templates from them, and reports the columns that nothing uses."""
