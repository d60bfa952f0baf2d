"""The view of a cluster's workers and calls."""
