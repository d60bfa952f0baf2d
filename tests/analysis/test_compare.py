import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import jitviz as jv
from jitviz.analysis.comparison.axes import best_map

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 16)).astype(np.float32)
W = (RNG.normal(size=(16, 16)) / 4).astype(np.float32)


def diverge(function, other, x=X, **options):
    return jv.trace(function, x).first_divergence(jv.trace(other, x), **options)


def suspect_ops(function, other, x=X):
    trace = jv.trace(other, x)
    found = jv.trace(function, x).first_divergence(trace)
    return [trace.graph.node(node).op.split(".")[1] for node in found.other_suspects]


def softmax(x):
    odds = np.exp(x - x.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def test_the_frame_has_the_documented_columns():
    place = ["node", "op", "scope", "file", "line", "user_file", "user_line"]
    frame = jv.trace(softmax, X).compare(jv.trace(softmax, X))
    assert list(frame.columns) == [*place, *(f"other_{name}" for name in place), "error", "agrees"]
    assert list(frame.node) == list(frame.other_node) == list(range(6))
    assert frame.agrees.all()
    assert "agree" in frame.attrs["verdict"]


@pytest.mark.parametrize("seed", range(25))
def test_any_transpose_between_two_reshapes_is_found(seed):
    rng = np.random.default_rng(seed)
    axes = rng.choice([1, 2, 3, 4, 6, 8], size=4)
    data = rng.normal(size=axes)
    moved = data.transpose(rng.permutation(4))
    cut = rng.integers(3)
    merged = moved.reshape(*moved.shape[:cut], -1, *moved.shape[cut + 2 :])
    for ours, theirs in ((data, merged), (merged, data)):
        found, gap = best_map(ours, theirs, thorough=True)
        assert gap.error == 0
        assert np.array_equal(found.apply(theirs, ours.shape), ours)


def test_a_result_may_come_in_another_layout_but_not_in_another_order():
    assert diverge(softmax, lambda x: softmax(x).T[None]) is None
    assert "getitem" in suspect_ops(softmax, lambda x: softmax(x)[:, ::-1])
    assert "transpose" in suspect_ops(softmax, lambda x: np.transpose(softmax(x)), W)
    assert diverge(lambda x: (x + 1, x * 2), lambda x: (x * 2, x + 1)) is not None


def test_values_that_agree_again_are_no_divergence():
    assert diverge(lambda x: (x * 1.01) @ W, lambda x: (x @ W) * 1.01) is None
    assert diverge(lambda x: softmax(x + 0.1), lambda x: softmax(x + 0.2)) is None
    assert diverge(lambda x: (np.exp(x), x + 1)[1], lambda x: (np.exp(x * 2), x + 1)[1]) is None


def test_a_harmless_difference_does_not_take_the_blame_for_a_later_one():
    def program(shift, slope):
        return lambda x: np.maximum(softmax(x + shift) @ W, slope)

    assert suspect_ops(program(0.1, 0), program(0.2, 0.01)) == ["maximum"]


def test_a_small_fault_is_placed_where_it_starts_though_it_shows_only_later():
    def program(eps):
        def run(x):
            x = x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
            for _ in range(8):
                x = np.sin(3 * x @ W)
            return x

        return run

    trace = jv.trace(program(1e-5), X)
    found = trace.first_divergence(jv.trace(program(1e-12), X))
    assert [trace.graph.node(node).op for node in found.suspects] == ["numpy.add"]
    assert found.error > 1e-4
    assert found.node > found.suspects[0] + 3


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min])
def test_masks_of_all_kinds_agree_and_hide_nothing(fill):
    def program(fill, scale=1):
        return lambda x: np.where(np.tri(6, 16, dtype=bool), x * scale, np.float32(fill))

    assert diverge(program(-np.inf), program(fill)) is None
    assert diverge(program(fill), program(fill, 1.1)).error == pytest.approx(0.1, rel=1e-3)


@pytest.mark.parametrize("size", [1e-30, 1e-9, 1e9, 1e30])
def test_the_size_of_the_numbers_does_not_matter(size):
    found = diverge(lambda x: x * size, lambda x: (x * (1.5 * size)).ravel())
    assert found.error == pytest.approx(0.5, rel=1e-4)
    assert diverge(lambda x: x * size, lambda x: (x * size).T) is None


