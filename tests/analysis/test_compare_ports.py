"""Faults planted in ports, other precisions and other files: is each placed where it is?"""

import copy

import numpy as np
import pytest
import torch

import jitviz as jv
from jitviz.traces.trace import comparison_of
from tests.cases import ports
from tests.cases.ports import line_of, suspect_lines, weights_of

NETS = {
    "transformer": (ports.transformer, ports.transformer_port, torch.Tensor.numpy),
    "convnet": (ports.convnet, ports.convnet_port, ports.nhwc),
}
FAULTS = [
    *(("transformer", fault) for fault in ports.TRANSFORMER_FAULTS),
    *(("convnet", fault) for fault in ports.CONVNET_FAULTS),
]


def traced(net, fault=None, seed=0, change=None, **options):
    make, port, convert = NETS[net]
    model, x = make(seed)
    weights = weights_of(model)
    if change:
        change(weights)
    return jv.trace(model, x, **options), jv.trace(port(weights, fault), convert(x), **options)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("net", "fault"), FAULTS)
def test_a_planted_fault_has_its_line_among_a_few_suspects(net, fault, seed):
    model, port = traced(net, fault, seed)
    found, mirrored = model.first_divergence(port), port.first_divergence(model)
    assert found.kind == mirrored.kind == ("shape" if fault == "padding" else "fault")
    assert not found.agrees
    for suspects in (found.other_suspects, mirrored.suspects):
        assert line_of(net, fault) in suspect_lines(port, suspects)
        assert len(suspects) < 20
    scopes = {model.graph.node(node).scope.path for node in found.suspects}
    if net == "transformer":
        assert all(scope.startswith("blocks.1") for scope in scopes)
    else:
        assert scopes <= ({"10", "11"} if fault == "flatten" else {"3", "4", "5"})


@pytest.mark.parametrize("net", NETS)
def test_a_faithful_port_agrees_at_every_layer(net):
    model, port = traced(net)
    assert model.first_divergence(port) is None
    assert port.first_divergence(model) is None
    frame = model.compare(port)
    assert frame.node.is_monotonic_increasing
    layers = {node.id for node in model.graph if node.op.endswith(("norm.default", "relu.default"))}
    assert layers <= set(frame[frame.agrees].node)


@pytest.mark.parametrize("net", NETS)
def test_each_error_is_the_relative_l2_of_the_two_values(net):
    model, port = traced(net, "activation")
    found = comparison_of(model, port)
    for pair in found.pairs[::3]:
        ours, theirs = found.arrays(pair)
        own = port.value(pair.other.node)
        assert np.array_equal(np.sort(theirs, axis=None), np.sort(own, axis=None))
        expected = np.linalg.norm(ours - theirs) / np.linalg.norm(ours)
        assert pair.error == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("amount", [0.01, 3])
@pytest.mark.parametrize(
    ("net", "name"),
    [
        *(("transformer", f"blocks.1.{name}") for name in ("out.weight", "qkv.weight", "up.bias")),
        ("convnet", "3.weight"),
    ],
)
def test_a_ports_other_weight_is_named_as_such(net, name, amount):
    def change(weights):
        noise = np.random.default_rng(0).normal(size=weights[name].shape)
        weights[name] += amount * weights[name].std() * noise

    model, port = traced(net, change=change)
    found = model.first_divergence(port)
    assert found.kind == "weights"
    assert model.graph.node(found.node).label == name
    assert name in found.verdict


def test_other_inputs_are_named_before_other_weights():
    (model, x), (other, y) = ports.convnet(0), ports.convnet(1)
    trace = jv.trace(model, x)
    found = trace.first_divergence(jv.trace(other, y))
    assert (found.kind, found.op) == ("inputs", "input")
    found = trace.first_divergence(jv.trace(other, x))
    assert (found.kind, trace.graph.node(found.node).label) == ("weights", "0.weight")
    port = jv.trace(ports.convnet_port(weights_of(model)), ports.nhwc(y))
    assert trace.first_divergence(port).kind == "inputs"
    assert trace.first_divergence(jv.trace(model, x[:, :, :8])).kind == "inputs"


