import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import jitviz as jv
from jitviz.lowering.module import LoweredModule, lowering_of
from tests.lowering.models import assert_handles_add_up, error_of, handles_of, randn, seeded
from tests.lowering.test_precision import WORST_CASES, exported, saturating_kernels

WORDS, WIDTH = 2000, 64


class Tied(nn.Module):
    """A language model whose last layer is its embedding, and which uses one layer twice."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.mix(self.mix(self.table(ids)).tanh()))


def tokens(seed):
    return torch.randint(WORDS, (2, 5), generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def tied():
    return seeded(Tied)


@pytest.fixture(scope="module")
def tied_low(tied):
    return jv.lower(jv.trace(tied, tokens(0)), precision="int8-dynamic")


def test_products_and_embeddings_run_in_int8(tied, tied_low):
    assert 1e-3 < error_of(tied_low(tokens(1)), tied(tokens(1))) < 3e-2
    kernels = tied_low.kernels().query("precision == 'int8'")
    assert kernels.op_type.tolist().count("DynamicQuantizeMatMul") == 3
    assert set(kernels.scope) == {"table", "mix", "head"}
    assert_handles_add_up(tied_low)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8-dynamic", "int8", "fp16", "fp32"])
def test_files_hold_each_weight_once_in_its_precision(precision, tied, tied_low, tmp_path):
    low, ids = tied_low, tokens(1)
    if precision != low.precision:
        low = jv.lower(jv.trace(tied, ids), precision=precision, calibration=[ids])
    model, session = exported(low, tmp_path)
    assert {node.domain for node in model.graph.node} == {""}
    weights = (WORDS + WIDTH) * WIDTH * {"fp16": 2, "fp32": 4}.get(precision, 1)
    assert weights < (tmp_path / "model.onnx").stat().st_size < 1.2 * weights
    assert error_of(session.run(None, {"ids": ids.numpy()}), tied(ids)) < 3e-2
    low.save(tmp_path / "model.jvm")
    assert error_of(jv.lite.load(tmp_path / "model.jvm")(ids.numpy()), low(ids)) < 1e-6
    if precision != "fp16":  # which a .jvm simulates in fp32
        assert (tmp_path / "model.jvm").stat().st_size < 1.2 * weights


def test_compare_and_the_debugger_see_each_layers_own_error(tied, tied_low):
    low = LoweredModule(lowering_of(tied_low).keeping(["mix"]))
    own = low.compare(tokens(1)).groupby("scope").own_error.max()
    assert own["mix"] < 1e-6 and 1e-3 < own["table"] < 2e-2 and 1e-3 < own["head"] < 2e-2
    (lookup,) = handles_of(low, op="embedding")
    debugger = low.debug(tokens(1))
    debugger.break_at("head")
    debugger.resume()
    assert error_of(debugger.value(lookup), tied.table(tokens(1))) == pytest.approx(own["table"])


def test_a_bad_index_leads_to_the_embedding(tied_low):
    with pytest.raises(jv.BackendError, match=r"aten\.embedding\.default in table"):
        tied_low(tokens(1) + WORDS)


@pytest.mark.slow
@pytest.mark.parametrize("name", WORST_CASES)
def test_files_are_right_in_a_default_session_on_any_cpu(name, tmp_path):
    fn, x = WORST_CASES[name]
    low = jv.lower(jv.trace(fn, x), precision="int8-dynamic")
    _, session = exported(low, tmp_path)
    assert not saturating_kernels(tmp_path / "model.onnx")
    (result,) = session.run(None, {session.get_inputs()[0].name: np.asarray(x)})
    assert error_of(result, fn(x)) < 1e-5


def test_convolutions_keep_their_fp32_kernels_and_shrink(conv_net, conv_trace, images, tmp_path):
    low = jv.lower(conv_trace, precision="int8-dynamic", keep_fp32=["stems.0"])
    convolutions = low.kernels().query("op_type == 'FusedConv'")
    assert convolutions.precision.tolist() == ["fp32", "int8-weights", "int8-weights"]
    assert 1e-4 < error_of(low(images[1]), conv_net(images[1])) < 2e-2
    stored = exported(low, tmp_path)[0].graph.initializer
    assert [t.data_type for t in stored if t.dims == [8, 8, 3, 3]] == [TensorProto.INT8] * 2


def test_numpy_in_float64():
    rng = np.random.default_rng(0)
    table, first, second = rng.normal(size=(3, 32, 32))

    def fn(ids):
        return second @ np.tanh(np.take(table, ids, axis=0) @ first / 8).T

    ids = np.array([3, 0, -1])
    low = jv.lower(jv.trace(fn, ids), precision="int8-dynamic")
    assert low(ids).dtype == np.float64 and 1e-3 < error_of(low(ids), fn(ids)) < 3e-2
    own = low.compare(ids).set_index("op").own_error
    assert own["numpy.take"] > 1e-3 and (own["numpy.matmul"] > 1e-3).all()


def test_a_weight_with_no_useful_scale_stays_as_it_is():
    masks = np.triu(np.full((8, 8), -np.inf, np.float32), 1) + np.float32(0.123)
    rows = np.array([1, 5])
    low = jv.lower(jv.trace(lambda at: np.take(masks, at, axis=0), rows), precision="int8-dynamic")
    np.testing.assert_array_equal(low(rows), masks[rows])


@pytest.mark.parametrize("seed", range(8))
def test_any_gemm_of_an_onnx_file(seed, tmp_path):
    rng = np.random.default_rng(seed)
    dtype = np.float16 if seed == 7 else np.float32
    flip_x, flip_w, rows = seed % 2, seed // 2 % 2, int(rng.integers(1, 5))
    alpha, beta = rng.choice([1.0, -0.5, 2.0]), rng.choice([1.0, 0.0, 3.0])
    x, w = rng.normal(size=(rows, 24)).astype(dtype), rng.normal(size=(24, 9)).astype(dtype)
    bias = rng.normal(size=[(9,), (1, 9), ()][seed % 3]).astype(dtype)
    settings = {"alpha": alpha, "beta": beta, "transA": flip_x, "transB": flip_w}
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["x", "w", "b"], ["y"], **settings)],
        "gemm",
        [helper.make_tensor_value_info("x", element, [24, "n"] if flip_x else ["n", 24])],
        [helper.make_tensor_value_info("y", element, ["n", 9])],
        [numpy_helper.from_array(w.T if flip_w else w, "w"), numpy_helper.from_array(bias, "b")],
    )
    opsets = [helper.make_opsetid("", [9, 13, 20][seed % 3])]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), tmp_path / "m.onnx")
    low = jv.lower(jv.load(tmp_path / "m.onnx"), precision="int8-dynamic")
    assert "int8" in set(low.kernels().precision)
    assert 1e-4 < error_of(low(x=x.T if flip_x else x), alpha * (x @ w) + beta * bias) < 3e-2


@pytest.mark.slow
def test_recurrent_and_transposed_weights_are_stored_in_8_bits(tmp_path):
    torch.manual_seed(0)
    lstm, up = nn.LSTM(32, 32), nn.ConvTranspose1d(3, 16, 9)

    def fn(x):
        return up(lstm(x)[0])

    x = randn(4, 3, 32)
    with torch.no_grad():
        low = jv.lower(jv.trace(fn, x), precision="int8-dynamic")
    assert 1e-4 < error_of(low(x), fn(x)) < 2e-2
    stored = exported(low, tmp_path)[0].graph.initializer
    assert {t.data_type for t in stored if np.prod(t.dims) > 400} == {TensorProto.INT8}