def test_nan_on_one_side_disagrees():
    with np.errstate(invalid="ignore"):
        found = diverge(lambda x: np.sqrt(np.abs(x)) + 1, lambda x: np.sqrt(x) + 1)
        assert found.error == np.inf
        assert 1 in found.other_suspects
        assert diverge(np.sqrt, lambda x: x**0.5) is None


def test_integers_agree_only_if_equal():
    ids = np.arange(10**6, 10**6 + 8)
    assert diverge(lambda x: x + 1, lambda x: x + 2, ids) is not None
    assert diverge(lambda x: x + 2**60, lambda x: x + 2**60 + 1, ids) is not None
    assert diverge(lambda x: x * 2, lambda x: x + x, ids) is None


def test_constant_values_make_no_pairs():
    frame = jv.trace(lambda x: np.exp(x) + x * 0, X).compare(
        jv.trace(lambda x: np.exp(x - np.zeros_like(x)), X)
    )
    assert "numpy.zeros_like" not in set(frame.other_op)
    assert diverge(lambda x: x * 0, lambda x: x * 0 + 1e-9).error == 1


@pytest.mark.parametrize("x", [np.zeros((0, 3)), np.array(1.5), np.ones(3, complex), X > 0])
def test_odd_arrays(x):
    assert diverge(lambda x: x * 2, lambda x: x * 1 + x, x) is None
    assert (diverge(lambda x: x * 2, lambda x: x * 1 + x * 2, x) is None) == (x.size == 0)


def test_in_place_ops_compare_as_they_were_and_change_nothing():
    def in_place(x, slope=2):
        out = torch.empty_like(x)
        x.add_(1)
        for row in range(len(x)):
            out[row] = x[row].tanh()
        return out.mul_(slope).sin_()

    def pure(x):
        return np.sin(np.tanh(x + 1) * 2)

    x = torch.tensor(X)
    trace = jv.trace(in_place, x)
    assert trace.first_divergence(jv.trace(pure, X)) is None
    assert torch.equal(x, torch.tensor(X) + 1)
    wrong = jv.trace(in_place, (torch.tensor(X), 2.1))
    assert wrong.first_divergence(jv.trace(pure, X)).op == "aten.mul_.Tensor"
    assert wrong.first_divergence(trace).op == "aten.mul_.Tensor"


def test_a_write_to_an_argument_is_a_result():
    def update(rate):
        def run(x):
            x[0] *= rate
            return x[1] + 1

        return run

    first, second = (jv.trace(update(rate), torch.tensor(X)) for rate in (2, 3))
    assert first.first_divergence(second).op == "aten.mul_.Tensor"


def test_random_draws_are_the_traced_ones():
    def noisy(seed):
        torch.manual_seed(seed)
        return jv.trace(lambda x: torch.dropout(x.exp(), 0.5, True) + 1, torch.tensor(X))

    assert noisy(0).first_divergence(noisy(0)) is None
    assert noisy(0).first_divergence(noisy(1)).kind == "random"


def test_blocks():
    def block(scale):
        with jv.tracing() as trace:
            hidden = np.tanh(trace.input(X) @ W)
            out = np.exp(hidden * scale)
        assert out.shape == X.shape
        return trace

    with jv.tracing() as other:
        y = (torch.tensor(X) @ torch.tensor(W)).tanh().mul(2).exp()
    assert y.shape == X.shape
    assert block(2).first_divergence(other) is None
    assert block(2.1).first_divergence(other).op == "numpy.multiply"
    assert block(9).first_divergence(other).kind == "fault"


class SteepBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.tanh()

    @staticmethod
    def backward(context, gradient):
        return gradient * 1.5


def test_gradients_pair_through_their_weights():
    def traced(activation):
        layer = torch.nn.Linear(16, 16, bias=False)
        layer.weight.data = torch.tensor(W.T.copy())
        return jv.trace(lambda x: activation(layer(x)).sin(), torch.tensor(X), backward=True)

    port = jv.trace(lambda x, w: np.sin(np.tanh(x @ w)), (X, W), backward=True)
    assert traced(torch.tanh).first_divergence(port) is None
    wrong = traced(SteepBackward.apply)
    found = wrong.first_divergence(port)
    assert {wrong.graph.node(node).stage for node in found.suspects} >= {1}
    assert wrong.graph.node(found.node).stage == 1


