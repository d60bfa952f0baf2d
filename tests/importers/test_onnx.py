"""ONNX files from the real exporters, held to onnx's reader and to ONNX Runtime."""

import warnings
from collections import Counter

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper, parser

import jitviz as jv
from jitviz.dialects.onnx.model import to_model
from tests.importers.models import Net


def run(model, feed):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source).run(None, feed)


def outputs_of(result):
    return list(result.values()) if isinstance(result, dict) else [result]


def check(trace, model, feed):
    """The trace, and the model that it turns back into, give what ONNX Runtime gives."""
    trace.graph.verify()
    expected = run(model, feed)
    again = onnx_ir.to_proto(to_model(trace.graph)[0])
    for actual in (outputs_of(trace(**feed)), run(again, feed)):
        for found, wanted in zip(actual, expected, strict=True):
            if isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
                np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6, strict=True)
            else:
                np.testing.assert_equal(found, wanted)


@pytest.fixture(scope="module", params=["dynamo", "torchscript"])
def exported(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "modèle 1.ONNX"
    torch.manual_seed(0)
    if request.param == "dynamo":
        shapes = ({0: torch.export.Dim("batch")},)
        options = {"dynamic_shapes": shapes, "dynamo": True, "verbose": False}
    else:
        options = {"dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(Net().eval(), (torch.randn(2, 32),), str(path), **names, **options)
    return path, request.param


@pytest.mark.front_end
def test_an_exported_model_has_its_ops_weights_scopes_and_lines(exported):
    path, exporter = exported
    model, trace = onnx.load(path, format="protobuf"), jv.load(path)
    frame = trace.to_frame()
    ops = frame[frame.kind == "op"]

    expected = [f"onnx.{node.op_type}" for node in model.graph.node if node.op_type != "Constant"]
    assert Counter(ops.op) == Counter(expected)
    weights = {node.label: trace.value(node.id) for node in trace.graph.parameters}
    np.testing.assert_equal(
        weights, {w.name: numpy_helper.to_array(w) for w in model.graph.initializer}
    )
    assert {"blocks.0.linear", "blocks.1.linear", "head"} <= set(ops.scope)
    batch = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    assert batch and frame["shape"][0] == ops[ops.op == "onnx.Gemm"]["shape"].iloc[0] == (batch, 32)
    if exporter == "dynamo":
        site = trace.graph.nodes[ops.node.iloc[0]].user_site
        assert (site.source.title, site.function) == ("models.py", "forward")
        assert "self.linear(x)" in site.text
    assert jv.show(trace) is not None


@pytest.mark.parametrize("batch", [1, 5])
def test_an_exported_model_replays_at_any_batch_also_from_a_jvt(exported, batch, tmp_path):
    feed = {"x": np.random.default_rng(0).normal(size=(batch, 32)).astype(np.float32)}
    trace = jv.load(exported[0])
    check(trace, exported[0], feed)
    trace.save(tmp_path / "t.jvt")
    loaded = jv.load(tmp_path / "t.jvt")
    np.testing.assert_array_equal(loaded.value(len(loaded.graph) - 1), trace.result)
    check(loaded, exported[0], feed)


@pytest.fixture
def load_text(tmp_path):
    def load(text, opsets='"" : 20', **options):
        model = parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]>\n{text}")
        onnx.save(model, tmp_path / "m.onnx")
        return jv.load(tmp_path / "m.onnx", **options), model

    return load


LOGARITHM = "g (float[N] x) => (float[N] z) { y = Log(x) z = Neg(y) }"


def test_values_are_those_of_the_latest_call(load_text):
    trace, _ = load_text(LOGARITHM)
    with pytest.raises(jv.ReplayError, match="Call the trace first"):
        trace.value(1)
    x = np.float32([1, 2])
    trace(x)
    x += 1
    np.testing.assert_allclose(trace.value(1), np.log([1, 2]), rtol=1e-6)


def test_a_sample_gives_statistics_and_the_first_nan(load_text):
    trace, _ = load_text(LOGARITHM, sample=np.float32([1, -1]))
    trace(np.float32([3]))
    assert trace.first_nonfinite().op == "onnx.Log"
    assert list(trace.to_frame()["nan"]) == [0, 1, 1]
    assert trace.value(0).tolist() == [1, -1]


def test_a_sample_gives_the_shapes_that_the_file_leaves_open(load_text):
    text = "g (float[N] x) => (float[M] z) { p = Relu(x) u = Unique(p) z = Neg(u) }"
    trace, model = load_text(text, sample=np.float32([-1, 0, 1]))
    assert list(trace.to_frame()["shape"]) == [("N",), (3,), (2,), ("M",)]
    check(trace, model, {"x": np.float32([1, 2, 3, 4])})


def test_an_old_opset_has_shapes_after_a_computed_reshape(load_text):
    text = (
        "g (float[N, 6] x) => (float[N, 2, 3] z) <int64[1] first = {0}, int64[2] rest = {2, 3}> {"
        "s = Shape(x) n = Gather(s, first) to = Concat<axis = 0>(n, rest) y = Reshape(x, to) "
        "z = Neg(y) }"
    )
    trace, model = load_text(text, '"" : 11')
    assert trace.graph.nodes[-2].outputs[0].type.shape == ("N", 2, 3)
    check(trace, model, {"x": np.ones((4, 6), np.float32)})


def test_values_after_a_random_op_are_those_of_the_call(load_text):
    trace, _ = load_text("g (float[N] x) => (float[N] z) { y = RandomNormalLike(x) z = Neg(y) }")
    for _ in range(2):
        result = trace(np.ones(5, np.float32))
        np.testing.assert_array_equal(trace.value(2), result)


def model_of(nodes):
    """Each is a name, then the positions of the nodes that it adds up; none for the input."""
    protos = [
        helper.make_node("Sum", [f"v{at}" for at in reads] or ["x"], [f"v{index}"], name)
        for index, (name, *reads) in enumerate(nodes)
    ]
    x, y = (helper.make_tensor_value_info(name, 1, [1]) for name in ("x", f"v{len(nodes) - 1}"))
    graph = helper.make_graph(protos, "g", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def test_scopes_that_an_optimiser_shuffled_are_whole_again():
    nodes = [("/b/p",), ("/a/x/p",), ("/a/y/p",), ("Sum_9", 1), ("/b/q", 0, 2), ("/a/x/q", 3)]
    trace = jv.load(model_of([*nodes, ("Sum_10", 4, 5)]))
    assert list(trace.to_frame().scope) == ["", "a.x", "a.x", "a.x", "a.y", "b", "b", ""]
    assert [scope.path for scope in trace.graph.scopes] == ["", "a", "a.x", "a.y", "b"]


@pytest.mark.parametrize("seed", range(20))
def test_any_scopes_leave_an_order_that_runs(seed):
    rng = np.random.default_rng(seed)
    nodes = [
        ("/".join([*rng.choice(list("abc"), rng.integers(3)), f"n{at}"]), *reads[reads < at])
        for at, reads in enumerate(rng.integers(np.arange(1, 31)[:, None], size=(30, 2)))
    ]
    model = model_of(nodes)
    trace = jv.load(model)
    assert sorted(trace.to_frame().label[1:]) == sorted(name for name, *_ in nodes)
    check(trace, model, {"x": np.float32([1])})


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((np.ones(2),), {}, r"x must be a NumPy array of float32\[N\], and is a float64\[2\]"),
        ((np.ones((2, 2), np.float32),), {}, r"is a float32\[2, 2\]"),
        (([1.0],), {}, "is a list"),
        ((), {"y": np.ones(2, np.float32)}, "m takes x"),
    ],
)
def test_a_wrong_input_is_named(load_text, args, kwargs, cause):
    with pytest.raises(jv.ReplayError, match=cause):
        load_text(LOGARITHM)[0](*args, **kwargs)


