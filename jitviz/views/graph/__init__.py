"""Parts of every view that shows a graph, and its static pictures."""
