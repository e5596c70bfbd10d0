"""Parses a chat model's output into reasoning, content and tool calls, and lets other tools do the same."""