CONTROL_FLOW = """
g (float[N] x, bool flag, int64 n) => (float[N] y, float[N] total, float[M, N] steps)
<float[1] w = {2.0}> {
    y = If(flag) <
        then_branch = yes () => (float[N] a) { a = Mul(x, w) },
        else_branch = no () => (float[N] a) { one = Constant<value_float = 1.0>() a = Add(x, one) }>
    total, steps = Loop(n, , x) <body = step (int64 i, bool go, float[N] sum)
        => (bool on, float[N] next, float[N] out) {
            on = Identity(go)
            next = If(flag) <
                then_branch = add () => (float[N] b) { b = Add(sum, y) },
                else_branch = sub () => (float[N] b) { b = Sub(sum, w) }>
            out = Neg(next)
        }>
}"""


@pytest.mark.parametrize("flag", [True, False])
def test_subgraphs_read_the_graphs_around_them(load_text, flag, tmp_path):
    trace, model = load_text(CONTROL_FLOW)
    feed = {"x": np.float32([1, 2]), "flag": np.array(flag), "n": np.array(3)}
    check(trace, model, feed)
    branch = next(node for node in trace.graph if node.op == "onnx.If")
    assert [graph.name for graph in branch.subgraphs] == ["then_branch", "else_branch"]
    assert 0 in branch.inputs
    assert list(trace.result) == ["y", "total", "steps"]
    trace.save(tmp_path / "t.jvt")
    check(jv.load(tmp_path / "t.jvt"), model, feed)


