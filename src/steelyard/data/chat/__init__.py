"""Chats: messages, and where a template puts the turns that are trained."""
