"""A third library works throughout jitviz from one package and one registration."""

import gc
import math
import subprocess
import sys
import weakref

import numpy as np
import pytest

import jitviz as jv
from jitviz.errors import UsageError
from tests.dialects import grids
from tests.dialects.grids import Grid
from tests.dialects.toy_programs import OTHER, Net, X

pytestmark = pytest.mark.usefixtures("grids_registered")


def shrink(x):
    return x * 0.5 if float(grids.total(x)) > 5 else x


def run_python(code, *arguments):
    command = [sys.executable, "-c", f"import sys, jitviz as jv\n{code}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_call_has_its_ops_weights_scopes_and_lines():
    net = Net()

    trace = jv.trace(net, X)

    trace.graph.verify()
    frame = trace.to_frame()
    ops = frame[frame.kind == "op"]
    names = ["matmul", "squash", "matmul", "squash", "mul", "add"]
    assert trace.result.rows == net(X).rows
    assert list(ops.op) == [f"grids.{name}" for name in names]
    assert list(ops.scope) == ["first", "first", "second", "second", "head", "head"]
    assert [node.label for node in trace.graph.parameters] == ["first.weight", "second.weight"]
    assert trace.graph.nodes[-1].user_site.function == "__call__"
    assert set(ops["shape"]) == {(2, 2)}
    assert not trace.notices
    assert not grids.hooks


def test_a_replay_takes_new_inputs_and_the_weights_of_the_moment():
    net = Net()
    trace = jv.trace(net, X)
    assert trace(OTHER).rows == net(OTHER).rows

    net.first.weight = OTHER

    assert trace(X).rows == net(X).rows


def test_a_replay_refuses_another_branch_or_shape():
    trace = jv.trace(shrink, X)
    assert trace(Grid([[4, 3], [2, 1]])).rows == ((2, 1.5), (1, 0.5))

    with pytest.raises(jv.ReplayError, match=r"(?s)10\.0.*in shrink"):
        trace(Grid([[1, 0], [0, 1]]))
    with pytest.raises(jv.ReplayError, match=r"shape of argument x was \(2, 2\)"):
        trace(Grid([[1, 9]]))


def test_a_block_names_its_variables():
    x, weight = X, Grid(OTHER.rows)

    with jv.tracing() as trace:
        x = trace.input(x)
        y = x @ weight + Grid([[1, 1], [1, 1]])

    assert trace.result["y"] is y
    assert [node.label for node in trace.graph.parameters] == ["weight"]
    assert trace(OTHER)["y"].rows == (OTHER @ OTHER + 1).rows


def test_values_and_statistics_are_those_of_the_run():
    net = Net()
    trace = jv.trace(net, X, stats=True)
    (row,) = trace.to_frame().query("op == 'grids.squash' and scope == 'first'").itertuples()

    hidden = net.first(X)
    assert trace.value(row.node).rows == hidden.rows
    assert (row.min, row.max) == (np.min(hidden.rows), np.max(hidden.rows))


def test_the_first_nan_is_found():
    trace = jv.trace(lambda x: grids.root(x * 2) + x, OTHER, stats=True)

    assert math.isnan(trace.result.rows[0][1])
    assert trace.graph.nodes[trace.first_nonfinite().node].op == "grids.root"


def test_a_diff_shows_the_op_that_was_added():
    before = jv.trace(lambda x: x @ x + 1, X)
    after = jv.trace(lambda x: grids.squash(x @ x) + 1, X)

    assert "grids.squash" in before.diff(after).to_string()
    assert before.diff(before).empty


def test_a_failing_op_is_the_last_node():
    with pytest.raises(ValueError, match="differ"):
        jv.trace(lambda x: x * 2 + grids.total(x), X)

    last = jv.last_trace().graph.nodes[-1]
    assert (last.op, last.error) == ("grids.add", "ValueError: the shapes (2, 2) and (1, 1) differ")


def test_it_shares_a_trace_with_numpy_and_with_an_outer_trace():
    def both(grid, array):
        return jv.trace(shrink, grid).result, array * float(grids.total(grid))

    trace = jv.trace(both, (X, np.ones(2)))

    grid, array = trace(Grid([[4, 3], [2, 1]]), np.arange(2.0))
    assert (grid.rows, array.tolist()) == (((2, 1.5), (1, 0.5)), [0, 10])


def test_a_dropped_trace_is_freed_at_once():
    gc.disable()
    try:
        graph = weakref.ref(jv.trace(Net(), X).graph)
        jv.trace(shrink, X)
        assert graph() is None
    finally:
        gc.enable()


def test_a_saved_trace_replays_wherever_the_library_is_registered(tmp_path):
    net, path = Net(), tmp_path / "net.jvt"
    trace = jv.trace(net, X, stats=True)
    trace.save(path)

    loaded = jv.load(path)

    assert loaded(OTHER).rows == net(OTHER).rows
    assert loaded.value(len(trace.graph) - 1).rows == net(X).rows
    assert loaded.to_frame().equals(trace.to_frame())
    elsewhere = run_python("jv.load(sys.argv[1]).value(0)", path)
    assert "FormatError: no dialect is registered for the array library 'grids'" in elsewhere.stderr


def test_a_library_that_is_imported_during_a_trace_is_followed():
    done = run_python(
        "from tests.dialects import toy\n"
        "from jitviz.dialects import register\n"
        "register(toy.LIBRARY)\n"
        "with jv.tracing() as t:\n"
        "    from tests.dialects.grids import Grid\n"
        "    y = Grid([[1]]) * 2\n"
        "print(t.graph.nodes[-1].op, t()['y'].rows)"
    )

    assert done.stdout == "grids.mul ((2.0,),)\n", done.stderr


def test_what_it_has_no_part_in_is_refused_in_one_line():
    with pytest.raises(jv.LoweringError, match=r"\A.*grids.*\Z"):
        jv.lower(jv.trace(Net(), X))
    with pytest.raises(UsageError, match=r"\A.*cannot differentiate.*grids.*\Z"):
        jv.trace(Net(), X, backward=True)