FUNCTIONS = """
g (float[N] x) => (float[N] z) { y = own.Block<slope = 0.5>(x) z = own.Block(y) }
<domain: "own", opset_import: ["" : 20, "own" : 1]>
Block <slope: float = 0.1> (a) => (c) { b = own.Shift(a) c = LeakyRelu<alpha: float = @slope>(b) }
<domain: "own", opset_import: ["" : 20]>
Shift (a) => (b) { k = Constant<value = float {3}>() b = Sub(a, k) }"""


def test_functions_become_scopes(load_text):
    trace, model = load_text(FUNCTIONS, '"" : 20, "own" : 1')
    check(trace, model, {"x": np.float32([1, 9])})
    ops = trace.to_frame().query("kind == 'op'")
    assert list(ops.scope) == ["Block.Shift", "Block"] * 2
    assert list(ops["shape"]) == [("N",)] * 4
    assert len(trace.graph.scopes) == 5


def test_a_function_that_calls_itself_is_refused(load_text):
    text = 'g (float x) => (float y) { y = own.F(x) } <domain: "own"> F (a) => (b) { b = own.F(a) }'
    with pytest.raises(jv.FormatError, match="nested more than 100"):
        load_text(text, '"" : 20, "own" : 1')


def test_functions_that_stand_for_billions_of_nodes_are_refused(load_text):
    doubling = '<domain: "own"> F{0} (a) => (c) {{ b = own.F{1}(a) c = own.F{1}(b) }}'
    functions = " ".join(doubling.format(level, level + 1) for level in range(40))
    with pytest.raises(jv.FormatError, match="past the limit of 2,000,000 nodes"):
        load_text(f"g (float x) => (float y) {{ y = own.F0(x) }} {functions}", '"own" : 1')


@pytest.mark.parametrize(
    ("text", "feed"),
    [
        (  # outputs and inputs that are left out
            "g (float[N] x) => (float[M] y, int64[M] n) <float top = {1.5}> "
            "{ c = Clip(x, , top) y, , , n = Unique(c) }",
            {"x": np.float32([1, 2, 3])},
        ),
        (
            "g (float[N] x) => (seq(float[M]) s, float[N] y) "
            "{ s = SplitToSequence(x) y = ConcatFromSequence<axis = 0>(s) }",
            {"x": np.float32([1, 2])},
        ),
        (
            'g (string[N] t) => (string[N] u) <string[1] end = {"é"}> { u = StringConcat(t, end) }',
            {"t": np.array(["a", "bc"], object)},
        ),
        (
            "g (float[1, 2] x) => (seq(map(int64, float)) z, float[1, 2] y) "
            "{ z = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(x) y = com.microsoft.Gelu(x) }",
            {"x": np.float32([[1, 2]])},
        ),
        (
            "g (int64[1] n) => (float[N] y) <bfloat16[1] w = {16384}> "
            "{ f = Cast<to = 1>(w) o = ConstantOfShape<value = float[1] {3}>(n) y = Mul(o, f) }",
            {"n": np.int64([3])},
        ),
        ("g (float[N] x) => (float[N] z) { z = Neg(y) y = Exp(x) }", {"x": np.float32([1])}),
    ],
)
def test_less_common_models_replay(load_text, text, feed, tmp_path):
    trace, model = load_text(text, '"" : 20, "ai.onnx.ml" : 3, "com.microsoft" : 1')
    check(trace, model, feed)
    trace.save(tmp_path / "t.jvt")
    loaded = jv.load(tmp_path / "t.jvt")
    check(loaded, model, feed)
    for node in trace.graph:
        np.testing.assert_equal(loaded.value(node.id), trace.value(node.id))


