"""The view of a `TrieCache` or a `Watch`, and the `%%watch` magic."""
