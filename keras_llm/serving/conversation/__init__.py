"""What the chat APIs share: one request, its prompt, and its reply in blocks."""
