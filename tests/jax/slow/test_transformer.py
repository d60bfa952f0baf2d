"""A Flax transformer, its training step and its port."""

import jax
import numpy as np
import pytest

import jitviz as jv
from jitviz.capture.cell import CellTracing
from jitviz.views.hosts.subscription import Subscription
from jitviz.views.trace.feed import TraceFeed
from tests.jax.slow import models
from tests.jax.support import assert_alike, numbers, scopes

APPLY = jax.jit(models.MODEL.apply)


@pytest.fixture(scope="module")
def forward():
    return jv.trace(APPLY, models.sample())


def test_the_model_has_flaxs_own_results_and_values(forward):
    variables, ids = models.sample()
    assert_alike(forward.result, APPLY(variables, ids), tolerance=0)
    assert_alike(forward(*models.sample(1)), APPLY(*models.sample(1)), 1e-4)
    _, kept = models.MODEL.apply(variables, ids, capture_intermediates=True)
    (want,) = kept["intermediates"]["Block_1"]["attention"]["__call__"]
    assert_alike(forward.value("Block_1.attention"), want, 1e-4)
    weights = np.asarray(forward.attention("Block_0.attention"))
    assert weights.shape == (3, 2, 6, 6) and not np.triu(weights, 1).any()
    assert forward.first_nonfinite() is None
    flops = forward.to_frame().query("scope == 'head' and op == 'jax.dot_general'").flops.item()
    assert flops == 2 * 3 * 6 * 16 * 20


def test_the_training_step_has_jaxs_own_results():
    variables, ids = models.sample()
    arguments = variables, models.OPTIMISER.init(variables), ids
    t = jv.trace(models.train_step, arguments)
    want = models.train_step(*arguments)
    assert_alike(t.result, want, tolerance=0)
    assert "state[0].mu['params']['head']['bias']" in {node.label for node in t.graph.inputs}
    assert {"loss_of.Transformer.Block_1.up", "apply_updates"} <= {*scopes(t)}
    backward = t.to_frame().query("stage == 1 and op == 'jax.dot_general'")
    assert backward.forward.notna().all() and "loss_of.Transformer.head" in {*backward.scope}


def test_a_fault_in_a_port_to_pytorch_is_found(forward):
    import torch

    variables, ids = models.sample()
    right, wrong = (
        jv.trace(models.port(variables, approximate), torch.tensor(np.asarray(ids)))
        for approximate in ("tanh", "none")
    )
    assert forward.first_divergence(right, rtol=1e-5) is None
    found = forward.first_divergence(wrong, rtol=1e-5)
    assert (found.scope, found.other_op) == ("Block_0.gelu", "aten.gelu.default")


def test_a_live_view_starts_again_with_the_loops_in_place():
    source = "y = jax.lax.map(lambda row: row * 2, x)"
    namespace, sent = {"jax": jax, "x": numbers(3)}, []
    tracing = CellTracing(source, namespace)
    subscription = Subscription(TraceFeed(tracing.trace))
    with tracing:
        exec(source, namespace)
        subscription.poll(lambda *update: sent.append(update))
    while subscription.poll(lambda *update: sent.append(update)):
        pass
    data, is_snapshot = sent[-1]
    assert is_snapshot and not data["run"]["running"]
    assert [flow["role"] for _, flow in data["graph"]["flows"]] == ["loop"]
