"""The view of two traces side by side."""
