"""Questions about a graph that need no view."""
