"""Other libraries get real arrays and numbers, so a traced program does what it always did."""

import cProfile
import sys
import threading
from functools import cache

import einops
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import fft, optimize, special
from sklearn.base import TransformerMixin
from sklearn.utils import Bunch, shuffle

import jitviz as jv
from tests.capture.library_calls import CALLS, PRELUDE
from tests.compare import assert_same


@cache
def prelude():
    namespace = {"__name__": "calls"}
    exec(PRELUDE, namespace)
    return namespace


def function_of(body):
    source = (
        "def f(v, m, labels, pixels):\n"
        + "    means = [column.mean() for column in m.T]\n" * ("means" in body)
        + "    ax = axes()\n" * ("ax." in body)
        + f"    {body}\n    return r"
    )
    namespace = dict(prelude())
    exec(compile(source, "calls.py", "exec"), namespace)
    return namespace["f"]


def outcome(function, seed):
    random = np.random.default_rng(seed)
    np.random.seed(seed)
    labels = random.permutation(np.arange(20) % 4)
    pixels = random.integers(256, size=(4, 6, 3), dtype=np.uint8)
    try:
        return described(
            function(random.normal(size=20), random.normal(size=(20, 3)), labels, pixels)
        )
    except TypeError as error:
        return "raised", str(error)


def described(item):
    """All of a result, with the exact type of each part."""
    kind = type(item).__name__
    if isinstance(item, pd.DataFrame):
        return kind, described([item.columns, *(item.iloc[:, i] for i in range(item.shape[1]))])
    if isinstance(item, pd.Series):
        return kind, str(item.dtype), described([item.index, item.tolist()])
    if isinstance(item, pd.Index | pd.Categorical | np.ndarray):
        return kind, str(item.dtype), item.shape, described(item.tolist())
    if isinstance(item, Image.Image):
        return item.mode, item.size, item.tobytes()
    if isinstance(item, dict):
        return kind, described(list(item.items()))
    return kind, list(map(described, item)) if isinstance(item, list | tuple | set) else repr(item)


@pytest.mark.slow
@pytest.mark.parametrize("body", CALLS)
def test_a_library_does_what_it_does_without_a_trace(body):
    function = function_of(body)
    expected = outcome(function, 1)
    assert (expected[0] == "raised") == (body == "r = json.dumps(labels.sum())"), expected

    assert outcome(lambda *inputs: jv.trace(function, inputs).result, 1) == expected

    trace = jv.last_trace()
    trace.graph.verify()
    assert all(function.__globals__[name] is item for name, item in prelude().items())
    try:
        replayed = outcome(trace, 2)
    except jv.ReplayError:
        return
    assert replayed == outcome(function, 2)


def test_there_are_over_a_hundred_calls():
    assert len(set(CALLS)) > 100


def test_the_escape_names_the_call_and_the_array_stays_traced():
    def step(weights):
        pd.DataFrame(weights).describe()
        optimize.minimize(lambda x: np.sum((x - weights["w"]) ** 2), [0, 0])
        return np.tanh(weights["w"])

    weights = {"w": np.ones(2)}
    original = weights["w"]
    trace = jv.trace(step, weights)

    escapes = [node for node in trace.graph.nodes if node.kind == "escape"]
    assert [node.op for node in escapes] == ["pandas.DataFrame", "scipy.minimize"]
    assert [node.user_site.text.strip()[:5] for node in escapes] == ["pd.Da", "optim"]
    assert trace.graph.nodes[-1].op == "numpy.tanh"
    assert weights["w"] is original
    assert "ops in" in trace.notices[0] and "<lambda>" in trace.notices[0]


def test_a_list_that_a_callback_fills_is_the_users_own():
    def fit(target):
        history = [target.sum()]
        optimize.minimize_scalar(lambda x: history.append(x) or (x - target[0]) ** 2)
        return history

    assert_same(jv.trace(fit, np.ones(2)).result, fit(np.ones(2)))


def test_a_callback_gives_real_arrays_before_the_trace_has_made_any():
    def centre():
        return pd.Series([1.0, 2.0]).map(lambda x: np.full(2, x).sum())

    pd.testing.assert_series_equal(jv.trace(centre).result, centre())


def test_a_trace_inside_a_callback_records():
    def outer(x):
        return pd.Series([1.0]).map(lambda _: len(jv.trace(np.sin, np.ones(2)).graph) + x.sum())

    assert jv.trace(outer, np.ones(2)).result.tolist() == [4]


def test_einops_and_special_functions_stay_traced():
    def mix(x):
        rows = einops.rearrange(special.expit(x), "(a b) -> a b", a=2)
        return special.softmax(einops.repeat(rows, "a b -> a b c", c=2))

    trace = jv.trace(mix, np.arange(4.0))
    assert_same(trace(np.ones(4)), mix(np.ones(4)))


def test_thin_wrappers_of_compiled_libraries_stay_traced():
    class Squash(TransformerMixin):
        def transform(self, x):
            return np.tanh(x)

    def mix(x):
        return fft.fftshift(Squash().transform(Bunch(x=x).x)) + special.softplus(
            shuffle(x, random_state=0)
        )

    assert_same(jv.trace(mix, np.arange(4.0))(np.ones(4)), mix(np.ones(4)))


def rows(x):
    return pd.Series([10, 20, 30]).iloc[x > 0].tolist()


def test_a_profiler_keeps_its_hook_and_its_figures():
    with cProfile.Profile() as profile:
        hooks = sys.getprofile(), sys.gettrace(), threading.getprofile()
        trace = jv.trace(rows, np.array([-1.0, -1, 1]))
        assert (sys.getprofile(), sys.gettrace(), threading.getprofile()) == hooks
    assert trace.result == [30] and trace.notices == []
    assert rows.__code__ in [entry.code for entry in profile.getstats()]


def test_with_both_hooks_taken_a_notice_says_so():
    hooks = sys.getprofile(), sys.gettrace()
    sys.setprofile(lambda *event: None)
    sys.settrace(lambda *event: None)
    try:
        trace = jv.trace(np.sin, np.ones(2))
    finally:
        sys.setprofile(hooks[0])
        sys.settrace(hooks[1])
    assert "A profiler and a debugger" in trace.notices[0]


def test_the_hook_survives_an_error_that_a_library_raises():
    def recover(x):
        try:
            pd.DataFrame({"a": x, "b": x[:1]})
        except ValueError:
            return rows(x), x * 2

    trace = jv.trace(recover, np.array([-1.0, -1, 1]))
    assert trace.result[0] == [30] and trace.graph.nodes[-1].op == "numpy.multiply"
    assert sys.getprofile() is None


@pytest.mark.parametrize(
    "body",
    [
        "r = df.iloc[v > 0], df[v > 0], df.groupby(labels).a.sum(), df.a.clip(v.min(), v.max())",
        "r = len(ax.boxplot(m)['boxes']), ax.hist(m)[:2]",
        "r = Image.fromarray(pixels // 2), sparse.linalg.cg(m.T @ m, v[:3])",
    ],
)
def test_a_library_takes_a_lazy_array_for_an_array(body):
    function = function_of(body)
    lazily = outcome(lambda *inputs: function(*map(jv.lazy.array, inputs)), 1)
    assert lazily == outcome(function, 1)
