"""`jv.watch`: a loop's steps through a trie, and why one differs from the others."""
