"""NumPy's buffers, against `tracemalloc` on the same program with no trace."""

import gc
import random
import tracemalloc

import numpy as np
import pytest
import scipy.ndimage
import scipy.spatial

import jitviz as jv

TABLE = np.ones(1000)


def untraced_peak(program, *args):
    program(*args)
    tracemalloc.start()
    try:
        program(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(autouse=True)
def no_collections():
    """A cycle of the tracer's own must not pass for want of a collection at the right time."""
    gc.disable()
    yield
    gc.enable()


def temporaries(x):
    return -(((x * 2 + 1) ** 2 - x) / 3)


def temporary_on_the_right(x):
    return x + 2 * (x * x)


def not_commutative(x):
    return 1 - np.exp(x)


def rebound(x):
    y = x * 2
    y = y + 1
    return y, x


def rebound_in_a_list(x):
    held = [x * 2]
    held[0] = held[0] + 1
    return held


def by_ufuncs(x):
    return np.add(np.multiply(x, 2), 1)


def narrow(x):
    return x.astype(np.float32) * 2.0 + 1


def broadcast(x):
    return x * 2 + x[0]


def view_keeps_its_owner(x):
    corner = (x * 2)[:1, :1]
    return np.sin(x) * corner[0, 0]


def reshape_copies(x):
    flat = x.T.reshape(-1)
    return np.concatenate([flat, flat])


def several_outputs(x):
    rows, columns = np.nonzero(x > 0.5)
    return rows + columns


def in_place(x):
    total = np.zeros_like(x)
    for step in range(3):
        total += np.sin(x + step)
        np.multiply(total, 2, out=total)
    return total


def through_a_library(x):
    smooth = scipy.ndimage.uniform_filter1d(x * 2, 3)
    return np.sin(x + smooth).sum()


def lent(x):
    total = np.asarray(memoryview(x * 2)).sum()
    return x * total


class Solver:
    def step(self, u):
        u = np.sin(u)
        v = np.cos(u)
        del u
        return np.exp(v) + np.tan(v)


def in_a_method(x):
    return Solver().step(np.tile(x, 2))


PROGRAMS = [
    *(temporaries, temporary_on_the_right, not_commutative, rebound, rebound_in_a_list, by_ufuncs),
    *(narrow, broadcast, view_keeps_its_owner, reshape_copies, several_outputs, in_place),
    *(through_a_library, lent, in_a_method),
]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("options", [{}, {"stats": True, "keep": "*"}], ids=["plain", "observed"])
def test_the_peak_is_tracemallocs(program, options):
    x = np.random.default_rng(0).random((500, 500))
    memory = jv.trace(program, x, **options).memory()
    assert memory.peak == pytest.approx(untraced_peak(program, x), rel=0.05)
    assert memory.resident == x.nbytes


def expression(rng, names, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(names)
    a, b = (expression(rng, names, depth - 1) for _ in range(2))
    forms = ["({} + {})", "({} - {})", "({} * {})", "(-{})", "np.tanh({})", "(0.5 * {})"]
    return rng.choice([*forms, "({} / 3)", "(1 - {})", "abs({})", "{}[::-1]"]).format(a, b)


@pytest.mark.parametrize("seed", range(20))
def test_the_peak_of_a_generated_program_is_tracemallocs(seed):
    rng, names, lines = random.Random(seed), ["x"], ["y = x + 1"]
    for _ in range(6):
        name = rng.choice("abc")
        lines.append(f"{name} = {expression(rng, names, 3)}")
        names.append(name)
    space = {"np": np}
    exec("def program(x):\n    " + "\n    ".join([*lines, "return y"]), space)
    x = np.linspace(0, 1, 100_000)
    expected = untraced_peak(space["program"], x)
    assert jv.trace(space["program"], x).memory().peak == pytest.approx(expected, rel=0.05), lines


def forgetful(x):
    distances = np.subtract.outer(x, x)
    nearest = distances.min(axis=1)
    weights = np.multiply.outer(nearest, x)
    return weights.sum(axis=0)


def test_the_frame_has_each_buffers_life():
    frame = jv.trace(forgetful, np.ones(100)).memory().to_frame()
    life = frame[["node", "bytes", "role", "last_use", "freed", "at_peak"]].fillna(-1)
    assert life.values.tolist() == [
        [0, 800, "input", 3, -1, False],
        [1, 80_000, "activation", 2, 4, True],
        [2, 800, "activation", 3, 4, True],
        [3, 80_000, "activation", 4, 4, True],
        [4, 800, "result", -1, -1, True],
    ]


def test_advice_names_the_line_of_a_buffer_that_is_held_too_long():
    memory = jv.trace(forgetful, np.ones(100)).memory()
    (advice,) = memory.advice
    assert (advice.kind, advice.node, advice.bytes, advice.saves) == ("held", 1, 80_000, 80_000)
    assert f":{forgetful.__code__.co_firstlineno + 1} is held" in advice.text
    assert "workspace" in repr(memory) and "allocator's cache" in repr(memory)


def test_advice_names_a_buffer_that_is_held_long_after_the_peak():
    def program(x):
        wide = np.exp(np.tile(x, 100))
        x = x * wide.sum()
        for _ in range(10):
            x = np.tanh(x)
        return x

    (advice,) = jv.trace(program, np.ones(10)).memory().advice
    assert (advice.node, advice.bytes, advice.saves) == (2, 8000, 0)


def first_rows(x, keep):
    rows = [keep((x * step)[:1]) for step in range(5)]
    return np.concatenate(rows)


def test_advice_names_buffers_that_small_views_keep_alive():
    x = np.ones((500, 500))
    viewing, copying = (lambda x: first_rows(x, lambda row: row)), lambda x: first_rows(x, np.copy)
    (advice,) = jv.trace(viewing, x).memory().advice
    assert (advice.kind, advice.bytes) == ("viewed", 5 * x.nbytes)
    assert f":{first_rows.__code__.co_firstlineno + 1} " in advice.text
    gain = untraced_peak(viewing, x) - untraced_peak(copying, x)
    assert advice.saves == pytest.approx(gain, rel=0.01)
    assert not jv.trace(copying, x).memory().advice
    returned = jv.trace(lambda x: [(x * step)[:1] for step in range(5)], x).memory()
    assert [item.kind for item in returned.advice] == ["viewed"]


@pytest.mark.parametrize("function", [np.std, np.var, np.median, np.linalg.norm])
def test_a_function_whose_temporaries_set_the_peak_is_named(function):
    def program(x):
        return function(x, axis=0)

    x = np.random.default_rng(0).random((500, 500))
    assert untraced_peak(program, x) >= x.nbytes
    assert "The true peak may be 2 MB or more" in repr(jv.trace(program, x).memory())
    elsewhere = jv.trace(lambda x: program(x) + np.tile(x, 3).sum(), x).memory()
    assert "true peak" not in repr(elsewhere)


@pytest.mark.parametrize(
    "function", [np.fft.fft, np.fft.rfft2, np.fft.ifftn, np.gradient, np.sinc, np.trapezoid]
)
def test_a_peak_that_falls_short_says_so(function):
    x = np.random.default_rng(0).random((200, 200))
    memory = jv.trace(lambda x: function(x), x).memory()
    assert untraced_peak(function, x) > 1.05 * memory.peak
    assert "The true peak may be" in repr(memory) and f"{function.__name__} at" in memory.limits[1]


def test_a_call_that_allocates_out_of_sight_is_named():
    memory = jv.trace(lambda x: scipy.spatial.distance.cdist(x, x).min(), np.ones((99, 3))).memory()
    assert "left the trace through cdist at test_numpy_memory.py:" in repr(memory)
    assert "left the trace" not in repr(jv.trace(lambda x: str(x.sum()), np.ones(9)).memory())


def test_a_plain_array_that_outlives_the_run_may_belong_to_the_peak(tmp_path):
    np.save(tmp_path / "table.npy", TABLE)

    def program(x):
        table = np.load(tmp_path / "table.npy")
        return table, table + x

    assert "8 kB came from code that" in repr(jv.trace(program, np.ones(1000)).memory())


def test_a_snapshot_of_locals_that_the_program_holds_is_left_alone():
    class Model:
        def run(self, x):
            variables = locals()
            return x + 1, sorted(variables)

    assert {"self", "x"} <= set(jv.trace(lambda x: Model().run(x), np.ones(2)).result[1])


def test_arrays_can_still_be_resized_in_place():
    plain = np.ones(10)

    def program(x):
        grown = x + plain
        grown.resize(1000, refcheck=False)
        plain.resize(20, refcheck=False)
        return grown.sum()

    memory = jv.trace(program, np.ones(10)).memory()
    assert (memory.peak, len(plain)) == (8000, 20)
    assert "Plain NumPy arrays are not counted" in repr(memory)


def test_a_global_array_is_resident():
    memory = jv.trace(lambda x: x * TABLE + TABLE[::-1], np.ones(1000)).memory()
    assert memory.resident == 16_000


def test_a_backward_pass_has_saved_values_and_gradients():
    traced = jv.trace(lambda x: np.sin(np.exp(x)).sum(), np.ones(1000), backward=True)
    roles = set(traced.memory().to_frame().role)
    assert {"saved for backward", "gradient"} <= roles


def test_a_run_that_ran_out_of_memory_says_what_it_asked_for():
    with pytest.raises(MemoryError):
        jv.trace(lambda x: (x + 1, np.empty((2**28, 2**28 + 1))), np.ones(10))
    assert jv.last_trace().memory().requested == 8 * 2**28 * (2**28 + 1)


def test_a_running_block_and_an_empty_one():
    with jv.tracing() as traced, pytest.raises(ValueError, match="still recording"):
        traced.memory()
    memory = traced.memory()
    assert (memory.peak, memory.resident, len(memory.to_frame())) == (0, 0, 0)
    assert "peak 0 B" in repr(memory)


def test_the_traces_frame_has_bytes_and_flops():
    frame = jv.trace(lambda a: (a @ a.T).T, np.ones((3, 5))).to_frame()
    assert frame.bytes.tolist() == [120, 0, 72, 0]
    assert frame.flops.tolist() == [0, 0, 2 * 3 * 5 * 3, 0]
