import copy
import math

import numpy as np
import pytest
from hypothesis import given, settings

import jitviz as jv
from jitviz.runtime.interpreter import Interpreter
from tests.cases.numerical import NUMERICAL
from tests.compare import assert_same
from tests.transforms.idioms import (
    DIFFERENTIABLE,
    EVERYWHERE,
    function_of,
    inputs,
    programs_with_writes,
)
from tests.transforms.test_remove_writes import leaves, squares

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def as_loss(function):
    """Unequal weights, so that no mix-up of elements cancels."""

    def loss(*args):
        np.random.seed(0)
        result = function(*args)
        arrays = [x for x in (*leaves(result), *args) if x is not None and x.dtype.kind in "fc"]
        weights = [np.cos(np.arange(at, at + x.size)) for at, x in enumerate(arrays)]
        return sum(
            np.real(np.ravel(x) @ w * (1 + 1j)) for x, w in zip(arrays, weights, strict=True)
        )

    return loss


def check_directions(loss, args, gradients):
    """Compare with central differences, along a random direction for each argument."""
    random = np.random.default_rng(0)
    floats = [at for at, arg in enumerate(args) if np.asarray(arg).dtype.kind in "fc"]
    assert floats and list(gradients) == [f"args[{at}]" for at in floats]
    for at, (name, gradient) in zip(floats, gradients.items(), strict=True):
        assert (gradient.shape, gradient.dtype) == (args[at].shape, args[at].dtype)
        step = 1e-6 * random.normal(size=gradient.shape)
        ends = []
        for sign in (1, -1):
            moved = copy.deepcopy(args)
            moved[at][...] += sign * step
            ends.append(loss(*moved))
        expected = (ends[0] - ends[1]) / 2
        assert np.sum(gradient * step) == pytest.approx(expected, rel=1e-5, abs=1e-12), name


def check(function, args, fresh=None):
    loss = as_loss(function)
    given, eager = copy.deepcopy(args), copy.deepcopy(args)

    t = jv.trace(loss, given, backward=True)

    assert_same((t.result, given), (loss(*eager), eager))
    t.graph.verify()
    check_directions(loss, args, t.gradients)
    np.random.seed(0)
    arrays = dict(
        zip((n.outputs[0] for n in t.graph.inputs), copy.deepcopy(fresh or args), strict=True)
    )
    found = Interpreter(t.graph).run(arrays)
    replayed = {name: found[t.graph.side_results[f"{name}.grad"]] for name in t.gradients}
    check_directions(loss, fresh or args, replayed)


@pytest.mark.parametrize("gradients", [{}, {"args[0]": np.ones(2)}], ids=["none", "one of two"])
def test_the_check_misses_no_gradient(gradients):
    with pytest.raises(AssertionError, match="args"):
        check_directions(lambda a, b: (a + b).sum(), (np.ones(2), np.ones(2)), gradients)


@pytest.mark.parametrize("idiom", EVERYWHERE + DIFFERENTIABLE)
def test_idioms_agree_with_finite_differences(idiom):
    check(function_of(idiom), inputs())


@pytest.mark.parametrize("program", NUMERICAL)
def test_numerical_code_agrees_with_finite_differences(program):
    np.random.seed(0)
    check(program, NUMERICAL[program]())


@pytest.mark.slow
@settings(max_examples=80, derandomize=True, deadline=None)
@given(programs_with_writes())
def test_any_mix_of_views_and_writes_differentiates_and_replays(program):
    check(function_of(program, "a, b"), squares(0), fresh=squares(1))


def test_overwritten_random_draws_are_not_drawn_again():
    def noisy(x):
        noise = np.random.normal(size=x.shape)
        np.random.shuffle(noise)
        y = x * noise
        noise *= x
        return y * noise

    check(noisy, (np.arange(4.0),))


class Layer:
    def __init__(self):
        self.weight = np.arange(6, dtype=np.float32).reshape(3, 2) / 9
        self.unused = np.ones(2)

    def activate(self, x):
        return np.tanh(x)

    def __call__(self, x):
        return self.activate(x @ self.weight) + self.unused.size


def test_parameters_get_gradients_by_name_and_keep_their_dtype():
    layer, x = Layer(), np.ones((4, 3), np.float32)

    t = jv.trace(layer, x, backward=True)

    slope = 1 - np.tanh(x @ layer.weight) ** 2
    np.testing.assert_allclose(t.gradients["weight"], x.T @ slope, rtol=1e-6, strict=True)
    np.testing.assert_allclose(t.gradients["x"], slope @ layer.weight.T, rtol=1e-6, strict=True)
    assert type(t.gradients["x"]) is np.ndarray
    assert_same(t(x + 1), layer(x + 1))


