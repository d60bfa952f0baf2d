"""`fit_precision` with the user's own test, and its preference for a small file."""

from itertools import pairwise

import numpy as np
import pytest
import torch

import jitviz as jv
from jitviz.lowering.core.accuracy import distance
from jitviz.lowering.module import LoweredModule, lowering_of
from tests.lowering.models import randn


def network(seed, widths=(16, 16, 64, 256, 16, 8)):
    rng = np.random.default_rng(seed)
    shapes = pairwise(widths)
    weights = [np.float32(rng.normal(size=shape) / shape[0] ** 0.5) for shape in shapes]

    def forward(x):
        for index, weight in enumerate(weights):
            with jv.scope(f"layer{index}"):
                x = np.tanh(x @ weight)
        return {"logits": x, "doubled": 2 * x}

    return forward, list(rng.normal(size=(6, 20, widths[0])).astype(np.float32))


def changed_classes(got, want):
    return (got["logits"].argmax(-1) != want["logits"].argmax(-1)).any()


def cosine_distance(got, want):
    one, other = got["logits"].ravel(), want["logits"].ravel()
    return 1 - one @ other / np.linalg.norm(one) / np.linalg.norm(other)


def size_of(low, folder):
    low.to_onnx(folder / "model.onnx")
    return (folder / "model.onnx").stat().st_size


@pytest.fixture(scope="module")
def case():
    forward, samples = network(0)
    return forward, samples, jv.lower(jv.trace(forward, samples[0]), precision="int8-dynamic")


@pytest.mark.parametrize("seed", range(3))
def test_a_fit_keeps_every_top_class(seed):
    forward, samples = network(seed)
    low = jv.lower(jv.trace(forward, samples[0]), precision="int8-dynamic")
    assert any(changed_classes(low(x), forward(x)) for x in samples)
    fitted = low.fit_precision(samples, 0, metric=changed_classes, progress=False)
    assert not any(changed_classes(fitted(x), forward(x)) for x in samples)


def test_each_trial_has_its_error_and_its_files_size(case, tmp_path):
    forward, samples, low = case

    def worst(module):
        return max(cosine_distance(module(x), forward(x)) for x in samples)

    fitted = low.fit_precision(samples, worst(low) / 2, metric=cosine_distance, progress=False)
    assert worst(fitted) <= worst(low) / 2 and "int8" in set(fitted.kernels().precision)
    search = lowering_of(fitted).table.findings.searches["forward"]
    for keep, error in search.trials.items():
        tried = LoweredModule(lowering_of(low).keeping(keep))
        assert search.sizes[keep] == pytest.approx(size_of(tried, tmp_path), abs=500)
        if keep in search.unfinished:
            assert search.tolerance < error <= worst(tried) + 1e-6
        else:
            assert error == pytest.approx(worst(tried), abs=1e-6)


def test_several_small_layers_are_kept_sooner_than_one_large(tmp_path):
    """The large layer has the most error, and keeping it alone would do."""
    rng = np.random.default_rng(0)
    small, large = rng.normal(size=(6, 16, 16)), rng.normal(size=(512, 16))
    large[0] *= 4

    def forward(x, y):
        return sum(x @ weight for weight in small) + y @ large / 6

    sample = (rng.normal(size=(64, 16)), rng.normal(size=(64, 512)))
    low = jv.lower(jv.trace(forward, sample), precision="int8-dynamic")
    frame = low.compare(*sample).query("op == 'numpy.matmul'")
    assert frame.own_error.idxmax() == frame.index[-1]
    costly = LoweredModule(lowering_of(low).keeping([int(frame.handle.iloc[-1])]))
    tolerance = 0.95 * low.compare(*sample).error.iloc[-1]
    assert costly.compare(*sample).error.iloc[-1] < tolerance
    fitted = low.fit_precision([sample], tolerance, progress=False)
    assert size_of(low, tmp_path) < size_of(fitted, tmp_path) < size_of(costly, tmp_path) / 1.5


def test_a_metric_gets_what_a_call_returns_and_changes_nothing(conv_net, conv_int8, images):
    pairs = []

    def metric(got, want):
        pairs.append((got.clone(), want.clone()))
        want.zero_()
        return torch.zeros(1)

    assert conv_int8.fit_precision(images[:1], metric=metric, progress=False).keep_fp32 == ()
    torch.testing.assert_close(pairs[-1], (conv_int8(images[0]), conv_net(images[0])))


