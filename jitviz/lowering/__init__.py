"""Back ends, debug handles, precision and the debugger."""