def test_a_gradient_that_is_only_rounding_noise_is_no_alarm():
    torch.manual_seed(0)
    layer, x, weights = torch.nn.Linear(16, 16), torch.tensor(X), torch.tensor(X[::-1].copy())

    def by_hand(x):
        odds = layer(x).exp()
        return odds / odds.sum(0) * weights

    fused = jv.trace(lambda x: layer(x).softmax(0) * weights, x, backward=True)
    assert fused.first_divergence(jv.trace(by_hand, x, backward=True)) is None


def test_nothing_is_called_equal_that_was_not_looked_at():
    trace = jv.trace(softmax, X)
    with pytest.raises(jv.JitvizError, match="no value of one trace corresponds"):
        trace.first_divergence(jv.trace(np.exp, np.arange(5.0)))
    assert diverge(softmax, lambda x: softmax(x).sum(0)).kind == "shape"
    with pytest.warns(jv.JitvizWarning, match=r"result\[1\]"):
        assert diverge(softmax, lambda x: (softmax(x), x.sum(0))) is None
    with pytest.raises(jv.JitvizError, match="returns the number 1 and the other 2"):
        diverge(lambda x: (x + 1, 1), lambda x: (x + 1, 2))
    assert diverge(lambda x: float(x.sum()), lambda x: float(x.mean())) is not None
    with pytest.raises(ZeroDivisionError):
        jv.trace(lambda x: softmax(x) + 1 // 0, X)
    with pytest.raises(jv.JitvizError, match="raised ZeroDivisionError"):
        trace.first_divergence(jv.last_trace())


def test_bad_input_is_refused():
    layer = torch.nn.Linear(16, 2)
    trace = jv.trace(layer, torch.tensor(X))
    with pytest.raises(jv.JitvizError, match="not a str"):
        trace.compare("other.jvt")
    with pytest.raises(jv.JitvizError, match="rtol"):
        trace.compare(trace, rtol=-1)
    with torch.no_grad():
        layer.weight += 1
    with pytest.raises(jv.ReplayError, match="weight has changed"):
        trace.compare(trace)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 5])
def test_memory_does_not_grow_with_the_run(scale):
    def chain(x):
        for turn in range(30):
            x = np.sin(x + turn)
        return x

    def other(x):
        for turn in range(30):
            x = np.sin(scale * x.T + turn).T
        return x

    x = RNG.normal(size=(256, 512))
    first, second = jv.trace(chain, x), jv.trace(other, x)
    first.compare(first)  # loads pandas
    tracemalloc.start()
    found = first.first_divergence(second)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found is None) == (scale == 1)
    assert peak < 16 * x.nbytes


def test_a_fault_in_one_turn_of_a_loop_over_numbers():
    def original(x):
        for turn in range(300):
            x = np.cos(x + turn) * 0.9
        return x

    def rewritten(x):
        for turn in range(300):
            x = (0.8 if turn == 297 else 0.9) * np.sin(x + (turn + np.pi / 2))
        return x

    found = diverge(original, rewritten, np.array(0.3))
    assert (found.op, found.node) == ("numpy.multiply", 3 * 298)


def test_a_batch_axis_of_one_does_not_excuse_a_transposed_result():
    assert diverge(lambda x: softmax(x)[None], softmax, W) is None
    assert diverge(lambda x: softmax(x)[None], lambda x: softmax(x).T, W).kind == "fault"


def test_a_weight_that_was_loaded_transposed_is_named():
    def traced(weight):
        layer = torch.nn.Linear(16, 16, bias=False)
        layer.weight.data = torch.tensor(weight)
        return jv.trace(layer, torch.tensor(X))

    found = traced(W).first_divergence(traced(W.T.copy()))
    assert (found.kind, found.op) == ("weights", "parameter")


@dataclass
class Scored:
    values: object
    score: float


