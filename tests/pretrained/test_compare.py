import pytest
import torch

import jitviz as jv
from benchmarks import models
from tests.cases.ports import gpt2_port, line_of, suspect_lines, weights_of


@pytest.fixture(scope="module")
def gpt2():
    model, ids = models.load("GPT-2"), models.sample("GPT-2")[:, :16]
    with torch.no_grad():
        return jv.trace(model, ids), weights_of(model), ids[0].numpy()


def test_a_faithful_numpy_port_of_gpt2_agrees_throughout(gpt2):
    trace, weights, ids = gpt2
    port = jv.trace(gpt2_port(weights), ids)
    assert trace.first_divergence(port) is None
    frame = trace.compare(port)
    assert frame.agrees.all()
    assert {f"transformer.h.{index}.attn" for index in range(12)} <= set(frame.scope)


@pytest.mark.parametrize(
    ("fault", "options"), [("epsilon", {"eps": 1e-6}), ("scale", {"scale": 768**-0.5})]
)
def test_a_fault_in_a_port_of_gpt2_is_found_in_its_first_block(gpt2, fault, options):
    trace, weights, ids = gpt2
    port = jv.trace(gpt2_port(weights, **options), ids)
    found = trace.first_divergence(port)
    assert found.scope.startswith("transformer.h.0.")
    assert line_of("gpt2", fault) in suspect_lines(port, found.other_suspects)
