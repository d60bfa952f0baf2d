"""Checking a translation against its source, and choosing what stays in fp32."""
