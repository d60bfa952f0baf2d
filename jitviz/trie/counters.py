"""The process-wide counters."""

Tally = list[int]  # one count, in a cell that a hot path can hold on to

_TALLIES: dict[str, Tally] = {}


def tally(name: str) -> Tally:
    return _TALLIES.setdefault(name, [0])


CACHED_COMPILE = tally("CachedCompile")
UNCACHED_COMPILE = tally("UncachedCompile")
FORKED = tally("TrieForked")
EVICTED = tally("TrieEvicted")


def counters() -> dict[str, int]:
    """How often each op's node, and a compiled plan, was reused, in all threads so far.

    >>> doubled = [np.asarray(jv.lazy.array([x]) * 2) for x in (1.0, 2.0)]
    >>> jv.lazy.counters()["IrNodeReused_numpy.multiply"] >= 1
    True
    """
    return {
        name: count
        for name, (count,) in sorted(_TALLIES.items())
        if count or name.endswith("Compile") or name.startswith("Trie")
    }
