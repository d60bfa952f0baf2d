"""Precision inside the bodies of If, Loop and Scan."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import jitviz as jv
from jitviz import lite
from tests.lowering.models import assert_handles_add_up, error_of
from tests.lowering.published import exported, model_of, normal, precisions, run

MERGED = """
decoder (float[N, 64] x, bool use_cache) => (float[N, 64] y) {
    h = Tanh(x)
    y = If(use_cache) <
        then_branch = cached () => (float[N, 64] p) {
            [first] a = MatMul(h, w)
            [square] b = Mul(a, a)
            [root] c = Sqrt(b)
            t = Transpose(w)
            [last] p = MatMul(c, t) },
        else_branch = fresh () => (float[N, 64] q) { [only] q = MatMul(h, w) }>
}"""
LOOP = """
net (float[2, 64] x, int64 n) => (float[2, 64] y, float[M, 2, 64] rows) {
    y, rows = Loop(n, , x) <body = step (int64 i, bool go, float[2, 64] s)
        => (bool on, float[2, 64] next, float[2, 64] row) <int64 one = {1}> {
            on = Identity(go)
            [mix] m = MatMul(s, w)
            late = Greater(i, one)
            next = If(late) <
                then_branch = yes () => (float[2, 64] a) { [grow] a = Add(m, s) },
                else_branch = no () => (float[2, 64] b) { b = Identity(m) }>
            row = Neg(next)
        }>
}"""
SCAN = """
net (float[64] start, float[T, 64] xs) => (float[64] end, float[T, 64] ys) {
    end, ys = Scan(start, xs) <num_scan_inputs = 1, scan_input_directions = [1],
        body = step (float[64] s, float[64] x) => (float[64] next, float[64] y) {
            m = MatMul(x, w)  next = Add(m, s)  y = Tanh(next) }>
}"""
W = normal(64, 64) / 8
YES, NO = np.array(True), np.array(False)
CASES = {
    "if": (MERGED, [{"x": normal(3, 64), "use_cache": flag} for flag in (YES, NO)]),
    "loop": (LOOP, [{"x": normal(2, 64), "n": np.array(n)} for n in (4, 1)]),
    "scan": (SCAN, [{"start": normal(64), "xs": normal(n, 64)} for n in (5, 2)]),
}
WITHIN = {"fp32": (0, 1e-5), "fp16": (1e-5, 5e-3), "int8": (1e-3, 0.1), "int8-dynamic": (1e-3, 0.1)}


@pytest.mark.parametrize("precision", WITHIN)
@pytest.mark.parametrize(("case", "opset"), [("if", 21), ("if", 11), ("loop", 17), ("scan", 17)])
def test_every_precision_reaches_the_bodies(case, opset, precision, tmp_path):
    (text, feeds), (least, most) = CASES[case], WITHIN[precision]
    model = model_of(text, f'"": {opset}', w=W)
    low = jv.lower(jv.load(model, sample=feeds[0]), precision=precision, calibration=feeds)
    assert_handles_add_up(low)
    assert {found[:4] for found in precisions(low, "MatMul")} == {precision[:4]}
    written = exported(low, tmp_path)
    onnx.checker.check_model(written, full_check=True)
    low.save(tmp_path / "m.jvm")
    for feed in feeds:
        want = run(model, feed)
        assert least <= error_of(low(feed), want) < most
        assert error_of(run(written, feed), want) < most
        assert error_of(lite.load(tmp_path / "m.jvm")(feed), low(feed)) == 0
        frame = low.compare(feed)
        assert least <= frame[frame.op == "onnx.MatMul"].own_error.min() <= frame.error.max() < most
        assert frame[frame.op.isin(["onnx.If", "onnx.Loop", "onnx.Scan"])].own_error.max() < 1e-6
    assert len(low.profile(feeds[0])) == len(low.kernels())


@pytest.fixture(scope="module")
def overflowing():
    trace = jv.load(model_of(MERGED, w=W * 300))
    handles = trace.to_frame().query("kind == 'op'").set_index("label").node
    return trace, handles, {"x": normal(3, 64), "use_cache": YES}


def test_an_overflow_in_a_branch_is_found_and_mended(overflowing, tmp_path):
    trace, handles, feed = overflowing
    low = jv.lower(trace, precision="fp16")
    assert not np.isfinite(low(feed)).all()
    frame = low.compare(feed).set_index("handle")
    assert frame.own_error[handles["first"]] < 1e-2 < frame.own_error[handles["square"]]
    assert handles["only"] not in frame.index
    debugger = low.debug(feed)
    debugger.break_at("only")
    debugger.break_on_nonfinite()
    debugger.resume()
    assert debugger.previous == (handles["square"],)
    assert (
        np.isinf(debugger.value("square")).any() and np.isfinite(debugger.source_value("b")).all()
    )
    assert debugger.resume() is None
    with pytest.raises(ValueError, match="its body did not run"):
        debugger.value("only")
    fitted = low.fit_precision([feed], progress=False)
    assert {handles["square"], handles["root"]} <= set(fitted.keep_fp32)
    assert not {handles["first"], handles["only"]} & set(fitted.keep_fp32)
    assert error_of(fitted(feed), trace(feed)) < 1e-2
    assert error_of(run(exported(fitted, tmp_path), feed), trace(feed)) < 1e-2


@pytest.mark.parametrize("backend", ["onnxruntime", "interpreter"])
def test_ops_in_a_body_are_kept_by_name_or_with_their_holder(overflowing, backend):
    trace, _, feed = overflowing
    assert not np.isfinite(jv.lower(trace, backend, precision="fp16")(feed)).all()
    for keep in (["square", "root", "last"], ["y"]):
        low = jv.lower(trace, backend, precision="fp16", keep_fp32=keep)
        assert error_of(low(feed), trace(feed)) < 1e-2


def test_a_loops_values_are_those_of_all_its_rounds():
    x = normal(2, 64)
    debugger = jv.lower(jv.load(model_of(LOOP, w=W))).debug(x, np.array(2))
    debugger.resume()
    np.testing.assert_allclose(debugger.value("mix"), [x @ W, x @ W @ W], atol=1e-5)


def test_a_loop_may_have_no_rounds():
    feed = {"x": normal(2, 64), "n": np.array(0)}
    low = jv.lower(jv.load(model_of(LOOP, w=W)), precision="fp16")
    assert low(feed)["rows"].shape == (0, 2, 64)
    assert low.compare(feed).op.tolist() == ["onnx.Loop"]


def test_a_branch_that_no_sample_calibrates_stays_in_fp32():
    model, (_, [cached, fresh]) = model_of(MERGED, w=W), CASES["if"]
    with pytest.warns(jv.JitvizWarning, match="no calibration sample runs the else_branch") as told:
        low = jv.lower(jv.load(model), precision="int8", calibration=[cached])
    assert told[0].filename == __file__
    assert precisions(low, "MatMul")[-1] == "fp32"
    assert error_of(low(fresh), run(model, fresh)) < 1e-6


@pytest.mark.parametrize(("precision", "share"), [("fp16", 0.6), ("int8-dynamic", 0.35)])
def test_weights_of_both_branches_are_small_and_stored_once(precision, share, tmp_path):
    model = model_of(
        """net (float[1, 256] x, bool flag) => (float[1, 256] y) { y = If(flag) <
        then_branch = a () => (float[1, 256] p) { m = MatMul(x, w)  p = MatMul(m, own) },
        else_branch = b () => (float[1, 256] q) { q = MatMul(x, w) }> }""",
        w=normal(256, 256) / 16,
    )
    own = numpy_helper.from_array(normal(256, 256, seed=1) / 16, "own")
    model.graph.node[0].attribute[0].g.initializer.append(own)
    written = exported(jv.lower(jv.load(model), precision=precision), tmp_path)
    assert written.ByteSize() < share * model.ByteSize()


def test_a_failure_in_a_body_names_that_node():
    model = model_of("""net (float[N] x, bool flag) => (float[2] y) <int64[1] two = {2}> {
        y = If(flag) <then_branch = a () => (float[2] p) { ["/a/Reshape_7"] p = Reshape(x, two) },
                      else_branch = b () => (float[2] q) { q = Reshape(x, two) }> }""")
    with pytest.raises(jv.BackendError, match="Node '/a/Reshape_7'"):
        jv.lower(jv.load(model), precision="fp16")(normal(3), YES)
