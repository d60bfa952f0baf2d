"""The view of a trace or a graph, the `%%trace` magic, and a trace's exports."""
