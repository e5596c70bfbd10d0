"""Reads chats, renders them with a chat template, and finds the turns that are trained."""
