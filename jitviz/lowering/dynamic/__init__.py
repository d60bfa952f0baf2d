"""Lowering for any size of some axes."""
