import gc
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitviz as jv
from jitviz.trie.cache import cache_from_rows


class Letter:
    def __init__(self, op):
        self.op = op

    def can_be_reused(self, op):
        return op == self.op


def run(cache, word):
    for letter in word:
        if cache.lookup(Letter, letter) is None:
            cache.insert(Letter(letter))
    cache.reset_current()


def words(cache):
    """Every path from the root."""
    frame, paths = cache.to_frame(), {0: ""}
    for row in frame.itertuples():
        paths[row.unique_id] = paths[row.parent] + row.op
    return set(paths.values()) - {""}


def test_a_new_cache_is_only_a_root():
    cache = jv.TrieCache()
    assert cache.current is cache.root
    assert (cache.root.unique_id, cache.root.ir_node, cache.root.successors) == (0, None, [])
    assert len(cache) == len(cache.to_frame()) == 0


def test_hits_are_counted_and_move_a_successor_to_the_front():
    cache, before = jv.TrieCache(), jv.lazy.counters()
    for word in ("ab", "ac", "ad", "ab"):
        run(cache, word)
    (first,) = cache.root.successors
    assert first.hit_counter == 3
    found = [(node.ir_node.op, node.hit_counter, node.unique_id) for node in first.successors]
    assert found == [("b", 1, 2), ("d", 0, 4), ("c", 0, 3)]
    after = jv.lazy.counters()
    assert after["TrieForked"] - before["TrieForked"] == 2
    assert after["IrNodeReused_a"] - before.get("IrNodeReused_a", 0) == 3


def test_a_miss_changes_nothing():
    cache = jv.TrieCache()
    run(cache, "a")
    assert cache.lookup(Letter, "z") is None
    assert cache.lookup("numpy.add", 1, 2) is None
    assert cache.current is cache.root
    assert cache.root.successors[0].hit_counter == 0


def test_set_current_takes_only_a_successor():
    cache = jv.TrieCache()
    run(cache, "ax")
    run(cache, "b")
    older = cache.root.successors[1]
    with pytest.raises(jv.JitvizError, match="not a successor"):
        cache.set_current(older.successors[0])
    cache.set_current(older)
    assert cache.current is cache.root.successors[0] is older
    assert older.hit_counter == 0


def test_a_recorded_op_is_found_by_its_name_and_key(cache):
    np.tanh(jv.lazy.array([1.0]))
    jv.mark_step()
    op = cache.root.successors[0].ir_node
    assert isinstance(op, jv.Node)
    assert op.can_be_reused(*op.key[1:])
    assert cache.lookup("numpy.tanh", *op.key[1:]) is op


def test_ids_go_on_after_clear():
    cache = jv.TrieCache()
    run(cache, "ab")
    cache.clear()
    assert len(cache) == 0
    run(cache, "a")
    assert cache.to_frame()[["unique_id", "hit_counter"]].values.tolist() == [[3, 0]]


def test_each_thread_has_its_own():
    found = []
    thread = threading.Thread(target=lambda: found.append(jv.TrieCache.get()))
    thread.start()
    thread.join()
    assert found[0] is not jv.TrieCache.get()
    assert jv.TrieCache.get() is jv.TrieCache.get()


def test_dump_is_in_pytorchs_format(tmp_path):
    cache = jv.TrieCache()
    for word in ("ab", 'a"', "ab"):
        run(cache, word)
    cache.dump_to_dot_file(tmp_path / "trie.dot")
    assert (tmp_path / "trie.dot").read_text().splitlines() == [
        *("digraph G {", "0 -> 1", '1[label="a, 2 hits"]', "1 -> 2", '2[label="b, 1 hits"]'),
        *("1 -> 3", '3[label="\\", 0 hits"]', "}"),
    ]


def test_the_least_recently_used_branch_goes_first():
    cache = jv.TrieCache(limit=7)
    for word in ("abb", "acc", "add", "abb", "aee"):
        run(cache, word)
    assert {word for word in words(cache) if len(word) == 3} == {"abb", "add", "aee"}
    assert cache.evicted == 2
    assert "2 evicted" in repr(cache)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(5, 20), st.lists(st.text("abc", max_size=5), max_size=30))
def test_the_limit_holds_and_the_last_step_stays(limit, steps):
    cache = jv.TrieCache(limit)
    for word in steps:
        run(cache, word)
        assert len(cache) <= limit
    held = words(cache)
    assert len(held) == len(cache)
    assert held <= {word[:length] for word in steps for length in range(6)}
    assert not steps or not steps[-1] or steps[-1] in held


@pytest.mark.parametrize("limit", [0, -1, 2.5, None])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(jv.JitvizError, match="number of nodes"):
        jv.TrieCache(limit)


@pytest.mark.slow
def test_a_long_chain_needs_no_recursion(tmp_path):
    cache = cache_from_rows((n + 1, n, "op", 0) for n in range(100_000))
    cache.dump_to_dot_file(tmp_path / "trie.dot")
    cache.limit = 10
    assert (len(cache), cache.evicted) == (0, 100_000)


@pytest.mark.parametrize(
    "rows", [[(1, 0, "a", 0), (1, 0, "b", 0)], [(1, 2, "a", 0), (2, 1, "b", 0)]]
)
def test_rows_must_form_a_tree(rows):
    with pytest.raises(ValueError, match="node"):
        cache_from_rows(rows)


def test_it_holds_no_arrays(cache):
    plain = np.ones(50_000)
    x = jv.lazy.array(plain)
    y = np.tanh(x) + plain
    jv.mark_step()
    references = [weakref.ref(array) for array in (plain, x._data, y._data)]
    del plain, x, y
    gc.collect()
    assert len(cache) == 2
    assert [reference() for reference in references] == [None] * 3
