"""A cell follows the arrays that libraries give it. Elsewhere, a notice says what was missed."""

import builtins

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import linalg, sparse
from sklearn.linear_model import SGDRegressor
from sklearn.model_selection import KFold, train_test_split

import jitviz as jv
from jitviz.capture import cell
from tests.capture.test_blocks import labels, run_cell
from tests.compare import assert_same


def notebook():
    frame = pd.DataFrame({"a": [1.0, 0.5, 2, 4], "b": [1, 2, 3, 4]})
    tools = {"KFold": KFold, "split": train_test_split, "SGDRegressor": SGDRegressor}
    return {
        "np": np,
        "linalg": linalg,
        "df": frame,
        "S": sparse.eye_array(2),
        "__name__": "__main__",
    } | tools


def ops(trace):
    return [node.op.removeprefix("numpy.") for node in trace.graph if node.kind == "op"]


@pytest.mark.parametrize(
    ("source", "inputs", "recorded"),
    [
        ("X = df.to_numpy(); Z = np.log(X) - X.mean()", ["X"], ["log", "mean", "subtract"]),
        ("Z = np.log(df.to_numpy())", ["input0"], ["log"]),
        ("Z = df.a.values.sum()", ["values"], ["sum"]),
        ("X: np.ndarray = np.asarray(df); Z = -X", ["X"], ["negative"]),
        ("X = df.to_numpy(); X = linalg.pinv(X); Z = -X", ["X", "X_2"], ["negative"]),
        ("A, B = split(df.values, shuffle=False); Z = A + B", ["values", "A", "B"], ["add"]),
        ("for _, i in KFold(2).split(df): Z = i + 1", ["_", "i", "__2", "i_2"], ["add", "add"]),
        ("Z = [df[name].to_numpy().max() for name in df]", ["input0", "input1"], ["max", "max"]),
        ("Z = np.tanh(S @ np.ones(2))", ["input0"], ["ones", "tanh"]),
        ("def read(): return df.to_numpy()\nZ = read() * 2", ["input0"], ["multiply"]),
    ],
)
def test_what_a_library_returns_to_a_cell_is_an_input(source, inputs, recorded):
    traced, eager = notebook(), notebook()
    trace = run_cell(source, traced)
    exec(source, eager)

    assert (labels(trace, "input"), ops(trace)) == (inputs, recorded)
    assert_same(traced["Z"], eager["Z"])
    assert_same(trace()["Z"], eager["Z"])
    assert not trace.notices or "def " in source
    assert not [name for name in vars(builtins) if "jitviz" in name]


def test_such_an_input_is_blamed_replaced_and_written_like_any_other():
    source = "X = df.to_numpy(copy=True)\nX -= 0.5\nL = np.log(X)\nprint(f'{L.sum():.1f}')"
    with np.errstate(divide="ignore"):
        trace = run_cell(source, notebook(), stats=True)

    assert (trace.first_nonfinite().op, trace.first_nonfinite().line) == ("numpy.log", 3)
    other = np.asfortranarray(np.full((4, 2), 1.5))
    assert_same(trace(X=other)["L"], np.zeros((4, 2)))


def test_a_library_that_writes_to_an_array_that_it_returned_is_seen():
    source = """
model = SGDRegressor(random_state=0).partial_fit(df, df.a)
w = model.coef_
first = w * 2
model.partial_fit(df, df.a)
second = w * 2
"""
    namespace = notebook()
    trace = run_cell(source, namespace)

    assert not np.array_equal(namespace["first"], namespace["second"])
    assert "written by untraced code" in labels(trace, "constant")


def test_past_the_limit_arrays_stay_plain_and_a_notice_says_so(monkeypatch):
    monkeypatch.setattr(cell, "MAX_TAKEN", 3)
    trace = run_cell("for _ in range(5): Z = df.to_numpy() + 1", notebook())
    assert ops(trace) == ["add"] * 3
    assert "more than 3 arrays" in trace.notices[0]


def test_a_block_names_the_arrays_that_it_did_not_see_made():
    frame = notebook()["df"]
    with jv.tracing() as trace:
        table = frame.to_numpy()
        logs = np.log(table)
    assert_same(logs, np.log(table))
    assert "table, logs came from" in trace.notices[0] and "t.input" in trace.notices[0]


def test_a_function_is_told_of_the_library_that_gave_it_a_plain_array():
    frame = notebook()["df"]
    (notice,) = jv.trace(lambda x: x * np.log(frame.to_numpy()), np.ones(2)).notices
    assert "pandas.DataFrame.to_numpy (in <lambda>, line" in notice and "argument" in notice
    assert "result came from" in jv.trace(lambda: np.log(frame.to_numpy())).notices[0]
    assert "No array op" in jv.trace(frame.a.sum).notices[0]
    assert jv.trace(lambda x: x * np.log(np.arange(1, 3)), np.ones(2)).notices == []


@pytest.mark.parametrize(
    "source",
    [
        "def load():\n    X = df.to_numpy()\n    return X - X.mean(0)\nZ = -load()",
        "def load(): return df.to_numpy() * 2, 1\nX, n = load()\nZ = -X",
        "class Data:\n    def load(self): return df.to_numpy() * 2\nd = Data()\nZ = -d.load()",
    ],
)
def test_a_cell_is_told_of_a_helper_that_ran_before_its_first_op(source):
    trace = run_cell(source, notebook())
    assert ops(trace) == ["negative"]
    (notice,) = trace.notices
    assert "load() returned a plain array" in notice


def test_a_callback_gets_a_notice_only_if_it_may_have_run_ops():
    def notices(line):
        return run_cell(f"z = np.ones(4)\n{line}", notebook()).notices

    assert "<lambda>" in notices("y = df.pipe(lambda d: np.tanh(d.a.to_numpy())) + z")[0]
    assert "returned a plain array" in notices("y = (np.tanh((df.columns == 'a') * 1) + z[0])")[0]
    assert notices("y = df.assign(z=lambda d: z)") == []


def test_compiled_code_that_ran_eagerly_gets_a_notice():
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    in_place = torch.nn.Linear(2, 2)
    in_place.compile(backend="eager")
    compiled = torch.compile(torch.sin, backend="eager")
    for function in (torch.compile(layer, backend="eager"), in_place, lambda x: compiled(x) + 1):
        assert "ran eagerly" in jv.trace(function, x).notices[0]
    assert jv.trace(torch.compiler.disable(layer), x).notices == []
