"""Rewrites of a net: to simplify it, to match the source's results, and to lower its precision."""
