"""The trie of the op sequences that a loop has run, and what walks it: lazy arrays and `watch`."""
