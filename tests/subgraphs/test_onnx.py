"""Inside ONNX's If, Loop and Scan, held to ONNX Runtime and to the same sums in NumPy."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import jitviz as jv
from jitviz.analysis.bodies import unrolled
from jitviz.errors import PatchError, UsageError
from tests.subgraphs.models import countdown, countdown_feed, merged, parse

X, W = np.float32([[4, 1]]), np.float32([[2, 1], [0, 3]])
YES, NO = np.array(True), np.array(False)
SAMPLE = Path(__file__).parents[1] / "storage" / "samples" / "course-v1.jvt"


def node_of(trace, op):
    return int(trace.to_frame().query("op == @op").node.iloc[0])


def assert_as_onnx_runtime(model, *sample):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feed = {item.name: array for item, array in zip(model.graph.input, sample, strict=True)}
    trace = jv.load(model, sample=sample)
    results = list(trace.result.values()) if isinstance(trace.result, dict) else [trace.result]
    for found, wanted in zip(results, session.run(None, feed), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    return trace


def test_the_frame_has_the_ops_of_both_branches_and_the_cost_of_one():
    trace = assert_as_onnx_runtime(merged(), X, YES)
    frame = trace.to_frame()
    assert list(frame.op[: len(trace.graph)]) == [node.op for node in trace.graph]
    assert list(frame.index) == list(frame.node)
    assert list(frame.query("kind == 'input'").label) == ["x", "use_cache"]
    inner = frame[frame.parent == node_of(trace, "onnx.If")]
    assert list(inner.body) == ["then_branch"] * 3 + ["else_branch"] * 3
    assert list(inner.scope) == ["block.up", "block.act", "head"] * 2
    assert list(inner.runs) == [1, 1, 1, 0, 0, 0]
    assert inner.inputs.iloc[0] == (0, node_of(trace, "parameter"))
    assert frame.flops.sum() == 8 + 2 + 8
    assert inner["max"].iloc[0] == (X @ W).max()
    assert jv.load(merged()).to_frame().query("op == 'onnx.Log'").runs.isna().all()


def test_inner_ids_are_the_debug_handles():
    trace = jv.load(merged())
    handles = jv.lower(trace).debug_info.to_frame().set_index("handle").op
    frame = trace.to_frame()
    assert list(handles[frame.node]) == list(frame.op)


def test_values_inside_a_branch():
    trace = jv.load(merged())
    trace(X, YES)
    log, relu = node_of(trace, "onnx.Log"), node_of(trace, "onnx.Relu")
    for target in (log, "block", "block.act", "/block/act/Log"):
        np.testing.assert_allclose(trace.value(target), np.log(X @ W), rtol=1e-6)
    with pytest.raises(UsageError, match=r"lies in else_branch of node \d+.*did not run"):
        trace.value(relu)
    with pytest.raises(UsageError, match="in no loop"):
        trace.value(log, round=0)
    with pytest.raises(UsageError, match="no node 99"):
        trace.value(99)
    trace(-X, NO)
    np.testing.assert_array_equal(trace.value("block.up"), -X @ W)
    assert trace.first_nonfinite() is None
    trace(-X, YES)
    found = trace.first_nonfinite()
    assert (found.node, found.label, found.body, found.round) == (
        *(log, "/block/act/Log", "then_branch", None),
    )


@pytest.mark.parametrize("first", [0.5, 2.5, 4.5])
def test_the_first_nan_has_its_round_also_from_a_file(first, tmp_path):
    trace = assert_as_onnx_runtime(countdown(), *countdown_feed(first, 6))
    trace.save(tmp_path / "whole.jvt")
    trace.save(tmp_path / "light.jvt", weights=False)
    for each in (trace, jv.load(tmp_path / "whole.jvt"), jv.load(tmp_path / "light.jvt")):
        found = each.first_nonfinite()
        assert (found.op, found.round, found.nan) == ("onnx.Sqrt", int(first), 1)
        assert found.within == f"round {int(first)} of onnx.Loop (node 2)"
        row = each.to_frame().loc[found.node]
        assert (row.runs, row.nan) == (6, 6 - int(first))


def test_the_released_sample_keeps_its_course():
    trace = jv.load(SAMPLE)
    found = trace.first_nonfinite()
    assert (found.op, found.round, found.runs) == ("onnx.Sqrt", 2, 4)
    np.testing.assert_array_equal(trace.value(node_of(trace, "onnx.Sub"), round=1), [0.5, 98])


def test_values_by_round():
    trace = jv.load(countdown(), sample=countdown_feed(9, 3))
    sub, left = node_of(trace, "onnx.Sub"), trace.to_frame().query("label == 'left'").node.iloc[0]
    assert [trace.value(sub, round=at)[0] for at in range(3)] == [8, 7, 6]
    assert (trace.value(sub)[0], trace.value(left, round=1)[0]) == (6, 8)
    np.testing.assert_array_equal(trace.value("body#1"), np.sqrt(np.float32([7, 98])))
    with pytest.raises(UsageError, match="last in round 2"):
        trace.value(sub, round=3)
    with pytest.raises(UsageError, match="called 3 times"):
        trace.value("body")
    none = assert_as_onnx_runtime(countdown(), *countdown_feed(9, 0))
    with pytest.raises(UsageError, match="did not run"):
        none.value(sub)


NESTED = """
g (float[1] x, int64 n) => (float[1] y) <float[1] one = {1}> {
    y = Loop(n, , x) <body = outer (int64 i, bool go, float[1] a) => (bool on, float[1] b) {
        on = Identity(go)
        b = Loop(n, , a) <body = inner (int64 j, bool go2, float[1] c) => (bool on2, float[1] e) {
            on2 = Identity(go2)
            d = Sub(c, one)
            root = Sqrt(d)
            bad = IsNaN(root)
            safe = Where(bad, one, root)
            ratio = Div(safe, d)
            zero = Sub(ratio, ratio)
            e = Add(d, zero)
        }>
    }>
}"""


def test_nested_loops_give_each_round():
    trace = assert_as_onnx_runtime(parse(NESTED), np.float32([6]), np.array(3))
    found = trace.first_nonfinite()
    assert (found.op, found.rounds, found.round) == ("onnx.Div", (1, 2), 2)
    assert trace.value(node_of(trace, "onnx.Sub"), round=(1, 0)) == 2


def test_a_nan_that_a_body_discards_is_not_blamed():
    trace = jv.load(parse(NESTED), sample=(np.float32([0.5]), np.array(2)))
    assert trace.to_frame().query("op == 'onnx.Sqrt'").nan.iloc[0] == 4
    assert trace.first_nonfinite() is None


def test_a_nan_is_followed_through_a_sequence():
    model = parse("""
    g (float[1] x, int64 n) => (float[N] y) {
        none = SequenceEmpty()
        items = Loop(n, , none) <body = b (int64 i, bool go, seq(float[1]) s)
            => (bool on, seq(float[1]) more) {
                on = Identity(go)  f = Cast<to = 1>(i)  d = Sub(x, f)  r = Sqrt(d)
                more = SequenceInsert(s, r) }>
        y = ConcatFromSequence<axis = 0>(items)
    }""")
    found = assert_as_onnx_runtime(model, np.float32([1.5]), np.array(4)).first_nonfinite()
    assert (found.op, found.round) == ("onnx.Sqrt", 2)


@pytest.mark.parametrize("seed", range(12))
def test_scans_along_any_axis_in_either_direction(seed):
    rng = np.random.default_rng(seed)
    axis, out_axis, reverse, out_reverse = *rng.integers(-2, 2, 2), *rng.integers(0, 2, 2)
    model = parse(f"""
    g (float[3] start, float[3, 3] xs) => (float[3] total, float[3, 3] ys) {{
        total, ys = Scan(start, xs) <num_scan_inputs = 1,
            scan_input_axes = [{axis}], scan_input_directions = [{reverse}],
            scan_output_axes = [{out_axis}], scan_output_directions = [{out_reverse}],
            body = b (float[3] sum, float[3] row) => (float[3] next, float[3] y) {{
                next = Add(sum, row)  y = Log(row) }}>
    }}""")
    xs, spot = rng.random((3, 3), np.float32) + 1, tuple(rng.integers(0, 3, 2))
    xs[spot] = -1
    trace = assert_as_onnx_runtime(model, np.zeros(3, np.float32), xs)
    found = trace.first_nonfinite()
    assert (found.op, found.round) == ("onnx.Log", 2 - spot[axis] if reverse else spot[axis])


def test_random_draws_inside_a_body_are_kept(tmp_path):
    model = parse(
        """
    g (float[2] x, int64 n) => (float[N, 2] ys) {
        ys = Loop(n, ) <body = b (int64 i, bool go) => (bool on, float[2] y) {
            on = Identity(go)  noise = RandomUniform<shape = [2]>()  y = Add(x, noise) }>
    }""".replace("Loop(n, )", 'Loop(n, "")')
    )
    trace = jv.load(model, sample=(np.float32([0, 1]), np.array(3)))
    trace.save(tmp_path / "t.jvt")
    add = node_of(trace, "onnx.Add")
    for each in (trace, jv.load(tmp_path / "t.jvt")):
        np.testing.assert_array_equal([each.value(add, round=at) for at in range(3)], trace.result)
    with pytest.raises(PatchError, match="draws random numbers"):
        trace.patched({add: np.negative})


def test_a_loop_too_long_to_open_says_so(monkeypatch):
    monkeypatch.setattr(unrolled, "MOST_NODES", 20)
    trace = jv.load(countdown(), sample=countdown_feed(2.5, 6))
    with pytest.warns(jv.JitvizWarning, match="were not looked into.*more than 20 steps"):
        assert trace.first_nonfinite().op == "onnx.Loop"
    with pytest.raises(UsageError, match="out of reach"):
        trace.value(node_of(trace, "onnx.Sub"))


def test_an_error_inside_names_the_round():
    model = parse("""
    g (float[2] x, int64 n) => (float[N] ys) {
        ys = Loop(n, "") <body = b (int64 i, bool go) => (bool on, float y) {
            on = Identity(go)  y = Gather(x, i) }>
    }""")
    with pytest.raises(jv.ReplayError, match=r"(?s)Gather.*round 2 of onnx.Loop"):
        jv.load(model)(np.float32([0, 1]), np.array(3))


def test_a_patch_by_path_holds_in_either_branch():
    trace = jv.load(merged(), sample=(X, NO))
    patched = trace.patched({"block": lambda value: value + 1})
    np.testing.assert_array_equal(patched.result, (X @ W + 1) @ W)
    np.testing.assert_array_equal(patched.value("block"), X @ W + 1)
    np.testing.assert_allclose(patched(X, YES), (np.log(X @ W) + 1) @ W, rtol=1e-6)
    twice = patched.patched({"block.up": np.zeros_like})
    np.testing.assert_array_equal(twice.result, np.ones_like(X) @ W)
    assert list(trace.diff(patched).scope) == ["block.act"] * 2
    with pytest.raises(PatchError, match="does not run"):
        trace.patched({node_of(trace, "onnx.Log"): np.negative})
    other_way = trace.patched({"use_cache": YES})
    np.testing.assert_allclose(other_way.value("block"), np.log(X @ W), rtol=1e-6)


def test_a_patch_in_a_loop_is_called_once_in_each_round():
    trace, calls = jv.load(countdown(), sample=countdown_feed(9, 3)), []

    def drain(value):
        calls.append(value[0])
        return value - len(calls) * 2

    patched = trace.patched({(sub := node_of(trace, "onnx.Sub")): drain})
    assert [patched.value(sub, round=at)[0] for at in range(3)] == [6, 1, -6]
    assert (patched.first_nonfinite().round, patched.result["last"][0]) == (2, -6)
    assert calls == [8, 5, 0]
    once = trace.patched({"body#1": np.zeros_like})
    assert list(once.result["roots"][:, 0] == 0) == [False, True, False]


def test_diff_sees_a_change_in_a_branch_that_did_not_run():
    first, second = (jv.load(merged(name), sample=(X, YES)) for name in ("Relu", "Tanh"))
    (change,) = first.diff(second).itertuples()
    assert (change.node, change.other_node) == (node_of(first, "onnx.Relu"),) * 2
    assert change.detail == "op: onnx.Relu → onnx.Tanh"
    assert first.diff(jv.load(merged(), sample=(X, YES))).empty


def test_compare_finds_the_op_and_round_against_a_python_loop():
    def port(left, n):
        roots = []
        for at in range(4):
            left = left - np.float32(1)
            roots.append(np.sqrt(left + np.float32(0.01) if at == 2 else left))
        return {"last": left, "roots": -np.stack(roots)}

    sample = countdown_feed(9, 4)
    trace = jv.load(countdown(), sample=sample)
    found = trace.first_divergence(jv.trace(port, sample))
    assert (found.node, found.round) == (node_of(trace, "onnx.Sqrt"), 2)
    assert found.other_op == "numpy.sqrt"
    assert trace.compare(jv.load(countdown(), sample=sample)).agrees.all()
    assert trace.first_divergence(jv.load(countdown(1.5), sample=sample)).round == 0