@pytest.mark.parametrize(
    ("function", "other"),
    [
        (lambda x: (x + 1, 100_000), lambda x: (x + 1, 100_001)),
        (lambda x: (x + 1, 1j), lambda x: (x + 1, 2j)),
        (lambda x: (x + 1, [0.1, 0.2, 0.7]), lambda x: {"y": x + 1, "odds": [0.7, 0.2, 0.1]}),
        (lambda x: ["cat", "dog"][x.sum() > 0], lambda x: ["dog", "cat"][x.sum() > 0]),
        (lambda x: {"y": x + 1, "a": 1, "b": 2}, lambda x: {"y": x + 1, "b": 1, "a": 2}),
        (lambda x: (x + 1, 1.5), lambda x: {"y": x + 1, "loss": 2.5}),
        (lambda x: Scored(x + 1, x.sum().item()), lambda x: Scored(x + 1, x.mean().item())),
        (lambda x: (x + 1, x.sum().item()), lambda x: (x + 1, x.mean())),
        (lambda x: x.sum().item() * 2, lambda x: x.sum()),
        (lambda x: Scored(None, x.sum().item()), lambda x: Scored(None, x.sum().item() * 2)),
    ],
)
def test_results_that_are_no_arrays_must_agree_too(function, other):
    for order in ((function, other), (other, function)):
        with pytest.raises(jv.JitvizError, match="cannot be said to agree"):
            diverge(*order, torch.tensor(X))


@pytest.mark.parametrize(
    ("function", "other"),
    [
        (lambda x: {"y": x + 1, "a": 1, "b": 2}, lambda x: {"b": 2, "a": 1, "y": x + 1}),
        (lambda x: (x + 1, "cat", 0.5), lambda x: {"loss": 0.5, "label": "cat", "y": x + 1}),
        (lambda x: (x + 1, x.sum().item()), lambda x: (x + 1, x.sum())),
        (lambda x: (x + 1, [0.1, 0.1, 0.8]), lambda x: {"y": x + 1, "odds": [0.1, 0.1, 0.8]}),
        (lambda x: x.sum().item() / x.numel(), lambda x: x.mean()),
        (
            lambda x: [x.sum().item(), x.max().item()],
            lambda x: [x.max().item(), x.sum().item()][::-1],
        ),
    ],
)
@pytest.mark.filterwarnings("error")
def test_equal_numbers_agree_wherever_they_were_computed(function, other):
    first, second = (jv.trace(item, torch.tensor(X)) for item in (function, other))
    assert first.first_divergence(second) is None
    assert second.first_divergence(first) is None
    assert first.compare(second).agrees.all()


def test_results_that_were_not_compared_are_named():
    with pytest.warns(jv.JitvizWarning, match=r"no match for the second run's result\[1\]\[2\]"):
        assert diverge(lambda x: (x + 1, [1, 2]), lambda x: (x + 1, [1, 2, 3])) is None
    with pytest.warns(jv.JitvizWarning, match=r"result\[1\] cannot be read"):
        assert diverge(lambda x: (x + 1, {1}), lambda x: (x + 1, {2})) is None
    with pytest.warns(jv.JitvizWarning, match="its last value stood in"):
        assert diverge(lambda x: (x + 1, None)[1], lambda x: x + 1) is None


def test_a_fault_in_untraced_code_is_not_called_a_weight():
    found = diverge(lambda x: x.exp().numpy() * 2, lambda x: x.exp().numpy() * 3, torch.tensor(X))
    assert found.kind == "fault"
    assert "left the trace at" in found.verdict


@pytest.mark.parametrize(
    "function", [lambda x: np.sin(x * 1e4), lambda x: (x + 1e4) - (x + 1e4).mean(0)]
)
def test_rounding_that_one_op_magnifies_is_still_rounding(function):
    exact = jv.trace(function, X.astype(np.float64))
    assert exact.first_divergence(jv.trace(function, X)).kind == "rounding"


def test_an_op_that_magnifies_a_fault_does_not_take_its_blame():
    def program(scale):
        return lambda x: np.sin(1e5 * (x * scale))

    assert suspect_ops(program(1.0), program(1.000002)) == ["multiply"]
