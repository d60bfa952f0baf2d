import ast
import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv
from jitviz.capture.cell import CellTracing
from jitviz.capture.cell_rewrite import offering_arrays
from tests.compare import assert_same


def run_cell(source, namespace, **options):
    with CellTracing(source, namespace, **options) as trace:
        exec(compile(offering_arrays(ast.parse(source)), "<string>", "exec"), namespace)
    return trace


def labels(trace, kind):
    return [node.label for node in trace.graph if node.kind == kind]


def test_a_block_takes_inputs_and_leaves_plain_arrays():
    x = original = np.arange(3.0)
    with jv.tracing() as trace:
        x = trace.input(x)
        y = np.sin(x)
        listed = [y + 1]

    assert x is original and type(y) is type(listed[0]) is np.ndarray
    assert labels(trace, "input") == ["x"] and trace.result["y"] is y
    fresh = np.ones(3)
    assert_same(trace(fresh), {"y": np.sin(fresh), "listed": [np.sin(fresh) + 1]})
    assert_same(trace()["y"], y)
    with pytest.raises(jv.JitvizError, match="only inside"):
        trace.input(x)


def test_a_block_that_raises_keeps_its_graph():
    with pytest.raises(KeyError), jv.tracing() as trace:
        y = np.zeros(2) + 1
        raise KeyError
    assert type(y) is np.ndarray and len(trace.graph) == 2 and isinstance(trace.error, KeyError)


@pytest.mark.parametrize("zero_first", [True, False])
def test_replaying_a_training_step_trains(zero_first):
    def make():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 1))
        return net, torch.optim.SGD(net.parameters(), lr=0.1)

    def step(net, optimizer, batch):
        if zero_first:
            optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()
        if not zero_first:
            optimizer.zero_grad()

    (net, optimizer), (twin, twin_optimizer) = make(), make()
    batches = torch.randn(3, 8, 3).unbind()
    with jv.tracing() as trace:
        step(net, optimizer, trace.input(batches[0].clone(), "batch"))
    for batch in batches[1:]:
        trace(batch)
    for batch in batches:
        step(twin, twin_optimizer, batch)
    assert_same(dict(net.state_dict()), dict(twin.state_dict()))
    assert_same([p.grad for p in net.parameters()], [p.grad for p in twin.parameters()])


def test_replayed_gradients_accumulate_as_eager_ones_do():
    net = nn.Linear(2, 1)
    twin, x = copy.deepcopy(net), torch.randn(4, 2)
    trace = jv.trace(lambda x: net(x).sum().backward(), x)
    trace(x * 2)
    for batch in (x, x * 2):
        twin(batch).sum().backward()
    assert_same(net.weight.grad, twin.weight.grad)


def test_a_cell_traces_its_variables_and_what_they_hold():
    namespace = {"np": np, "__name__": "notebook"}
    exec("W = np.eye(2)\ndef project(v): return v @ W", namespace)
    x, pair = np.ones(2), (np.ones(2), "label")
    namespace |= {"x": x, "data": {"pair": pair}, "model": SimpleNamespace(bias=np.ones(2))}
    trace = run_cell("y = project(x) + data['pair'][0] + model.bias\nx += 1", namespace)

    assert labels(trace, "input") == ["x", "data['pair'][0]", "W"]
    assert labels(trace, "constant") == ["model.bias"]
    assert namespace["x"] is x and namespace["data"]["pair"] is pair
    assert (
        type(namespace["y"]) is type(namespace["W"]) is type(namespace["model"].bias) is np.ndarray
    )
    assert trace.to_frame().line.notna().all()
    fresh = np.full(2, 5.0)
    assert_same(trace(x=fresh), {"x": np.full(2, 6.0), "y": np.full(2, 7.0)})
    assert_same(fresh, np.full(2, 6.0))
    assert_same(trace()["y"], namespace["y"])


def test_a_cell_names_its_models_and_replays_by_variable():
    namespace = {"model": nn.Sequential(nn.Linear(2, 2)), "x": torch.ones(2), "scale": 2}
    trace = run_cell("out = model(x) * scale", namespace)
    assert labels(trace, "constant") == ["model.0.weight", "model.0.bias"]
    assert "model.0" in set(trace.to_frame().scope)
    assert_same(trace(x=torch.zeros(2))["out"], namespace["model"](torch.zeros(2)) * 2)
    with pytest.raises(jv.ReplayError, match="scale was 2"):
        trace(scale=3)
    with pytest.raises(jv.JitvizError, match="unexpected keyword argument 'z'"):
        trace(z=1)


def test_a_cell_that_fails_or_imports_leaves_its_namespace_plain():
    namespace = {"x": np.ones(2)}
    with pytest.raises(ValueError, match="broadcast"):
        run_cell("from numpy import zeros\ny = x + zeros(2)\ny + zeros(3)", namespace)
    assert namespace["zeros"] is np.zeros
    assert type(namespace["x"]) is type(namespace["y"]) is np.ndarray


@pytest.mark.parametrize(
    ("source", "inputs"),
    [
        ("y = x * 2; z = y + 1", ["x"]),
        ("y = y + x", ["y", "x"]),
        ("y += x", ["y", "x"]),
        ("y[0] = x[0]", ["x", "y"]),
        ("for y in x:\n    z = y * 2\nz + y", ["x"]),
        ("if len(x) > 5:\n    y = x\nz = y * 2", ["x", "y"]),
        ("z = old_y(); y = x", ["x", "y"]),
    ],
)
def test_a_variable_that_a_cell_assigns_first_is_no_input(source, inputs):
    namespace = {name: np.ones(2) for name in "xyz"}
    exec("def old_y(): return y * 2", namespace)
    assert labels(run_cell(source, namespace), "input") == inputs


def test_what_a_cell_reads_from_files_is_traced(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(2))
    np.savez(tmp_path / "w.npz", w=np.arange(2.0))
    namespace = {"np": np, "folder": tmp_path}
    source = "x = np.load(folder / 'x.npy'); x += 1; y = x * np.load(folder / 'w.npz')['w']"
    trace = run_cell(source, namespace)
    assert labels(trace, "input") == ["input0", "input1"]
    for y in (namespace["y"], trace()["y"]):
        assert_same(y, np.array([0.0, 2.0]))
    assert_same(trace(input1=np.ones(2))["y"], np.full(2, 2.0))
