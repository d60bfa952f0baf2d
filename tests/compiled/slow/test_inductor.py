"""Inductor's own kernels. Each costs a C++ compile, so the programs are few and small."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._inductor import config, decomposition, lowering
from torch.utils.checkpoint import checkpoint

import jitviz as jv
from tests.compiled.programs import (
    Trainer,
    assert_well_placed,
    broken,
    cancelling,
    line_of,
    ops_of,
    randn,
    working_ops,
)

aten = torch.ops.aten


def worst(frame):
    return frame.loc[frame.own_error.idxmax()]


def test_kernels_have_their_ops_and_code_also_when_the_cache_is_warm():
    x, weight = randn(3, 4), randn(4, 4, seed=1)
    expected = torch.compile(broken)(x, weight)
    c = jv.inspect_compiled(broken, (x, weight))

    kernels = c.kernels()
    assert [ops_of(c, handles) for handles in kernels.handles] == [
        ["mm"],
        ["relu", "sum", "gt"],
        ["cos", "mul"],
    ]
    assert kernels.graph.tolist() == [0, 0, 1] and kernels.op_type[0] == "mm"
    assert 'extern "C"' in kernels.code[2] and "cos" in kernels.code[2]
    assert "jitviz" not in "".join(kernels.code)
    assert torch.equal(c(x, weight), expected)
    times = c.profile(x, weight)
    assert times.kernel.tolist() == kernels.kernel.tolist()
    assert (times.time_us > 0).all() and (times.eager_us > 0).all()
    assert c.compare(x, weight).error.max() < 1e-6


def test_a_training_step_with_a_graph_break():
    x, y = randn(4, 8), randn(4, 4, seed=1)
    trainer, twin = (Trainer(partial(torch.optim.SGD, momentum=0.9)) for _ in range(2))
    trainer.step(x, y), twin.step(x, y)  # the first makes the optimiser's state
    c, compiled = jv.inspect_compiled(trainer.step, (x, y)), torch.compile(twin.step)
    compiled(x, y)

    assert torch.equal(c(x, y), compiled(x, y))
    assert all(map(torch.equal, trainer.state(), twin.state()))
    assert_well_placed(c)
    assert line_of(Trainer.step, "print(") in c.graph_breaks().line.tolist()
    kernels, ops = c.kernels(), working_ops(c)
    backward = [op for handles in kernels.handles[kernels.stage == 1] for op in ops_of(c, handles)]
    assert {"gelu_backward", "native_batch_norm_backward", "mse_loss_backward"} <= set(backward)
    assert "aten.mse_loss.default" in ops.op[ops.fate.isin(["kernel", "recomputed"])].tolist()
    frame = c.compare(x, y)
    assert frame.attrs["output_error"] < 1e-5 and frame.own_error.max() < 1e-5
    # The first bias is cancelled by the batch norm, so its gradient and its momentum are zero.
    assert frame.note[frame.error > 1e-5].str.contains("rounding noise").all()


def test_bfloat16_rounding_is_traced_to_its_line_and_compiled_is_nearer():
    x = randn(64).bfloat16()
    frame = jv.inspect_compiled(cancelling, x).compare(x)

    assert frame.kernel.nunique() == 1
    assert worst(frame).line == line_of(cancelling, "+ 256")
    assert frame.error.iloc[0] == 0
    last, exact = frame.iloc[-1], cancelling(x.double())
    assert last.nearer == "compiled"
    eager = (cancelling(x).double() - exact).norm() / exact.norm()
    assert last.eager_to_float64 == pytest.approx(float(eager))


def activated(x):
    scaled = x * 3
    soft = nn.functional.softplus(scaled)
    return soft.tanh() + x


@pytest.fixture
def decompositions():
    yield decomposition.decompositions
    decomposition.fast_random_decomps.cache_clear()


def test_a_fault_in_a_decomposition_is_traced_to_its_line(decompositions, monkeypatch):
    monkeypatch.setitem(decompositions, aten.softplus.default, lambda x, *_: x.exp().add(1.5).log())
    decomposition.fast_random_decomps.cache_clear()
    frame = jv.inspect_compiled(activated, randn(64)).compare(randn(64))

    assert worst(frame).line == line_of(activated, "softplus")
    assert worst(frame).nearer == "eager"
    assert frame.own_error.nlargest(2).iloc[-1] < 1e-6
    assert frame.error.iloc[-1] > 0.01


def test_a_failure_inside_inductor_has_the_users_line(monkeypatch):
    def fail(*args):
        raise ArithmeticError("planted")

    monkeypatch.setitem(lowering.lowerings, aten.tanh.default, fail)
    with pytest.raises(jv.LoweringError, match=r"(?s)inside Inductor.*planted.*soft\.tanh\(\)"):
        jv.inspect_compiled(activated, randn(64))


def test_without_a_compiler_the_error_says_so():
    missing = config.patch({"cpp.cxx": (None, "no-such-compiler")})
    with missing, pytest.raises(jv.LoweringError, match=r"needs a C\+\+ compiler"):
        jv.inspect_compiled(activated, randn(7))


def test_random_ops_are_named_and_are_no_errors():
    def dropping(x, weight):
        kept = nn.functional.dropout(x @ weight, 0.5)
        return kept @ weight

    x, weight = randn(8, 8), randn(8, 8, seed=1)
    c = jv.inspect_compiled(dropping, (x, weight))
    frame = c.compare(x, weight).set_index("op")

    assert_well_placed(c)
    assert frame.note["aten.bernoulli_.float"].startswith("random")
    first, last = frame.loc["aten.mm.default"].itertuples()
    assert first.error == 0 and not first.random
    assert last.random and last.own_error < 1e-6
    assert not (frame.error > 1e-6).any() and not (frame.own_error > 1e-6).any()


def test_attention_that_a_pattern_replaces_keeps_its_ops():
    def attend(q, k, v):
        return (q @ k.transpose(-2, -1)).div(4.0).softmax(dim=-1) @ v

    q, k, v = (randn(2, 2, 8, 16, seed=seed) for seed in range(3))
    c = jv.inspect_compiled(attend, (q, k, v))

    (kernel,) = c.kernels().itertuples()
    assert "attention" in kernel.op_type
    assert ops_of(c, kernel.handles) == ["bmm", "div", "_softmax", "bmm"]
    assert c.compare(q, k, v).own_error.max() < 1e-5


def test_a_checkpoint_is_recomputed_in_backward_with_dynamic_sizes():
    def layer(x, weight):
        return checkpoint(lambda x: (x @ weight) @ weight, x, use_reentrant=False)

    x, weight = randn(3, 4), randn(4, 4, seed=1).requires_grad_()
    c = jv.inspect_compiled(layer, (x, weight), backward=True, dynamic=True)

    ops = working_ops(c)
    assert ops.fate[ops.stage == 0].tolist() == ["recomputed", "kernel"]
    assert (ops.match == "exact").all() and all(c.kernels().handles)
    frame = c.compare(randn(5, 4), weight)
    assert frame.error.max() < 1e-6 and frame.attrs["output_error"] < 1e-6


def test_adam_takes_another_path_when_compiled_and_is_matched_by_line():
    def after_a_step(run):
        weight = torch.ones(2, requires_grad=True)
        weight.grad = randn(2)
        optimiser = torch.optim.Adam([weight])
        return run(optimiser.step), weight, optimiser.state[weight]["step"]

    c, weight, count = after_a_step(jv.inspect_compiled)
    frame, ops = c.compare(), working_ops(c).set_index("op")

    assert count == 1 and torch.equal(weight, after_a_step(lambda step: torch.compile(step)())[1])
    assert ops.match[["aten.lerp_.Scalar", "aten.addcdiv_.default"]].tolist() == ["exact", "line"]
    assert frame.error.notna().all() and frame.error.max() < 1e-3


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight.T, x.T @ gradient


def test_a_custom_function_and_a_weight_that_two_graphs_share():
    def shared(x, weight):
        hidden = Product.apply(x, weight) @ weight
        print(end="")
        return hidden @ weight

    x, weight = randn(4, 8), randn(8, 8, seed=1).requires_grad_()
    c = jv.inspect_compiled(shared, (x, weight), backward=True)

    products = working_ops(c).query("op == 'aten.mm.default' and stage == 1")
    # Only the trace takes the gradient of `x`.
    assert sorted(products.fate) == ["kernel"] * 5 + ["removed"]
    assert set(c.kernels().match) == {"exact"}
    # Eager sums the weight's three gradients in another order, which must not show as an error.
    assert not (c.compare(x, weight).error > 1e-6).any()


def test_a_gradient_that_is_only_noise_is_blamed_on_no_op():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Tanh())
    x = randn(2, 2, 2, 2)
    frame = jv.inspect_compiled(model, x, backward=True).compare(x)

    assert frame.own_error.max() < 1e-4 and frame.attrs["output_error"] < 1e-4
