import copy
import pickle
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import einops
import numpy as np
import pandas as pd
import pytest
import scipy.special

import jitviz as jv
from jitviz.trie.lazy import queue
from tests.compare import assert_same

pytestmark = pytest.mark.usefixtures("cache")


def data(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def real(result):
    if isinstance(result, tuple | list):
        return [real(item) for item in result]
    return np.array(result)


def compiles():
    counters = jv.lazy.counters()
    return np.array([counters["CachedCompile"], counters["UncachedCompile"]])


def write_through_a_view(x, y):
    before = x * 2
    row = x[1]
    row += y[0]
    x.T[0] = 7
    return before, x, row, x.reshape(-1)[::3]


def overlapping_write(x, y):
    x[1:] += x[:-1]
    np.multiply(x, y, out=x)
    x **= 2
    x @= y
    return x


def write_to_a_dropped_view(x, y):
    z = x + y
    z[::2][0] = 5
    return z


def reshape_that_copies(x, y):
    flat = x.T.reshape(-1)
    flat[0] = 9
    return x, flat


def scalars_are_not_written(x, y):
    total = first = x[0, 0]
    total += y.sum()
    x[0, 0] = 3
    return total, first, round(total, 2), int(total), total.item()


def plain_operand_changes(x, y):
    results = []
    for plain in (np.ones(4), np.ones((4, 8))[:, ::2], np.ones((3000, 4, 4))):
        results.append(x + plain)
        plain[...] = 5
    items = [1.0, 2.0, 3.0, 4.0]
    results.append(x * items)
    items[0] = 0.0
    return results


def plain_array_is_written(x, y):
    plain = np.zeros((4, 4))
    plain += x
    plain[0] = y[1]
    np.tanh(x, out=plain[::-1])
    return plain, plain[np.argsort(x[0])]


def memory_that_was_read(x, y):
    seen = np.asarray(x)[1]
    before = x + 1
    seen[0] = 100
    x *= 2
    return before, seen.copy(), x + 0


def view_of_a_plain_array(x, y):
    plain = np.zeros(4)
    _, wide = np.broadcast_arrays(x, plain)
    before = x + wide
    plain += 1
    return before, x + wide


def shapes_from_data(x, y):
    x += 0.25
    chosen = x[x > 0]
    y[y < 0] = 0
    return chosen * 2, np.unique(y.round()), np.nonzero(y), np.where(y > 1), len(chosen)


def lazy_settings(x, y):
    count = (x > 0).sum()
    return x.ravel()[:count], np.repeat(y[0], count), x[np.argmax(y[0])], np.arange(count)


def numbers_that_compare_equal(x, y):
    small = x > 0
    return [small + number for number in (1, 1.0, True, np.float32(1), np.int8(1), 1j)], small**2


def signed_zeros(x, y):
    return np.signbit(x * 0.0), np.signbit(x * -0.0), np.full_like(x, np.nan)


def several_results(x, y):
    left, right = np.split(x, 2, axis=1)
    left += right
    return x, divmod(x, y), np.modf(y), np.linalg.svd(x).S, np.linalg.solve(x, y)


def methods(x, y):
    x.sort()
    y.flat[::5] = 0
    y.fill(x.max())
    x.shape = (2, 8)
    np.add.at(y, [0, 0], 1)
    return x.clip(-1, 1), x.astype("f4").std(0), y.tolist(), x.strides, x.nbytes, list(x), 1 in y


def other_libraries(x, y):
    frame = pd.DataFrame(np.asarray(x))
    return (
        scipy.special.erf(x),
        (y[0] + frame[0]),
        np.apply_along_axis(sum, 0, y),
        x + np.ma.ones(4),
    )


def copies(x, y):
    kept = copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x.copy()
    x += 1
    return kept, f"{x.sum():.3f}", str(x)


def caught_errors(x, y):
    try:
        return np.linalg.cholesky(x - 100)
    except np.linalg.LinAlgError:
        try:
            return x + y[:, :3]
        except ValueError:
            return x


def silenced_warnings(x, y):
    with np.errstate(all="ignore"):
        return np.log(x) / 0


def large_temporaries(x, y):
    wide = np.tile(x, (40, 40))
    view = (wide * 2)[::2]
    return (np.exp(wide.T) + wide).sum(0), np.tanh(wide * 3 + 1) - wide, view + 1, view


def type_checks(x, y):
    np.testing.assert_equal(x, x + 0)
    checks = isinstance(x, np.ndarray), isinstance(x.sum(), float), isinstance(x.sum(), np.ndarray)
    return checks, einops.rearrange(x, "a b -> b a"), pd.DataFrame(y).to_numpy()


def read_only(x, y):
    x.setflags(write=False)
    y.flags.writeable = False
    return x.flags.writeable, np.asarray(y).flags.writeable


PROGRAMS = [
    *(write_through_a_view, overlapping_write, write_to_a_dropped_view, reshape_that_copies),
    *(scalars_are_not_written, plain_operand_changes, plain_array_is_written, lazy_settings),
    *(memory_that_was_read, view_of_a_plain_array, shapes_from_data, numbers_that_compare_equal),
    *(signed_zeros, several_results, methods, other_libraries, copies, caught_errors),
    *(silenced_warnings, large_temporaries, type_checks, read_only),
]


@pytest.mark.filterwarnings("error", "ignore:Setting the shape:DeprecationWarning")
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_equals_eager(program):
    for step in range(3):
        inputs = [data(4, 4, seed=2 * step), data(4, 4, seed=2 * step + 1)]
        lazy = program(*map(jv.lazy.array, inputs))
        jv.mark_step()
        assert_same(real(lazy), real(program(*inputs)))


def test_a_known_step_reuses_its_nodes_and_its_plan(cache):
    x, w = jv.lazy.array(data(8, 4)), jv.lazy.array(data(4, 3))
    before, reused = compiles(), jv.lazy.counters().get("IrNodeReused_numpy.matmul", 0)
    for step in range(5):
        y = np.tanh(x @ w * (step + 0.5)).sum()
        assert y._data is None
        jv.mark_step()
        assert float(y) == np.tanh(data(8, 4) @ data(4, 3) * (step + 0.5)).sum()
    assert list(compiles() - before) == [4, 1]
    assert jv.lazy.counters()["IrNodeReused_numpy.matmul"] - reused == 4
    assert cache.to_frame().hit_counter.tolist() == [4] * 4


def test_operands_match_by_position(cache):
    a, b = jv.lazy.array(data(3)), jv.lazy.array(data(3, seed=1))
    for swapped in (False, True):
        u, v = abs(a), abs(b)
        result = v - u if swapped else u - v
        jv.mark_step()
    assert_same(np.asarray(result), abs(data(3, seed=1)) - abs(data(3)))
    assert len(cache) == 4


def test_dead_ops_do_not_run():
    x = jv.lazy.array([1.0, 2.0])
    with np.errstate(all="raise"):
        x / 0
        kept = x + 1
    assert kept.tolist() == [2, 3]


def test_buffers_are_freed_and_reused():
    x = jv.lazy.array(np.ones(100_000))
    y = x
    for _ in range(50):
        y = np.tanh(y) * 0.5 + x
    tracemalloc.start()
    jv.mark_step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * x.nbytes


def test_an_error_names_the_line_of_this_recording_and_spares_the_rest():
    x = jv.lazy.array([1.0, 2.0])
    good = x[jv.lazy.array([1])]
    jv.mark_step()
    bad, line = x[jv.lazy.array([7])], sys._getframe().f_lineno
    worse, fine = bad + 1, x * 2
    with pytest.raises(
        IndexError, match=rf"out of bounds(?s:.*)test_lazy.py, line {line},"
    ) as raised:
        jv.mark_step()
    assert isinstance(raised.value, jv.JitvizError)
    for use in (np.asarray, lambda failed: failed * 2):
        with pytest.raises(IndexError):
            use(worse)
    assert (good.tolist(), fine.tolist()) == ([2], [2, 4])


@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_a_shuffle_that_would_lose_rows_is_refused():
    x, expected = jv.lazy.array(data(5, 2)), data(5, 2)
    with pytest.raises(jv.JitvizError, match=r"Shuffle np.asarray\(x\)"):
        np.random.default_rng(0).shuffle(x)
    for rows, column in ((np.asarray(x), x[:, 0]), (expected, expected[:, 0])):
        np.random.default_rng(0).shuffle(rows)
        np.random.default_rng(1).shuffle(column)
        rows[0] = rows[1]
    assert_same(np.asarray(x), expected)


def test_only_numbers_can_be_lazy():
    with pytest.raises(jv.JitvizError, match="numbers or booleans"):
        jv.lazy.array(["a"])


def test_a_loop_that_never_marks_stays_bounded(cache, monkeypatch):
    cache.limit = 500
    x = jv.lazy.array(0.0)
    with pytest.warns(UserWarning, match="mark_step"):
        for _ in range(3 * queue.MOST_PENDING):
            x = x + 1
            assert len(queue.QUEUE.entries) <= queue.MOST_PENDING
    assert len(cache) <= 500
    assert float(x) == 3 * queue.MOST_PENDING


@pytest.mark.parametrize("move", ["clear", "reset_current"])
def test_the_cursor_may_be_moved_while_ops_are_pending(cache, move):
    x = jv.lazy.array([1.0])
    for _ in range(2):
        first = x * 2.0
        getattr(cache, move)()
        second = x * 3.0
        assert (first - second).tolist() == [-1]
        jv.mark_step()


def test_threads_run_their_own_loops():
    def loop(seed):
        x, expected = jv.lazy.array(data(5, seed=seed)), data(5, seed=seed)
        for _ in range(300):
            x, expected = np.sin(x) * 1.5 + x, np.sin(expected) * 1.5 + expected
            jv.mark_step()
        assert_same(np.asarray(x), expected)
        return len(jv.TrieCache.get())

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(loop, range(3))) == [3] * 3


def test_another_threads_write_comes_after_our_pending_read():
    x = jv.lazy.array([1.0])
    before = x + 1
    thread = threading.Thread(target=x.__iadd__, args=(10,))
    thread.start()
    thread.join()
    assert (before.tolist(), x.tolist()) == ([2], [11])
