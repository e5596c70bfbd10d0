"""What a chat model writes: parsing it into reasoning, content and tool calls, here and in other tools."""
