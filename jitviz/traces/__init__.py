"""A trace: its data, the questions that it answers, and its file."""
