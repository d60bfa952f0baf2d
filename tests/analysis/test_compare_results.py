"""Which results face each other, and in which layout: gradients, updates and constants."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv
from jitviz.runtime.value_store import ValueStore

RNG = np.random.default_rng(0)
X = torch.tensor(RNG.normal(size=(64, 8)), dtype=torch.float32)
W, V = (RNG.normal(size=(8, 8)).astype(np.float32) / 3 for _ in range(2))


@pytest.fixture(autouse=True)
def own_random_stream():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def product_with(weight_gradient):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, w):
            context.save_for_backward(x, w)
            return x @ w

        @staticmethod
        def backward(context, g):
            x, w = context.saved_tensors
            return g @ w.T, weight_gradient(x, g)

    return Product.apply


def trained(product, scale=1.0, dtype=torch.float32):
    w = nn.Parameter(torch.tensor(W, dtype=dtype))
    return jv.trace(lambda x: product(x, w).sin().mean() * scale, X.to(dtype), backward=True)


def test_a_square_gradient_must_lie_as_its_weight_does():
    plain = trained(torch.mm)
    assert plain.first_divergence(trained(product_with(lambda x, g: x.T @ g))) is None
    found = plain.first_divergence(trained(product_with(lambda x, g: g.T @ x)))
    assert (found.kind, found.op) == ("fault", "aten.mm.default")


@pytest.mark.parametrize("weight", [W, W + W.T])
def test_the_gradient_of_a_transposed_weight_is_transposed(weight):
    w, flipped = (nn.Parameter(torch.tensor(item.copy())) for item in (weight, weight.T))
    first = jv.trace(lambda x: (x @ w).sin(), X, backward=True)
    second = jv.trace(lambda x: (x @ flipped.T).sin(), X, backward=True)
    assert first.first_divergence(second) is None


@pytest.mark.parametrize(("scale", "dtype"), [(1e-4, torch.float32), (1, torch.bfloat16)])
def test_a_gradient_far_below_the_activations_is_no_noise(scale, dtype, tmp_path, monkeypatch):
    monkeypatch.delenv("JITVIZ_UPDATE", raising=False)
    right = trained(torch.mm, scale, dtype)
    wrong = trained(product_with(lambda x, g: x.T @ -g), scale, dtype)
    assert right.first_divergence(wrong).error == pytest.approx(2, rel=0.02)
    jv.testing.assert_matches(right, tmp_path / "right.jvt", update=True)
    with pytest.raises(AssertionError, match=r"w\.grad differs"):
        jv.testing.assert_matches(wrong, tmp_path / "right.jvt")


def test_noise_from_a_programs_own_backward_is_no_alarm(tmp_path, monkeypatch):
    def traced(softmax):
        layer = copy.deepcopy(linear)
        return jv.trace(lambda x: (softmax(layer(x)) * x).sum().backward(), X)

    monkeypatch.delenv("JITVIZ_UPDATE", raising=False)
    linear = nn.Linear(8, 8)
    fused, by_hand = traced(lambda y: y.softmax(0)), traced(lambda y: y.exp() / y.exp().sum(0))
    assert fused.first_divergence(by_hand) is None
    jv.testing.assert_matches(fused, tmp_path / "fused.jvt", update=True)
    jv.testing.assert_matches(by_hand, tmp_path / "fused.jvt")


def test_wrong_gradients_do_not_cost_a_run_each(monkeypatch):
    def runs(depth):
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth)), nn.LeakyReLU(0.1))
        trace = jv.trace(model, X, backward=True)
        other = jv.trace(nn.Sequential(*model[:-1], nn.LeakyReLU(0.9)), X, backward=True)
        started.clear()
        assert trace.first_divergence(other).op == "aten.leaky_relu.default"
        return len(started)

    started, start = [], ValueStore.start
    monkeypatch.setattr(
        ValueStore, "start", lambda *args, **kwargs: started.append(1) or start(*args, **kwargs)
    )
    assert runs(6) == runs(2)


@pytest.mark.filterwarnings("error")
def test_renumbered_layers_keep_their_gradients_and_updates():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    padded = nn.Sequential(*model[:2], nn.Identity(), nn.Identity(), *model[2:])
    first, second = (jv.trace(item, X, backward=True) for item in (model, padded))
    assert first.first_divergence(second) is None

    def step(net, rate):
        net = copy.deepcopy(net)
        optimiser = torch.optim.SGD(net.parameters(), rate)

        def run(x):
            loss = net(x).square().mean()
            loss.backward()
            optimiser.step()
            return loss

        return jv.trace(run, X)

    assert step(model, 0.1).first_divergence(step(padded, 0.1)) is None
    assert step(model, 0.1).first_divergence(step(padded, 500)).op == "aten.add_.Tensor"


@pytest.mark.filterwarnings("ignore:.*no match for the .* run's x.grad")
def test_a_wrong_step_in_a_backward_pass_by_hand_is_found():
    def by_hand(slope):
        def run(x):
            hidden = np.tanh(x @ W)
            out = hidden @ V
            g = np.cos(out)
            return np.sin(out), {"w": x.T @ (g @ V.T * slope(hidden)), "v": hidden.T @ g}

        return jv.trace(run, X.numpy())

    w, v = (nn.Parameter(torch.tensor(item.T.copy())) for item in (W, V))
    model = jv.trace(lambda x: ((x @ w.T).tanh() @ v.T).sin(), X, backward=True)
    right, wrong = by_hand(lambda h: 1 - h * h), by_hand(lambda h: h * (1 - h))
    assert model.first_divergence(right) is None
    assert right.first_divergence(model) is None
    for suspects in (
        model.first_divergence(wrong).other_suspects,
        wrong.first_divergence(model).suspects,
    ):
        assert "numpy.subtract" in {wrong.graph.node(node).op for node in suspects}


def test_a_result_from_untraced_code_counts_in_another_program_too():
    first = jv.trace(lambda x: x.exp().numpy() * 2, X)
    found = first.first_divergence(jv.trace(lambda x: (x + 0).exp().numpy() * 3, X))
    assert (found.kind, found.error) == ("fault", pytest.approx(0.5))


@pytest.mark.parametrize(
    ("function", "port", "agrees"),
    [
        (lambda x: x[:, [0, 1, 2, 0]], lambda x: x[..., [0, 1, 2, 0]], True),
        (lambda x: x, lambda x: x.transpose(0, 3, 1, 2), True),
        (lambda x: x, lambda x: x.transpose(0, 3, 2, 1), False),
        (lambda x: x.mean(1), lambda x: x.mean(-1).swapaxes(1, 2), False),
        (lambda x: x.reshape(2, -1), lambda x: x.reshape(2, -1), False),
    ],
)
def test_an_input_in_nhwc_excuses_only_that_transpose_of_a_result(function, port, agrees):
    images = RNG.normal(size=(2, 3, 4, 4))
    first = jv.trace(lambda x: function(np.sin(x)), images)
    second = jv.trace(lambda x: port(np.sin(x)), images.transpose(0, 2, 3, 1).copy())
    assert (first.first_divergence(second) is None) == agrees
    assert (second.first_divergence(first) is None) == agrees


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoders_fast_path_differs_only_in_its_padding():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), X[:10].reshape(2, 5, 8)
    options = {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    with torch.no_grad():
        fast = jv.trace(encoder, x, options)
    assert "to_padded_tensor" in fast.first_divergence(jv.trace(encoder, x, options)).op


@pytest.mark.parametrize(
    ("ours", "theirs", "agree"),
    [
        (-10020.0, -10060.0, False),
        ([-10020.0, -31234.0], [-10020.0, -35678.0], False),
        (-1.002e9, -1.006e9, False),
        (-1e4, -1e9, True),
        (-1e4, -10002.5, True),
        (-10002.5, -1e9 - 2.5, True),
        (-10002.5, -np.inf, True),
        ([-1e4, -2e4], [-1e9, -2e9], True),
        (-9984.0, np.finfo(np.float64).min, True),
    ],
)
def test_numbers_as_low_as_a_mask_are_compared_unless_they_are_one(ours, theirs, agree):
    def ending_in(low):
        return jv.trace(lambda x: np.where(x > 2.5, low, x), np.array([[1.0, 2.0], [3.0, 4.0]]))

    assert (ending_in(ours).first_divergence(ending_in(theirs)) is None) is agree
