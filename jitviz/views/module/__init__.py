"""The view of a `Module` and its methods."""