def test_each_backward_op_has_its_forward_ops_scope_and_line():
    t = jv.trace(Layer(), np.ones((4, 3)), backward=True)

    backward = [node for node in t.graph if node.stage]
    assert {node.scope.path for node in backward} == {"", "activate"}
    for node in backward:
        forward = t.graph.nodes[node.forward]
        assert (forward.stage, forward.scope, forward.site) == (0, node.scope, node.site)
    state = t.state
    assert (state.num_stages, state.eval_count, state.is_complete()) == (2, 1, True)
    assert [t.graph.nodes[edge.node].label for edge in state.output_edges[1]] == list(t.gradients)
    assert len(state.var_flags[1][1]) == len(t.gradients)


def test_a_nan_in_a_gradient_leads_to_its_forward_line():
    function = function_of("y = a * 2; y = np.sqrt(y * y); y.sum()", "a")
    found = jv.trace(function, np.arange(3.0), stats=True, backward=True).first_nonfinite()
    assert (found.stage, found.line) == (1, 3)


def test_a_backward_pass_survives_saving(tmp_path):
    def loss(weights, x):
        x *= weights["scale"]
        return (x[[0, 0, 2]] ** 2).sum()

    t = jv.trace(loss, ({"scale": np.full(3, 2.0)}, np.arange(3.0)), backward=True)
    t.save(tmp_path / "loss.jvt")

    loaded = jv.load(tmp_path / "loss.jvt")
    gradient = loaded.value(loaded.graph.side_results["weights['scale'].grad"].node)
    assert_same(gradient, np.array([0.0, 0.0, 16.0]))
    assert_same(t.gradients["weights['scale']"], gradient)


def test_a_trace_around_it_does_not_replay_a_stale_gradient():
    x = np.arange(3.0)
    t = jv.trace(lambda x: jv.trace(lambda y: np.sin(y), x, backward=True).gradients["y"], x)
    assert_same(t.result, np.cos(x))
    with pytest.raises(jv.ReplayError, match="backward pass"):
        t(x + 1)


def test_gradients_pass_through_forks():
    x = np.arange(3.0)
    t = jv.trace(lambda x: jv.wait(jv.fork(np.sin, x)) * 2, x, backward=True)
    assert_same(t.gradients["x"], 2 * np.cos(x))


def test_an_array_passed_twice_has_one_gradient():
    x = np.arange(3.0)
    gradients = jv.trace(lambda a, b: a * b, (x, x), backward=True).gradients
    assert_same(gradients, {"a": 2 * x, "b": 2 * x})


@pytest.mark.parametrize(
    ("idiom", "message"),
    [
        ("y = a * 2; special.j0(y + 2)", r"(?s)scipy.special.j0 has no derivative.*line 3"),
        ("y = a * 2; np.unique(y)", r"(?s)numpy.unique has no derivative.*line 3"),
        (
            "y = np.array(a.tolist()); y * a",
            r"(?s)left the trace through numpy.ndarray.tolist.*line 2",
        ),
        ("y = float(a.sum()); a / y", r"(?s)python.float.*line 2"),
        ("y = float(a.sum() + 1); a * (1 / y)  # about 0.25", r"(?s)python.float.*line 2"),
        ("y = float(a.sum()); a * 3.0 * y", r"(?s)python.float.*line 2"),
        ("y = float(str(a.sum())); a * y", r"(?s)python.str.*line 2"),
        ("y = np.array([f'{v}' for v in a], dtype=float); a * y", "python.str"),
        ("y = a.astype(str); a * y.astype(float)", "astype"),
        ("y = np.apply_along_axis(np.sum, 0, a); a * y", "apply_along_axis"),
        ("a.view(np.int64)[0] = 0; a * a", "numpy.ndarray.view"),
    ],
)
def test_what_cannot_be_differentiated_is_refused(idiom, message):
    with pytest.raises(jv.JitvizError, match=message):
        jv.trace(function_of(idiom, "a"), np.arange(3.0), backward=True)


def test_settings_from_before_the_call_are_no_leak():
    log, rate = [], float("0.125")

    def loss(x, scale):
        log.append(float(x.sum()))
        return np.sum(x * rate * scale * np.pi * 0.5)

    gradients = jv.trace(loss, (np.arange(2.0), 1 / len("abcd")), backward=True).gradients
    assert_same(gradients["x"], np.full(2, np.pi / 64))


def test_numbers_that_only_steer_or_are_logged_do_no_harm():
    log = []

    def shrink(x):
        while float(np.abs(x).max()) > 1:
            x = x * 0.5
        loss = np.sum(x)
        log.append(math.sqrt(loss))
        return loss

    assert_same(jv.trace(shrink, np.arange(4.0), backward=True).gradients["x"], np.full(4, 0.25))
