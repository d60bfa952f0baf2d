"""Lazy NumPy: ops wait in a queue, and run by a plan that the trie keeps."""
