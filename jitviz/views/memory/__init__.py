"""The view of what fills memory."""
