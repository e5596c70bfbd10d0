"""Tokenisation, which carries weights from characters to tokens, and truncation."""
