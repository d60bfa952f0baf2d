"""compare, compare_many, profile and fit_precision."""

import numpy as np
import pytest
import torch

import jitviz as jv
from jitviz.lowering.module import LoweredModule, lowering_of
from jitviz.lowering.precision import examiner
from tests.lowering.models import RmsNorm, Stem, error_of, handles_of, line_of, randn


def test_compare_tells_the_cause_from_the_damage(overflowing, overflowing_fp16):
    x = randn(3, 8, seed=1)
    frame = overflowing_fp16.compare(x)
    assert frame.handle.is_monotonic_increasing
    first = frame[frame.nonfinite].iloc[0]
    assert (first.scope, first.line) == ("norm", line_of(RmsNorm, "x * x"))
    assert first.own_error == np.inf
    assert frame.error[frame.handle < first.handle].max() < 1e-3
    last = frame.iloc[-1]
    assert last.own_error < 2e-3
    assert last.error == pytest.approx(error_of(overflowing_fp16(x), overflowing(x)), rel=1e-4)
    assert last.error > 0.5


def test_compare_has_a_row_for_each_fused_handle(conv_net, conv_low, conv_int8, images):
    for low in (conv_low, conv_int8):
        frame = low.compare(images[1])
        assert frame.handle.tolist() == handles_of(low)
        expected = error_of(low(images[1]), conv_net(images[1]))
        assert frame.error.iloc[-1] == pytest.approx(expected, rel=1e-3)
    stem = frame[frame.scope.str.startswith("stems.2")]
    assert len(stem) == 3 and stem.error.nunique() == 1
    assert (stem.own_error < stem.error).all()


def test_an_exact_op_is_not_blamed_when_the_session_renames_its_value():
    torch.manual_seed(0)
    table, conv, ids = torch.nn.Embedding(9, 16), torch.nn.Conv1d(16, 8, 3), torch.arange(9)[None]
    traced = jv.trace(lambda ids: conv(table(ids).transpose(1, 2)), ids)
    (lookup,) = [node.id for node in traced.graph.nodes if "embedding" in node.op]
    frame = jv.lower(traced, precision="int8", calibration=[ids], keep_fp32=[lookup]).compare(ids)
    own = frame.set_index("op").own_error
    assert own["aten.embedding.default"] == 0 < own["aten.convolution.default"]


@pytest.mark.parametrize("backend", ["onnxruntime", "interpreter"])
def test_compare_leaves_the_arguments_alone(backend):
    def fn(x):
        x[0] += 1
        return x.sum()

    x = np.ones((2, 2))
    low = jv.lower(jv.trace(fn, x.copy()), backend)
    assert low.compare(x).error.max() == 0
    low.profile(x)
    low.debug(x).resume()
    assert (x == 1).all()


def test_compare_many_names_the_sample_to_blame(overflowing_fp16):
    samples = [randn(3, 8, seed=seed) * (1 if seed == 2 else 0.01) for seed in range(4)]
    worst = overflowing_fp16.compare_many(iter(samples))
    each = [overflowing_fp16.compare(sample).error for sample in samples]
    assert worst.error.tolist() == np.max(each, axis=0).tolist()
    assert worst["sample"].tolist() == np.argmax(each, axis=0).tolist()
    assert set(worst["sample"][worst.nonfinite]) == {2}
    with pytest.raises(jv.JitvizError, match="no samples"):
        overflowing_fp16.compare_many([])


def test_a_worker_measures_what_the_client_does(conv_int8, images):
    method = lowering_of(conv_int8).method()
    data = examiner.to_bytes(method, "onnxruntime")
    rows, _ = examiner.from_bytes(data)("compare", [], [images[1].numpy()])
    assert [row[1] for row in sorted(rows)] == pytest.approx(
        list(conv_int8.compare(images[1]).error)
    )


@pytest.mark.parametrize("backend", ["onnxruntime", "interpreter"])
def test_profile_gives_each_kernel_its_time_and_line(conv_trace, conv_low, images, backend):
    low = conv_low if backend == "onnxruntime" else jv.lower(conv_trace, backend)
    frame = low.profile(images[1])
    assert frame[["kernel", "handles"]].equals(low.kernels()[["kernel", "handles"]])
    first = frame.iloc[0]
    assert (first.scope, first.line) == ("stems.0.conv", line_of(Stem, "self.conv(x)"))
    assert first.time_us > 0


def test_fit_keeps_just_what_overflows(overflowing, overflowing_fp16, capsys):
    samples = [randn(3, 8, seed=seed) for seed in range(3)]
    fitted = overflowing_fp16.fit_precision(samples, 1e-2)
    assert "fit_precision" in capsys.readouterr().err
    assert max(error_of(fitted(x), overflowing(x)) for x in samples) <= 1e-2
    kept = fitted.debug_info.to_frame().set_index("handle").loc[list(fitted.keep_fp32)]
    assert set(kept.scope) == {"norm"} and len(kept) == 4
    assert overflowing_fp16.keep_fp32 == ()
    assert fitted.fit_precision(samples, 1e-2).keep_fp32 == fitted.keep_fp32
    again = jv.lower(
        jv.trace(overflowing, samples[0]),
        fitted.backend,
        precision="fp16",
        keep_fp32=fitted.keep_fp32,
    )
    assert error_of(again(samples[1]), fitted(samples[1])) == 0


def test_fit_for_int8_needs_each_kernel_that_it_keeps(conv_net, conv_int8, images):
    def worst(low):
        return max(error_of(low(image), conv_net(image)) for image in images)

    tolerance = worst(conv_int8) / 2
    fitted = conv_int8.fit_precision(images, tolerance, progress=False)
    assert worst(fitted) <= tolerance
    assert "int8" in set(fitted.kernels().precision)
    in_fp32 = fitted.kernels().query("precision == 'fp32'").handles
    kept = [handles for handles in in_fp32 if set(handles) & set(fitted.keep_fp32)]
    assert kept
    for handles in kept:
        fewer = lowering_of(fitted).keeping(set(fitted.keep_fp32) - set(handles))
        assert worst(LoweredModule(fewer)) > tolerance


def test_fit_says_so_if_nothing_will_do(conv_low, conv_int8, images):
    for low in (conv_low, conv_int8):
        with pytest.raises(jv.LoweringError, match="no keep_fp32 meets the tolerance 1e-12"):
            low.fit_precision(images, 1e-12, progress=False)
        assert lowering_of(low).table.findings.running is None


def test_fit_mends_a_branch_that_fp16_turns():
    def fn(x):
        return x + 1 if np.isfinite(x * x).all() else x

    x = np.full(3, 300, np.float32)
    low = jv.lower(jv.trace(fn, x), precision="fp16")
    with pytest.raises(jv.ReplayError, match="another branch"):
        low(x)
    assert low.fit_precision([x], progress=False)(x).tolist() == [301] * 3
