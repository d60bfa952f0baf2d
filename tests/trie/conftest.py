import pytest

import jitviz as jv
from jitviz.trie.cache import DEFAULT_LIMIT


@pytest.fixture
def cache():
    """This thread's cache, empty."""
    jv.mark_step()
    cache = jv.TrieCache.get()
    cache.clear()
    yield cache
    jv.mark_step()
    cache.clear()
    cache.limit = DEFAULT_LIMIT