def test_a_metric_sees_a_changed_argument_and_the_sample_stays_as_it_was():
    def step(state):
        state["total"] += 1
        state["square"] = state["total"] ** 2
        return state

    def metric(got, want):
        return (got["square"] / want["square"] - 1).abs().max()

    state = {"total": 300 + randn(3)}
    before = state["total"].clone()
    low = jv.lower(jv.trace(step, ({"total": before.clone()},)), "interpreter", precision="fp16")
    assert low.fit_precision([(state,)], metric=metric, progress=False).keep_fp32
    torch.testing.assert_close(state, {"total": before})


def test_nan_is_never_within_the_tolerance():
    x = np.float32([300, 1])
    low = jv.lower(jv.trace(lambda x: x * x - x * (x + 1), x), precision="fp16")
    fitted = low.fit_precision([x], 1, metric=lambda a, b: np.abs(a - b).max(), progress=False)
    assert np.isnan(low(x)[0]) and fitted(x)[0] == pytest.approx(-300, abs=1)


@pytest.mark.parametrize(
    ("metric", "error", "words"),
    [
        ("cosine", jv.JitvizError, "takes a function"),
        (lambda got, want: got["logits"] - want["logits"], jv.JitvizError, r"shape \(20, 8\)"),
        (lambda got, want: None, jv.JitvizError, "not a NoneType"),
        (lambda *pair: 1 - cosine_distance(*pair), jv.JitvizError, "1 for the source's own"),
        (lambda got, want: got["scores"], KeyError, "the metric, on sample 0"),
        (lambda got, want: 1e-6, jv.LoweringError, "the metric still gives 1e-06"),
    ],
)
def test_a_metric_that_cannot_serve_is_named(case, metric, error, words):
    _, samples, low = case
    with pytest.raises(error, match=words):
        low.fit_precision(samples[:1], 0, metric=metric, progress=False)


@pytest.mark.parametrize("x", [[4e4, 5e4], [3, 5e4], [5e4], [5e4, 5e4], [3, 2e4], [3e16]])
def test_a_large_negative_result_is_not_taken_for_a_mask(x):
    x = np.float32(x)
    low = jv.lower(jv.trace(lambda x: -x * x, x), precision="fp16")
    assert low.compare(x).nonfinite.any()
    np.testing.assert_allclose(low.fit_precision([x], progress=False)(x), -x * x, rtol=1e-2)


@pytest.mark.parametrize("fill", [-1e9, 1 - 2**32, -1e30])
def test_what_only_looks_like_a_mask_keeps_its_value_in_a_result(fill):
    def fn(x, hidden):
        return np.tanh(x) + hidden * np.float32(fill)

    sample = (np.float32([0.3, -0.7, 3]), np.float32([1, 1, 0]))
    low = jv.lower(jv.trace(fn, sample), precision="fp16")
    assert low.compare(*sample).nonfinite.iloc[-1]
    debugger = low.debug(*sample)
    debugger.break_on_nonfinite()
    debugger.resume()
    assert debugger.reason == "nonfinite" and debugger.to_frame().nonfinite.iloc[-1]
    fitted = low.fit_precision([sample], progress=False)
    np.testing.assert_allclose(fitted(*sample), fn(*sample), rtol=1e-2)
    assert len(fitted.keep_fp32) == 2


@pytest.mark.parametrize("is_result", [False, True])
@pytest.mark.parametrize("found", [[-5e8, 2], [-1.0001e9, 1]])
def test_a_mask_and_the_rest_do_not_hide_each_others_error(found, is_result):
    assert distance(np.array(found), np.array([-1e9, 2]), is_result=is_result).error == 0.5


@pytest.mark.parametrize(("fill", "count"), [(-3.4e38, 1), (-np.inf, 2)])
def test_the_lowest_float_in_a_result_needs_no_fp32(fill, count):
    x, mask = np.float32([90, -70, 3]), np.float32([fill] * count + [0] * (3 - count))
    low = jv.lower(jv.trace(lambda x: x + mask, x), precision="fp16")
    assert low.fit_precision([x], progress=False).keep_fp32 == ()
