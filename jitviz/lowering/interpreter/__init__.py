"""The "interpreter" back end."""
