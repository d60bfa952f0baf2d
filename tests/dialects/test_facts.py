"""Which library an op belongs to, and what is known of it."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import jitviz as jv
from jitviz.dialects import library_of_op, op_info


@pytest.fixture(scope="module")
def triple():
    library = torch.library.Library("facts_test", "DEF")
    library.define("triple(Tensor x) -> Tensor")
    library.impl("triple", lambda x: x * 3, "CPU")
    yield torch.ops.facts_test.triple.default
    del library


def run_without_pytorch(code, *arguments):
    script = f"import sys; sys.modules['torch'] = None\nimport jitviz as jv\n{code}"
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("op", "library"),
    [
        *(("aten.mm.default", "torch"), ("prims.add.default", "torch")),
        *(("quantized.linear.default", "torch"), ("higher_order.cond", "torch")),
        *(("numpy.add", "numpy"), ("scipy.special.erf", "numpy"), ("python.bool", "numpy")),
        ("onnx.Add", "onnx"),
    ],
)
def test_an_op_belongs_to_the_library_that_has_its_prefix(op, library):
    assert library_of_op(op) == library


def test_an_unknown_prefix_is_an_error_that_names_it():
    with pytest.raises(jv.ReplayError, match="the prefix 'cupy'"):
        library_of_op("cupy.add")


def test_a_custom_op_is_pytorchs_once_it_has_run_here(triple):
    with pytest.raises(jv.ReplayError, match="'facts_test'"):
        library_of_op("facts_test.other.default")
    trace = jv.trace(lambda x: triple(x) + 1, torch.ones(2))

    assert library_of_op("facts_test.triple.default") == "torch"
    assert trace(torch.full((2,), 2.0)).tolist() == [7, 7]


def test_a_custom_op_is_shown_and_saved_again_without_its_library(triple, tmp_path):
    path = tmp_path / "custom.jvt"
    jv.trace(lambda x: triple(x).softmax(0), torch.ones(2)).save(path)

    printed = run_without_pytorch(
        "trace = jv.load(sys.argv[1]); trace.save(sys.argv[1])\n"
        "print(*jv.load(sys.argv[1]).to_frame().op, trace.to_dot())",
        str(path),
    )

    assert "facts_test.triple.default aten._softmax.default" in printed


def test_facts_need_no_library():
    printed = run_without_pytorch(
        "from jitviz.dialects import op_info\n"
        "print(op_info('aten.addmm.default').category, op_info('aten.randn.default').is_random)"
    )

    assert printed.split() == ["product", "True"]


@pytest.mark.parametrize(
    ("category", "ops"),
    [
        ("product", ["aten.addmm.default", "numpy.matmul", "onnx.Gemm", "other.matmul"]),
        ("attention", ["aten._softmax.default", "scipy.special.softmax", "onnx.Softmax"]),
        ("norm", ["aten._native_batch_norm_legit_no_training.default", "onnx.LayerNormalization"]),
        ("reduction", ["aten.sum.dim_IntList", "numpy.add.reduce", "onnx.ReduceSum"]),
        ("arithmetic", ["aten.add_.Tensor", "numpy.add", "onnx.Add"]),
    ],
)
def test_the_same_work_has_one_category_in_every_library(category, ops):
    assert {op_info(op).category for op in ops} == {category}


def test_every_op_that_pytorch_calls_seeded_is_known_as_random():
    seeded = []
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        base, _, overload = rest.partition(".")
        if namespace == "aten":
            op = getattr(getattr(torch.ops.aten, base), overload or "default")
            seeded += [str(op)] * (torch.Tag.nondeterministic_seeded in op.tags)

    assert len(seeded) > 50
    assert [op for op in seeded if not op_info(op).is_random] == []
    assert not op_info("aten.native_layer_norm.default").is_random


def test_uninitialised_ops_are_those_of_empty_arrays():
    def allocate(x, y):
        return np.empty(2), np.empty_like(x), np.zeros(2), y.new_empty(2), torch.empty(2), y + 1

    graph = jv.trace(allocate, (np.ones(2), torch.ones(2))).graph

    made = [op_info(node.op).is_uninitialised for node in graph.nodes if node.kind == "op"]
    assert made[:6] == [True, True, False, True, True, False]
