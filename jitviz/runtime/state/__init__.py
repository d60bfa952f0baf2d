"""The Python objects around a call, and the state that they hold."""
