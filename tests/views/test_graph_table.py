import msgspec
import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jitviz as jv
from jitviz.views.graph_table import GraphTable
from tests.browser.programs import traced_stack

TRAINING_STEP = traced_stack(2, backward=True)


def test_the_columns_say_what_the_frame_says():
    data, _ = GraphTable(TRAINING_STEP.graph).read()
    links, scope = iter(data["links"]), 0

    for row in TRAINING_STEP.to_frame().itertuples():
        call = data["calls"][data["call"][row.node]]
        scope += data["scope"][row.node]
        reads = [row.node - next(links) for _ in range(len(call["operands"]) + call["after"])]
        assert (call["op"], call["kind"], call["stage"]) == (row.op, row.kind, row.stage)
        assert tuple(dict.fromkeys(reads)) == row.inputs
        assert data["scopeNames"][data["scopeName"][scope]]["path"] == row.scope
        assert data["types"][call["outputs"][0]]["shape"] == row.shape
        if row.kind == "op" and data["stack"][row.node] >= 0:
            assert data["frames"][data["stack"][row.node]]["line"] == row.line


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 40), max_size=6))
def test_changes_add_up_to_the_snapshot(steps):
    table, cursor, parts = GraphTable(TRAINING_STEP.graph), None, []
    for most in [*steps, None]:
        part, cursor = table.read(cursor, most)
        parts.append(part)

    snapshot, _ = table.read()
    assert table.columns and len(snapshot["call"]) == len(TRAINING_STEP.graph)
    for column in table.columns:
        assert [row for part in parts for row in part[column]] == snapshot[column]
    assert snapshot["links"] == GraphTable(TRAINING_STEP.graph).read()[0]["links"]


def test_a_loops_counter_adds_no_calls():
    def program(x):
        for i in range(1, 50):
            x[i] = x[i - 1] * (i / 2)
        return x

    data, _ = GraphTable(jv.trace(program, np.ones(50)).graph).read()

    assert len(data["calls"]) == 4
    assert data["numbers"][-3:] == ["48", "24.5", "49"]


def test_a_weights_transpose_counts_as_the_weight():
    with torch.no_grad():
        trace = jv.trace(torch.nn.Linear(2, 3), torch.ones(1, 2))
    weights = GraphTable(trace.graph).read()[0]["weights"]
    assert sorted(trace.graph.nodes[node].op for node in weights) == [
        "aten.t.default",
        "parameter",
        "parameter",
    ]


def test_many_results_are_grouped():
    trace = jv.trace(lambda x: {"logits": -x, "cache": [x + n for n in range(20)]}, np.ones(2))
    results = dict(GraphTable(trace.graph).read()[0]["results"])
    assert {name: len(values) for name, values in results.items()} == {"logits": 1, "cache": 20}


def test_a_lone_surrogate_in_a_name_can_be_sent():
    def program(x):
        with jv.scope("bad\udc80"):
            return -x

    data, _ = GraphTable(jv.trace(program, np.ones(1)).graph).read()
    assert b"bad?" in msgspec.json.encode(data)
