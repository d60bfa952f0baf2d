"""Comparing two runs by their values. `report.Comparison` is the way in."""
