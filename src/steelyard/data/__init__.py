"""Files to rows to pieces to examples, without torch."""
