"""NumPy graphs as ONNX models, run by ONNX Runtime and compared with eager."""

import subprocess
import sys

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitviz as jv
from jitviz.ir import Kind
from jitviz.ir.tree import tree_values
from jitviz.lowering.core.backend import Untranslatable
from jitviz.lowering.ort.from_numpy.translator import translate
from tests.cases import numerical
from tests.transforms.idioms import (
    EVERYWHERE,
    WITHOUT_GRADIENTS,
    function_of,
    inputs,
    programs_with_writes,
)
from tests.transforms.test_remove_writes import leaves, squares

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def without_guards(graph):
    """Lowering checks guards by itself. An op with no outputs is passed over."""
    for node in graph.nodes:
        if node.kind is Kind.GUARD:
            node.kind = Kind.OP
    return graph


def check(function, traced, fresh, tolerance):
    graph = without_guards(jv.trace(function, traced).graph)
    model = onnx_ir.to_proto(translate(graph).model)
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    feeds = {entry.name: array for entry, array in zip(model.graph.input, fresh, strict=True)}
    found = dict(zip(graph.outputs, session.run(None, feeds), strict=True))

    results = [found[value] for _, value in tree_values(graph.result)]
    assert results
    for at, (actual, expected) in enumerate(zip(results, leaves(function(*fresh)), strict=True)):
        np.testing.assert_allclose(
            actual, expected, tolerance, tolerance, strict=True, err_msg=f"result {at}"
        )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-6)])
@pytest.mark.parametrize("idiom", EVERYWHERE + WITHOUT_GRADIENTS)
def test_idioms_give_what_eager_gives(idiom, dtype, tolerance):
    check(function_of(idiom), inputs(0, dtype), inputs(1, dtype), tolerance)


@pytest.mark.parametrize(
    "name",
    [
        "wave",
        "lu",
        "cholesky",
        "conjugate_gradient",
        "n_body",
        "mandelbrot",
        "transformer",
        "convolution",
    ],
)
def test_numerical_code_gives_what_eager_gives(name):
    program = getattr(numerical, name)
    np.random.seed(0)
    check(program, numerical.NUMERICAL[program](), numerical.NUMERICAL[program](), 1e-9)


@pytest.mark.slow
@settings(max_examples=80, derandomize=True, deadline=None)
@given(programs_with_writes())
def test_any_mix_of_views_and_writes_gives_what_eager_gives(program):
    check(function_of(program, "a, b"), squares(0), squares(1), 1e-9)


DTYPES = st.sampled_from(["bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"])
OPERATORS = ["+", "*", "/", "//", "%", "<", "==", ">=", "!="]


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    DTYPES, DTYPES, st.sampled_from(OPERATORS), st.sampled_from(["b", "b[0]", "3", "2.5", "True"])
)
def test_dtypes_are_promoted_as_numpy_promotes_them(left, right, operator, operand):
    a, b = (
        np.array([-100, -3, 0, 1, 7, 120]).astype(left),
        np.array([3, -2, 5, 0, 7, 9]).astype(right),
    )
    function = function_of(f"a {operator} {operand}, np.where(a, a, {operand}), a.sum()", "a, b")
    check(function, (a, b), (a[::-1].copy(), b), 1e-6)


ITEMS = st.sampled_from(
    [
        "0",
        "-1",
        ":",
        "1:",
        "::-1",
        "::2",
        "2:0:-1",
        "3:",
        "None",
        "i",
        "i[0]",
        "i[:, None]",
        "[1, 0]",
    ]
)


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(ITEMS, min_size=1, max_size=4), st.none() | st.integers(0, 3))
def test_any_index_reads_and_writes_as_numpys(items, ellipsis):
    if ellipsis is not None:
        items.insert(ellipsis, "...")
    index = ", ".join(items)
    function = function_of(f"y = x[{index}] * 2; x[{index}] = y; x, y", "x, i")
    x = np.arange(3.0 * 4 * 5 * 3).reshape(3, 4, 5, 3)
    check(function, (x.copy(), np.array([0, 1])), (x + 1, np.array([-1, 1])), 0)


def test_every_untranslatable_op_is_listed():
    function = function_of(
        "x = la.pinv(m) + 1; y = np.fft.fft(v); x, y, np.sort(a[a > 0]), np.unique(i)"
    )
    with pytest.raises(Untranslatable) as caught:
        translate(without_guards(jv.trace(function, inputs()).graph))
    ops = [node.op for node, _ in caught.value.reasons]
    assert ops == ["numpy.linalg.pinv", "numpy.fft.fft", "numpy.sort", "numpy.unique"]


@pytest.mark.parametrize("name", ["jacobi", "floyd_warshall", "k_means", "mandelbrot"])
def test_a_lowered_program_has_eagers_results_and_effects(name):
    program = getattr(numerical, name)
    np.random.seed(0)
    lowered = jv.lower(jv.trace(program, numerical.NUMERICAL[program]()))
    given = numerical.NUMERICAL[program]()
    eager = tuple(array.copy() for array in given)

    actual, expected = lowered(*given), program(*eager)

    for left, right in zip((*given, actual), (*eager, expected), strict=True):
        for part, eager_part in zip(leaves(left), leaves(right), strict=True):
            assert part == pytest.approx(eager_part)


@pytest.mark.slow
def test_pytorch_is_not_imported():
    code = (
        "import sys, numpy, jitviz, jitviz.lowering.ort.from_numpy.translator as route;"
        "route.translate(jitviz.trace(numpy.tanh, numpy.ones(2)).graph);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