def test_names_that_python_forbids_are_kept(load_text, tmp_path):
    trace, model = load_text(
        'g (float[1] "input.1", float[1] in) => (float[1] y) { y = Sub("input.1", in) }'
    )
    trace.save(tmp_path / "t.jvt")
    for each in (trace, jv.load(tmp_path / "t.jvt")):
        check(each, model, {"in": np.float32([1]), "input.1": np.float32([5])})


def test_names_and_paths_that_are_not_utf8_open(load_text, tmp_path):
    model = load_text("g (float[N] x) => (float[N] z) { caf_ = Log(x) z = Neg(caf_) }")[1]
    model.graph.node[0].name = "/caf_/Log"
    model.graph.node[0].doc_string = "C:/caf_/net.py(7): forward"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString().replace(b"caf_", b"caf\xe9"))
    jv.load(tmp_path / "m.onnx").save(tmp_path / "t.jvt")
    trace = jv.load(tmp_path / "t.jvt")
    assert tuple(trace.to_frame().loc[1, ["scope", "line"]]) == (r"caf\xe9", 7)
    assert trace(np.float32([1])).tolist() == [0]


def test_an_unknown_op_is_shown_and_refuses_to_run(load_text):
    trace, _ = load_text("g (float x) => (float y) { y = mine.Op(x) }", '"" : 20, "mine" : 1')
    assert list(trace.to_frame().op) == ["input", "onnx.mine.Op"]
    with pytest.raises(jv.ReplayError, match=r"onnx\.mine\.Op raised"):
        trace(np.float32(1))


@pytest.fixture
def external(tmp_path):
    weight = numpy_helper.from_array(np.arange(1000, dtype=np.float32), "w")
    x, y = (helper.make_tensor_value_info(name, 1, [1000]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Add", ["x", "w"], ["y"])], "g", [x], [y], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    return tmp_path / "m.onnx", tmp_path / "w.bin"


def test_external_data_is_read_through_a_link(external):
    path, data = external
    data.symlink_to(data.rename(data.with_name("blob")))
    assert jv.load(path)(np.ones(1000, np.float32))[-1] == 1000


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "missing"), (b"1234", "truncated"), (b"version https://git-lfs.github.com/", "LFS")],
)
def test_bad_external_data_is_named_and_the_graph_still_opens(external, content, cause):
    path, data = external
    data.unlink() if content is None else data.write_bytes(content)
    with pytest.raises(jv.FormatError, match=f"w.bin.*{cause}"):
        jv.load(path)
    trace = jv.load(path, weights=False)
    assert list(trace.to_frame()["shape"]) == [(1000,)] * 3
    with pytest.raises(jv.ReplayError, match="w was not loaded"):
        trace(np.ones(1000, np.float32))


@pytest.mark.parametrize("location", ["../w.bin", "/w.bin", "..\\w.bin"])
def test_external_data_outside_the_folder_is_refused(external, location):
    model = onnx.load(external[0], load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    external[0].write_bytes(model.SerializeToString())
    with pytest.raises(jv.FormatError, match="outside the model's folder"):
        jv.load(external[0])


def test_every_cut_of_a_model_is_refused(load_text, tmp_path):
    data = load_text(CONTROL_FLOW)[1].SerializeToString()
    for length in range(1, len(data)):
        (tmp_path / "cut.onnx").write_bytes(data[:length])
        with pytest.raises(jv.FormatError, match="truncated"):
            jv.load(tmp_path / "cut.onnx")
