"""Debug handles and their file, comparison with the source, and the debugger."""
