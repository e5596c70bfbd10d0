"""Loading, the chunked head, attention and self-checks: the only code that knows transformers inside."""
