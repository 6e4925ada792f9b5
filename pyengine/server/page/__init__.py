"""The chat page at /."""
