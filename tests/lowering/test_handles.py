import numpy as np
import pytest
import torch

import jitviz as jv
from jitviz.lowering import Backend, Untranslatable
from jitviz.lowering.interpreter.backend import Interpreted
from jitviz.lowering.module import lowering_of
from jitviz.views.lowered.structure import kernel_graph
from tests.lowering import models
from tests.lowering.models import (
    Lookup,
    Stem,
    assert_handles_add_up,
    error_of,
    handles_of,
    kernel_of,
    line_of,
    randn,
)


def test_a_fused_convolution_norm_and_relu_has_all_their_handles(conv_low):
    (conv,) = handles_of(conv_low, scope="stems.1.conv")
    kernel = kernel_of(conv_low, conv)
    frame = conv_low.debug_info.to_frame().set_index("handle").loc[list(kernel.handles)]
    assert kernel.op_type == "FusedConv"
    assert frame.op.str.split(".").str[1].tolist() == ["convolution", "native_batch_norm", "relu"]
    lines = [line_of(Stem, text) for text in ("self.conv(x)", "self.norm(x)", "x.relu()")]
    assert frame.line.tolist() == lines
    assert set(frame.file) == {models.__file__}


def test_a_decomposed_op_is_in_each_of_its_kernels():
    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    x = randn(1, 2, 4, 8)
    low = jv.lower(jv.trace(attend, x))
    (handle,) = handles_of(low, op="scaled_dot_product")
    assert len(low.kernels()) > 2
    assert set(low.kernels().handles) == {(handle,)}
    assert low.compare(x).handle.tolist() == [handle]


def test_handles_are_node_ids_in_every_lowering(conv_trace, conv_low, conv_int8):
    expected = conv_trace.to_frame()
    for low in (conv_low, conv_int8, jv.lower(conv_trace, "interpreter")):
        frame = low.debug_info.to_frame()
        assert frame.handle.tolist() == frame.node.tolist() == expected.node.tolist()
        assert frame[["op", "scope", "line"]].equals(expected[["op", "scope", "line"]])
        assert_handles_add_up(low)


def test_fates():
    weight = np.ones((3, 3))

    def fn(x):
        np.cos(x)
        return x @ np.exp(weight * np.arange(3))

    frame = jv.lower(jv.trace(fn, np.ones(3))).debug_info.to_frame()
    fates = dict(zip(frame.op, frame.fate, strict=True))
    assert [fates[f"numpy.{op}"] for op in ("cos", "exp", "matmul")] == [
        "removed",
        "folded",
        "kernel",
    ]


def test_methods_have_handles_of_their_own(tagger, tagger_low, ids):
    assert error_of(tagger_low.embed(ids), tagger.embed(ids)) < 1e-6
    assert error_of(tagger_low(ids, scale=2.0), tagger(ids, scale=2.0)) < 1e-6
    assert_handles_add_up(tagger_low)
    frame = tagger_low.debug_info.to_frame()
    assert set(tagger_low["embed"].compare(ids).handle) <= set(
        frame.handle[frame.method == "embed"]
    )
    with pytest.raises(AttributeError, match="forward, embed"):
        tagger_low.decode(ids)


def test_forks_run_in_line():
    def fn(x):
        task = jv.fork(np.tanh, x)
        return np.exp(x) + jv.wait(task)

    x = np.arange(3.0)
    low = jv.lower(jv.trace(fn, x + 1))
    assert error_of(low(x), fn(x)) < 1e-7
    assert_handles_add_up(low)


def test_the_holder_is_empty_until_it_is_set(conv_low):
    info = jv.BackendDebugInfo()
    assert info.get_debug_info_map() is None
    assert info.to_frame().empty
    assert getattr(conv_low, "__backend_debug_info") is conv_low.debug_info
    info.set_debug_info_map(conv_low.debug_info.get_debug_info_map())
    columns = ["handle", "op", "scope", "file", "line"]
    assert info.to_frame()[columns].equals(conv_low.debug_info.to_frame()[columns])


def test_the_map_lists_calls_outermost_first(conv_low):
    entries = conv_low.debug_info.get_debug_info_map()
    source_range, op_name, calls = entries[handles_of(conv_low, scope="stems.0.conv")[0]]
    assert (source_range.text, op_name) == ("x = self.conv(x)", "aten.convolution.default")
    assert [call[2:] for call in calls] == [
        ("Sequential", "stems"),
        ("Stem", "0"),
        ("Conv2d", "conv"),
    ]
    assert entries[handles_of(conv_low, op="mean")[0]].inlined_call_stack is None


@pytest.mark.parametrize("backend", ["onnxruntime", "interpreter"])
def test_an_error_leads_to_its_line_by_itself(tagger, tagger_low, ids, backend):
    low = tagger_low.embed if backend == "onnxruntime" else jv.lower(jv.trace(tagger, ids), backend)
    with pytest.raises(jv.BackendError) as raised:
        low(ids + 50)
    text = str(raised.value)
    assert "hidden_lookup(Lookup) > secret_table(Embedding) > aten.embedding.default" in text
    assert f"line {line_of(Lookup, 'tanh')}, in forward" in text
    assert "self.secret_table(ids).tanh()  <--- HERE" in text
    (handle,) = raised.value.handles
    raised.value.push_debug_handle(0)
    assert raised.value.debug_handles == (handle, 0)


def test_the_kernel_graph_follows_the_data(conv_low):
    graph = kernel_graph(lowering_of(conv_low).table, "forward")
    graph.verify()
    assert [node.op for node in graph] == conv_low.kernels().op_type.tolist()
    assert [node.inputs for node in graph] == [(), *((n,) for n in range(len(graph) - 1))]
    assert graph.nodes[1].scope.path == "stems.1"


class WithoutTanh(Backend):
    name = "without tanh"

    def prepare(self, program, precision, calibration):
        if lacking := [node for node in program.graph if node.op == "numpy.tanh"]:
            raise Untranslatable([(node, "it has no tanh") for node in lacking])
        return lambda keep: Interpreted(program)


def test_a_back_end_of_ones_own():
    x = np.ones(2)
    assert jv.lower(jv.trace(lambda x: x * 3, x), WithoutTanh())(x).tolist() == [3, 3]
    with pytest.raises(jv.LoweringError, match=r"numpy.tanh: it has no tanh.\n.*test_handles.py"):
        jv.lower(jv.trace(lambda x: np.tanh(x), x), WithoutTanh())
