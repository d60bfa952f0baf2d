import numpy as np
import pytest
from hypothesis import given, settings

import jitviz as jv
from jitviz.ir.tree import tree_values
from jitviz.runtime.interpreter import Interpreter
from jitviz.transforms import expand, remove_writes
from jitviz.transforms.expansions import EXPANSIONS
from tests.transforms.idioms import EVERYWHERE, function_of, inputs, programs_with_writes


def evaluated(functional, graph, arrays):
    """The arrays are read-only, so a write that was left in raises."""
    functional.graph.verify()
    assert not functional.problems
    assert not any(node.writes for node in functional.graph)
    given = {node.outputs[0]: x for node, x in zip(functional.graph.inputs, arrays, strict=True)}
    for array in arrays:
        array.flags.writeable = False
    found = Interpreter(functional.graph).run(given)
    return [found[functional.final[value]] for _, value in tree_values(graph.result)]


def leaves(result):
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in leaves(item)]
    return [result]


def squares(seed):
    return tuple(array.copy() for array in np.random.default_rng(seed).normal(size=(2, 4, 4)))


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None)
@given(programs_with_writes())
def test_any_mix_of_views_and_writes_gives_what_eager_gives(program):
    function = function_of(program, "a, b")
    graph = jv.trace(function, squares(0)).graph

    found = evaluated(remove_writes(graph), graph, squares(1))

    for actual, expected in zip(found, function(*squares(1)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("idiom", [idiom for idiom in EVERYWHERE if "b > 0]" not in idiom])
def test_expansions_give_what_eager_gives(idiom):
    function = function_of(idiom)
    graph = jv.trace(function, inputs()).graph

    functional = expand(remove_writes(graph), EXPANSIONS, skips=lambda node: False)

    found = evaluated(functional, graph, inputs(1))
    for actual, expected in zip(found, leaves(function(*inputs(1))), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12, strict=True)


def test_each_node_leads_back_to_its_source():
    graph = jv.trace(function_of("w = a[1:]; w += 1; a.sum()", "a, b"), squares(0)).graph
    functional = remove_writes(graph)
    assert [
        (node.op, graph.nodes[at].op)
        for node, at in zip(functional.graph, functional.origins, strict=True)
    ][2:] == [
        ("numpy.getitem", "numpy.getitem"),
        ("numpy.add", "numpy.add"),
        ("pure.setitem", "numpy.add"),
        ("numpy.sum", "numpy.sum"),
    ]
    assert [node.site.line for node in functional.graph.nodes[2:]] == [2, 3, 3, 4]


def test_a_write_through_reinterpreted_memory_is_a_problem():
    graph = jv.trace(function_of("a.view(np.int64)[0] = 0; a", "a, b"), squares(0)).graph
    assert "numpy.ndarray.view" in remove_writes(graph).problems[0][1]


def test_a_write_to_overlapping_inputs_is_a_problem():
    x = np.arange(5.0)
    graph = jv.trace(function_of("a += 1; b * 2", "a, b"), (x[1:], x[:-1])).graph
    assert "shares memory" in remove_writes(graph).problems[0][1]