def test_a_norm_folded_into_its_convolution_is_not_another_weight():
    model, x = ports.convnet()
    folded = copy.deepcopy(model)
    for index in (0, 3, 6):
        folded[index] = torch.nn.utils.fuse_conv_bn_eval(folded[index], folded[index + 1])
        folded[index + 1] = torch.nn.Identity()
    assert jv.trace(model, x).first_divergence(jv.trace(folded, x)) is None
    model[4].eps = 1e-3
    found = jv.trace(model, x).first_divergence(jv.trace(folded, x))
    assert (found.kind, found.scope) == ("fault", "4")


def test_a_port_that_loops_over_the_batch_is_not_blamed_for_its_shapes():
    model, x = ports.convnet()

    def looping(fault):
        port = ports.convnet_port(weights_of(model), fault)
        return jv.trace(lambda x: np.concatenate([port(item[None]) for item in x]), ports.nhwc(x))

    trace, wrong = jv.trace(model, x), looping("activation")
    assert trace.first_divergence(looping(None)) is None
    found = trace.first_divergence(wrong)
    assert found.kind == "fault"
    assert line_of("convnet", "activation") in suspect_lines(wrong, found.other_suspects)


def test_training_steps_part_at_the_update():
    def step(rate):
        model, x = ports.convnet()
        optimiser = torch.optim.SGD(model.train().parameters(), rate)
        return jv.trace(lambda x: (model(x).square().mean().backward(), optimiser.step()), x)

    assert step(0.1).first_divergence(step(0.1)) is None
    assert step(0.1).first_divergence(step(0.2)).op == "aten.add_.Tensor"


def test_the_gradient_of_a_bias_before_a_batch_norm_is_no_alarm():
    (model, x), (other, _) = ports.convnet(), ports.convnet()
    other.to(memory_format=torch.channels_last)
    first, second = (jv.trace(item.train(), x, backward=True) for item in (model, other))
    assert first.first_divergence(second) is None


def test_manual_attention_against_the_fused_op():
    fused = jv.trace(*ports.transformer())
    assert fused.first_divergence(jv.trace(*ports.transformer(fused=False))) is None
    wrong = jv.trace(*ports.transformer(fused=False, scale=1 / 8))
    found = fused.first_divergence(wrong)
    assert "attention" in found.op
    assert found.scope == found.other_scope == "blocks.0"
    assert line_of("manual", "scale") in suspect_lines(wrong, found.other_suspects)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", [ports.transformer, ports.convnet])
def test_a_model_in_half_precision_drifts_by_rounding(make, dtype):
    model, x = make()
    half = copy.deepcopy(model).to(dtype)
    trace, rounded = jv.trace(model, x), jv.trace(half, x.to(dtype) if x.ndim == 4 else x)
    found = trace.first_divergence(rounded)
    assert found.kind == "rounding"
    assert "rounding" in found.verdict
    assert trace.first_divergence(rounded, rtol=0.05) is None


def test_a_fault_stands_out_from_rounding():
    model, x = ports.convnet()
    half = copy.deepcopy(model).bfloat16()
    half[5] = torch.nn.LeakyReLU(0.3)
    found = jv.trace(model, x).first_divergence(jv.trace(half, x.bfloat16()))
    assert (found.kind, found.scope) == ("fault", "5")


def test_autocast_drifts_by_rounding():
    model, ids = ports.transformer()
    mixed = torch.autocast("cpu", torch.bfloat16)(model.forward)
    assert jv.trace(model, ids).first_divergence(jv.trace(mixed, ids)).kind == "rounding"


def test_gradients_agree_across_attention_ops():
    fused = jv.trace(*ports.transformer(), backward=True)
    manual = jv.trace(*ports.transformer(fused=False), backward=True)
    assert fused.first_divergence(manual) is None
    paired = set(fused.compare(manual).node)
    assert {value.node for value in fused.graph.side_results.values()} <= paired


def test_saved_traces_compare_as_live_ones_do(tmp_path):
    traces = traced("transformer", "scale")
    for index, trace in enumerate(traces):
        trace.save(tmp_path / f"{index}.jvt")
    model, port = (jv.load(tmp_path / f"{index}.jvt") for index in (0, 1))
    assert model.first_divergence(port) == traces[0].first_divergence(traces[1])
    traces[0].save(tmp_path / "bare.jvt", weights=False)
    with pytest.raises(jv.ReplayError, match="weights=True"):
        port.compare(jv.load(tmp_path / "bare.jvt"))
