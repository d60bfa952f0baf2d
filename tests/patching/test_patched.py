"""A patched trace is a whole trace, or says what it cannot do."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jitviz as jv
from jitviz.rpc.services import service_of
from tests.compare import assert_same, seed


def hidden(x, w):
    return np.tanh(x @ w)


def network(x, w):
    with jv.scope("hidden"):
        h = np.tanh(x @ w)
    return h * 3 + x


def arrays(number=0):
    rng = np.random.default_rng(number)
    return rng.normal(size=(2, 3)), rng.normal(size=(3, 3))


def mlp():
    seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 3)


def node_of(trace, op):
    return next(node.id for node in trace.graph if op in node.op)


def test_statistics_diff_and_first_nan_follow_the_patch():
    x, w = arrays()
    trace = jv.trace(network, (x, w), stats=True)
    frame = trace.to_frame()
    patched = trace.patched({"hidden": np.full((2, 3), 7.0)})
    after = patched.to_frame()
    assert after[["node", "op"]].equals(frame[["node", "op"]])
    for row in after.itertuples():
        assert (row.min, row.max) == (patched.value(row.node).min(), patched.value(row.node).max())
    assert trace.to_frame().equals(frame)
    changes = trace.diff(patched)
    assert changes[["op", "detail"]].values.tolist() == [
        ["numpy.tanh", "patched in the second trace"]
    ]
    assert patched.diff(patched).empty
    assert trace.patched({"hidden": lambda h: h * np.nan}).first_nonfinite().op == "numpy.tanh"
    assert trace.first_nonfinite() is None
    assert "patched" in repr(patched)


def test_a_function_runs_once_for_the_run_and_once_for_each_replay():
    calls = []

    def add_count(value):
        calls.append(value)
        return value + len(calls)

    x, w = arrays()
    patched = jv.trace(network, (x, w)).patched({"hidden": add_count})
    assert_same(patched.value("hidden"), hidden(x, w) + 1)
    assert_same(patched.value(""), patched.result)
    assert_same(patched.patched({"": np.negative}).result, -patched.result)
    assert len(calls) == 1
    x, w = arrays(1)
    assert_same(patched(x, w), (hidden(x, w) + 2) * 3 + x)


def test_the_users_array_and_the_result_share_nothing_with_the_trace():
    def program(x):
        y = x * 2
        y += 1
        return y, x

    x, given = np.ones(3), np.zeros(3)
    patched = jv.trace(program, x).patched({1: given})
    assert not given.any()
    given += 5
    patched.result[1][:] = 9
    assert_same((patched.value(2), patched(x)[0], x), (np.ones(3),) * 3)


def test_inputs_and_weights_are_patched_in_copies():
    model, x = mlp()
    twin, state = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    twin[0].weight.data *= 2
    patched = jv.trace(model, x).patched({"0.weight": lambda w: w.mul_(2), 0: torch.abs})
    with torch.no_grad():
        assert_same(patched.result, twin(x.abs()))
        assert_same(patched.value(0), x.abs())
        assert_same(patched.patched({0: torch.neg}).result, twin(-x.abs()))
        assert_same(patched(x - 1), twin((x - 1).abs()))
    assert_same(model.state_dict(), state)
    details = set(patched.diff(jv.trace(model, x)).detail)
    assert details == {f"{name} patched in the first trace" for name in ("input", "0.weight")}


def test_a_block_replays_with_its_input_patched_once():
    x = torch.ones(2)
    with jv.tracing() as trace:
        y = trace.input(x) + 1
    patched = trace.patched({0: lambda value: value * 3})
    assert_same((patched.result["y"], patched()["y"]), (y + 2, y + 2))


def test_a_patch_of_a_write_or_of_a_view_that_is_written_reaches_the_whole_array():
    def program(x):
        x[0] += 1
        return x * 1

    x = torch.zeros(2, 2)
    trace = jv.trace(program, x)
    view = trace.patched({node_of(trace, "select"): torch.full((2,), 5.0)})
    assert view.result.tolist() == [[6, 6], [0, 0]]
    assert view.value(node_of(trace, "mul")).tolist() == [[6, 6], [0, 0]]
    assert trace.patched({node_of(trace, "add_"): torch.neg}).result.tolist() == [[-1, -1], [0, 0]]
    assert (x.tolist(), trace.value(0).tolist()) == ([[1, 1], [0, 0]], [[0, 0], [0, 0]])


def test_a_node_with_several_outputs():
    x = torch.tensor([3.0, 1.0, 2.0])
    trace = jv.trace(lambda x: x.sort()[0] * x.sort()[1], x)
    assert trace.patched({1: lambda pair: (pair[0] * 0 + 1, pair[1])}).result.tolist() == [1, 2, 0]
    assert trace.patched({1: torch.ones(3)}).result.tolist() == [1, 2, 0]
    both = jv.trace(lambda x: torch.mul(*x.sort()), x)
    assert both.patched({1: (None, torch.ones(3, dtype=torch.long))}).result.tolist() == [1, 2, 3]
    with pytest.raises(jv.JitvizError, match="it has 2 outputs"):
        both.patched({1: torch.ones(3)})


@pytest.mark.parametrize(
    "given",
    [
        np.full((5, 4), 2.0),
        np.full((4, 5), 2, np.int8).T[::-1],
        torch.full((5, 4), 2, dtype=torch.bfloat16),
        torch.full((1, 1), 2.0, requires_grad=True).expand(5, 4),
    ],
)
def test_arrays_of_other_libraries_and_dtypes_are_converted(given):
    model, x = mlp()
    expected = model[2](torch.full((5, 4), 2.0)).detach()
    assert_same(jv.trace(model, x).patched({"1": given}).result, expected)


def test_a_tensor_patches_numpy_and_a_number_patches_a_scalar():
    x, w = arrays()
    assert_same(jv.trace(network, (x, w)).patched({"hidden": torch.ones(2, 3)}).result, 3 + x)
    total = jv.trace(lambda x: x.sum() * x, x)
    assert_same(total.patched({1: 2}).result, 2 * x)
    assert_same(total.patched({1: np.zeros_like}).value(1), np.float64(0))


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        (np.zeros(3), r"float64\[2, 3\], and its replacement has another shape: float64\[3\]"),
        (lambda h: h.sum(), "another shape"),
        (0, "another shape"),
        (np.zeros((2, 3), complex), "cannot hold complex128"),
        (np.full((2, 3), "a"), "another type"),
        (torch.ones(2, 3).to_sparse(), "another type"),
        ("zero", "is a str, not an array"),
        (None, "is a NoneType"),
    ],
)
def test_an_unfit_patch_is_refused_with_the_line(patch, message):
    with pytest.raises(jv.ReplayError, match=message) as caught:
        jv.trace(network, arrays()).patched({"hidden": patch})
    assert "h = np.tanh(x @ w)" in str(caught.value)


def test_whole_numbers_must_fit():
    trace = jv.trace(lambda x: x + 1, np.ones(2, np.uint8))
    assert trace.patched({0: np.array([3, 4])}).result.tolist() == [4, 5]
    for given in (np.array([3, 300]), np.array([0.5, 1])):
        with pytest.raises(ValueError, match="cannot hold"):
            trace.patched({0: given})


def test_a_flipped_guard_is_refused_with_the_line():
    def branching(x):
        y = x + 1
        if y.sum() > 0:
            return x * 2
        return x

    trace = jv.trace(branching, np.ones(2))
    with pytest.raises(jv.ReplayError, match=r"(?s)patch of node 1.*branch.*if y\.sum\(\) > 0"):
        trace.patched({1: np.negative})
    patched = trace.patched({1: lambda y: y - 1})
    with pytest.raises(jv.ReplayError, match="another branch"):
        patched(np.full(2, -0.5))


def test_an_escape_and_a_failed_run_are_refused():
    trace = jv.trace(lambda x: torch.tensor((x + 1).tolist()), torch.ones(2))
    with pytest.raises(jv.ReplayError, match="escaped"):
        trace.patched({1: torch.neg})
    with pytest.raises(ValueError, match="matmul"):
        jv.trace(lambda x: -x @ np.ones(5), np.ones(2))
    with pytest.raises(jv.ReplayError, match="raised ValueError"):
        jv.last_trace().patched({1: np.abs})


@pytest.mark.parametrize("size", [3, 3000])
def test_numpy_draws_are_the_same_and_the_global_state_stays(size):
    def noisy(x, rng, change=lambda value: value):
        with jv.scope("noise"):
            noise = np.random.normal(size=size)
        centre = change(noise) + x
        return np.random.normal(centre) + rng.normal(centre) + np.random.rand(size)

    seed(0)
    expected = noisy(np.ones(size), np.random.default_rng(0), np.abs)
    seed(0)
    trace = jv.trace(noisy, (np.ones(size), np.random.default_rng(0)))
    seed(5)
    patched = trace.patched({"noise": np.abs})
    assert_same((patched.result, patched.value("")), (expected, expected))
    assert_same(patched.patched({0: np.ones(size)}).result, expected)
    assert np.random.rand() == np.random.RandomState(5).rand()


def test_gradients_are_right_where_inputs_and_weights_are_patched():
    model, x = mlp()
    patched = jv.trace(model, x, backward=True).patched({0: x * 2, "2.weight": torch.ones(2, 4)})
    model[2].weight.data.fill_(1)
    doubled = (x * 2).requires_grad_()
    model(doubled).sum().backward()
    expected = {"input": doubled.grad} | {name: p.grad for name, p in model.named_parameters()}
    assert_same(dict(sorted(patched.gradients.items())), dict(sorted(expected.items())))

    x, w = arrays()
    patched = jv.trace(network, (x, w), backward=True).patched({"w": w * 2})
    assert_same(patched.gradients, jv.trace(network, (x, w * 2), backward=True).gradients)


@pytest.mark.parametrize("repeats", [False, True])
def test_gradients_through_a_patch_are_refused(repeats):
    model, x = mlp()

    def call(x):
        return checkpoint(model, x, use_reentrant=False) if repeats else model(x)

    trace = jv.trace(call, x, backward=True, stats=True)
    patched = trace.patched({node_of(trace, "tanh"): torch.zeros_like})
    assert_same((patched.result, patched(x)), (model[2].bias.detach().expand(5, 2),) * 2)
    for ask in (lambda: patched.gradients, lambda: patched.value(len(trace.graph) - 1)):
        with pytest.raises(jv.ReplayError, match="backward pass was recorded without the patch"):
            ask()
    assert patched.to_frame().query("stage == 1")["max"].isna().all()
    assert patched.first_nonfinite() is None
    assert trace.gradients


def test_a_training_step_is_patched_without_training_and_does_not_replay():
    model, x = mlp()
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    bias = model[2].bias.detach().clone()

    def step(x):
        optimiser.zero_grad()
        loss = model(x).sum()
        loss.backward()
        optimiser.step()
        return loss.detach()

    trace = jv.trace(step, x)
    before = copy.deepcopy([(p.detach(), p.grad) for p in model.parameters()])
    patched = trace.patched({node_of(trace, "tanh"): torch.zeros_like})
    torch.testing.assert_close(patched.result, bias.sum() * 5)
    trace.patched({0: torch.neg})
    with pytest.raises(jv.ReplayError, match="lasting effects"):
        patched(x)
    assert_same([(p.detach(), p.grad) for p in model.parameters()], before)


def test_what_would_drop_the_patches_refuses(tmp_path):
    patched = jv.trace(network, arrays()).patched({"hidden": np.negative})
    for action in (lambda t: t.save(tmp_path / "t.jvt"), jv.lower, service_of):
        with pytest.raises(jv.JitvizError, match="a patched trace cannot be"):
            action(patched)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_tracing_a_patched_trace_makes_ops_of_the_patches(library, tmp_path):
    if library == "numpy":
        sample, fresh = arrays(), arrays(1)
        patches = {"hidden": clear_first, "w": np.ones((3, 3))}
        patched = jv.trace(network, sample).patched(patches)
    else:
        model, x = mlp()
        sample, fresh = (x,), (x + 1,)
        patched = jv.trace(model, x).patched({"1": clear_first, "2.bias": np.ones(2)})
    plain = jv.trace(patched, sample)
    plain.save(tmp_path / "t.jvt")
    assert_same(jv.load(tmp_path / "t.jvt")(*fresh), patched(*fresh))
    np.testing.assert_allclose(jv.lower(plain)(*fresh), patched(*fresh), rtol=1e-5)


def clear_first(value):
    value[0] = 0


def test_a_loaded_trace_is_patched_and_outlives_its_source(tmp_path):
    model, x = mlp()
    trace = jv.trace(model, x, stats=True, backward=True)
    trace.save(tmp_path / "t.jvt")
    loaded = jv.load(tmp_path / "t.jvt")
    patched = loaded.patched({"1": torch.neg})
    of_input = loaded.patched({0: torch.neg})
    loaded.close()
    with torch.no_grad():
        assert_same(patched.result, model[2](-model[:2](x)))
        assert_same(patched(x + 1), model[2](-model[:2](x + 1)))
    assert_same(patched.value("2"), patched.result)
    assert_same(of_input.gradients, jv.trace(model, -x, backward=True).gradients)
    trace.save(tmp_path / "t.jvt", weights=False)
    with pytest.raises(jv.ReplayError, match="weights=True"):
        jv.load(tmp_path / "t.jvt").patched({"1": torch.neg})


def test_an_onnx_file_is_patched(tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        net (float[N] x) => (float[N] y) <float[1] w = {2}> { h = Relu(x)  y = Mul(h, w) }"""
    )
    model.graph.node[0].name = "/act/Relu"
    onnx.save(model, path := tmp_path / "net.onnx")
    x = np.array([-1, 2], np.float32)
    with pytest.raises(jv.ReplayError, match="no value yet"):
        jv.load(path).patched({"act": np.negative})
    trace = jv.load(path)
    trace(x)
    patched = trace.patched({"act": lambda h: h + 1, "w": np.array([3.0])})
    assert trace(x * 2).tolist() == [0, 8]
    assert (patched.result.tolist(), patched.value("act").tolist()) == ([3, 9], [1, 3])
    assert patched(np.ones(3, np.float32)).tolist() == [6, 6, 6]
    with pytest.raises(jv.ReplayError, match="another shape"):
        trace.patched({"act": x})(np.ones(3, np.float32))


@pytest.mark.parametrize("target", ["query", "key"])
def test_one_array_for_two_arguments_is_refused(target):
    def scores(query, key):
        return query @ key.T

    x = np.eye(2)
    with pytest.raises(jv.ReplayError, match="same array as"):
        jv.trace(scores, (x, x)).patched({target: 2 * x})
    assert np.array_equal(jv.trace(scores, (x, x.copy())).patched({target: 2 * x}).result, 2 * x)
