"""From files to rows to weighted text to examples, without torch."""
