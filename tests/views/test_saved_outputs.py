"""Which `detach` nodes count as a part of the op whose output autograd keeps with them."""

import gzip
import json
from base64 import b64decode
from pathlib import Path

import pytest
import quickjs
import torch

import jitviz as jv
from jitviz.analysis.saved_outputs import saved_outputs
from jitviz.views.graph_table import GraphTable
from jitviz.views.stored import front_end
from tests.views.pictures import Picture

SAMPLES = Path(__file__).parent / "data"


def own_detaches(x):
    h = torch.relu(x)
    h.detach()
    scale = h.sum().detach()
    return (torch.sigmoid(h) / scale).detach()


@pytest.mark.parametrize("step", [1, 2, 3, None])
def test_only_autograds_own_count_however_the_graph_is_read(step):
    graph = jv.trace(own_detaches, torch.ones(2, requires_grad=True)).graph
    savers = [node.id + 1 for node in graph if node.op.startswith(("aten.relu", "aten.sigmoid"))]
    table = GraphTable(graph)
    while len(table) < len(graph):
        data, _ = table.read(most=step)

    assert [graph.nodes[node].op for node in savers] == ["aten.detach.default"] * 2
    assert data["saved"] == sorted(saved_outputs(graph)) == savers


def test_a_read_by_the_backward_pass_changes_nothing():
    graph = jv.trace(torch.tanh, torch.ones(2), backward=True).graph
    (tanh,) = (node.id for node in graph if node.op == "aten.tanh.default")

    assert GraphTable(graph).read()[0]["saved"] == sorted(saved_outputs(graph)) == [tanh + 1]


@pytest.mark.front_end
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_view_has_a_box_only_for_the_users_detach(version):
    stored = json.loads((SAMPLES / f"stored-{version}-autograd.json").read_text())
    graph = json.loads(gzip.decompress(b64decode(stored["data"])))["graph"]
    request = {"graph": graph, "look": {"layers": False, "plumbing": True}, "open": []}
    engine = quickjs.Context()
    engine.eval(front_end("picture.js"))

    texts = Picture(json.loads(engine.get("draw")(json.dumps(request))).encode()).texts

    assert (stored["version"], "saved" in graph) == (version, version == 2)
    ops = [text for text in texts if text in ("relu", "sum", "detach", "sigmoid")]
    assert ops == ["relu", "sum", "detach", "sigmoid"]
