"""The LM head, which works through its positions in chunks and so never holds `[tokens, vocabulary]` logits."""
