"""Lazy NumPy arrays, whose ops wait in a trie until `jv.mark_step()` or a read."""

from jitviz.trie.counters import counters
from jitviz.trie.lazy.array import array

__all__ = ["array", "counters"]
