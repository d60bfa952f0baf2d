"""The graph builder, and that the tests verify what each pass builds with it."""

import numpy as np
import pytest
import torch

import jitviz as jv
from jitviz.ir import INPUT, GraphBuilder, Kind, Value
from jitviz.ir.passes import copy_subset, needed_nodes
from jitviz.runtime.interpreter import Interpreter
from jitviz.transforms import expand, remove_writes
from jitviz.transforms.expansions import EXPANSIONS
from jitviz.trie.lazy.queue import QUEUE

X = np.arange(4.0)


def program(x):
    y = np.sin(x)
    np.cos(x)
    head = y[:2]
    y += 1
    return np.var(head)


def test_a_copy_without_dead_code_computes_the_same_and_leads_back():
    graph = jv.trace(program, X).graph
    builder = copy_subset(graph, [], needed_nodes(graph, graph.outputs), graph.outputs)
    copy = builder.graph
    assert len(copy) == len(graph) - 1
    for node, origin in zip(copy, builder.origins, strict=True):
        old = graph.nodes[origin]
        assert (node.op, node.scope, node.stack) == (old.op, old.scope, old.stack)
        assert tuple(builder.origins[writer] for writer in node.after) == old.after
    assert Interpreter(copy).run({copy.inputs[0].outputs[0]: X})[copy.outputs[0]] == program(X)


def test_a_reader_of_a_view_gets_an_edge_from_the_write():
    builder, kind = GraphBuilder("f"), jv.trace(program, X).graph.inputs[0].outputs[0].type
    x = builder.leaf(INPUT, kind, "x")
    (view,) = builder.add("numpy.flip", (x,), types=[kind], views=[x]).outputs
    write = builder.add("numpy.setitem", (x, 0, 1), types=[kind], views=[x], writes=(x,))
    assert builder.add("numpy.exp", (view,), types=[kind]).after == (write.id,)
    assert builder.add("numpy.exp", write.outputs, types=[kind]).after == ()


def expanding(_):
    functional = remove_writes(jv.trace(program, X).graph)
    return lambda: expand(functional, EXPANSIONS, skips=lambda node: False)


def importing_onnx(folder):
    jv.lower(jv.trace(np.exp, X)).to_onnx(folder / "exp.onnx")
    return lambda: jv.load(folder / "exp.onnx")


def offloading():
    jv.lazy.set_backend("onnxruntime")
    try:
        np.asarray(np.tanh(jv.lazy.array(X) * 0.123))
    finally:
        QUEUE.__init__()  # the failure has left the step pending


PASSES = {
    "remove writes": lambda _: lambda: remove_writes(jv.trace(program, X).graph),
    "expand": expanding,
    "freeze": lambda _: lambda: jv.lower(jv.trace(program, X), "interpreter"),
    "offload": lambda _: offloading,
    "import ONNX": importing_onnx,
    "import an exported program": lambda _: (
        lambda: jv.load(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)))
    ),
}


@pytest.mark.parametrize("name", PASSES)
def test_a_broken_pass_fails_the_test_that_runs_it(name, monkeypatch, tmp_path):
    run, append = PASSES[name](tmp_path), GraphBuilder._append

    def append_with_a_stray_operand(builder, node):
        if node.kind is Kind.OP:
            node.kwargs = {**node.kwargs, "stray": Value(node.id + 1, 0, node.outputs[0].type)}
        return append(builder, node)

    monkeypatch.setattr(GraphBuilder, "_append", append_with_a_stray_operand)
    with pytest.raises(pytest.fail.Exception, match=r"broken graph.*before it is defined"):
        run()
