"""Text generation: its settings, the search, the KV cache, and batching."""
