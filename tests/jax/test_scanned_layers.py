"""How a scan over layers is drawn."""

from xml.etree import ElementTree

import flax.linen as nn
import jax
import pytest

import jitviz as jv
from jitviz.views import feed_of
from tests.jax.support import numbers


def texts_of(trace):
    return " | ".join(ElementTree.fromstring(feed_of(trace).picture()).itertext())


def layers(params, x):
    def layer(x, p):
        for name in "abcdefg":
            x = x * p[name]
        return x, None

    return jax.lax.scan(layer, x, params)[0]


@pytest.mark.front_end
def test_stacked_weights_are_drawn_in_their_readers_and_the_rounds_are_known():
    t = jv.trace(layers, (dict(zip("abcdefg", numbers(7, 5, 3), strict=True)), numbers(3)))
    texts = texts_of(t)
    assert "5 rounds" in texts and "5×3" in texts and "next slice" not in texts


def test_nested_scans_count_their_rounds_without_running_again():
    def outer(total, row):
        return jax.lax.scan(lambda total, x: (total * x, None), total, row)[0], None

    t = jv.trace(lambda xs: jax.lax.scan(outer, 1.0, xs)[0], numbers(2, 3))
    assert t.to_frame().query("op == 'jax.mul'").runs.tolist() == [6]


def test_a_flax_module_is_called_from_the_users_line_and_not_from_flaxs_wrapper():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3, use_bias=False, name="up")(x)

    t = jv.trace(Net().apply, ({"params": {"up": {"kernel": numbers(3, 3)}}}, numbers(3)))
    (scope,) = (scope for scope in t.graph.scopes if scope.name == "up")
    assert scope.call_site.site.text.startswith("return nn.Dense")


def test_a_flax_scan_calls_its_slices_by_their_weights():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x * self.param("gain", nn.initializers.ones, (3,)), None

    model = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
    t = jv.trace(model.apply, ({"params": {"gain": numbers(2, 3)}}, numbers(3), None))
    (scan,) = (node for node in t.graph.nodes if node.subgraphs)
    assert scan.subgraphs[0].inputs[-1].label == "variables['params']['gain']"
