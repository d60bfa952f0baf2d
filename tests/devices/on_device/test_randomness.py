"""Each device has a global generator of its own."""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import jitviz as jv
from tests.compare import assert_same, check_against_eager


def inputs():
    return (torch.randn(4, 16),)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_its_dropout_in_a_replay(reentrant):
    weight = torch.randn(16, 16, requires_grad=True)

    def step(x):
        weight.grad, x = None, x.detach().requires_grad_()
        y = checkpoint(lambda a: functional.dropout(a @ weight), x, use_reentrant=reentrant)
        y.sum().backward()
        return y.detach(), weight.grad.clone(), torch.rand(3)

    check_against_eager(step, inputs)


def test_values_have_the_traced_draws_and_leave_the_generator_alone(device, module):
    def draw(x):
        scalar = torch.tensor(0.0, device="cpu")
        noise = torch.rand(4, 16, device=device.type) + torch.empty_like(x).uniform_() + scalar
        return functional.dropout(x) + noise + torch.rand(16, device="cpu").to(device)

    trace = jv.trace(draw, inputs())
    before = module.get_rng_state(), torch.get_rng_state()
    assert_same(trace.value(trace.graph.outputs[0].node), trace.result)
    assert_same((module.get_rng_state(), torch.get_rng_state()), before)


def test_seeding_saving_and_forking_a_devices_generator_replay(device):
    def draw(x):
        module = getattr(torch, device.type)
        with torch.random.fork_rng(devices=[0], device_type=device.type):
            first = torch.rand_like(x)
        state = module.get_rng_state()
        second = torch.rand_like(x)
        module.manual_seed(7)
        seeded = torch.rand_like(x)
        module.set_rng_state(state)
        return first, second, seeded, torch.rand_like(x)

    check_against_eager(draw, inputs)


@pytest.mark.standin
def test_a_draw_out_of_sight_stops_a_replay_from_another_state(module):
    def draw(x):
        module.generator().set_offset(module.generator().get_offset() + 4)
        return x + torch.rand_like(x)

    trace = check_against_eager(draw, inputs, may_refuse=True)
    with pytest.raises(jv.ReplayError, match="out of the trace's sight"):
        trace(*inputs())


@pytest.mark.standin
def test_a_device_without_an_index_is_the_current_one(module):
    def draw():
        with module.device(1):
            module.manual_seed(3)
            return torch.rand(8, device="standin") + torch.rand(8, device="standin")

    trace = check_against_eager(draw, tuple)
    assert trace.result.device.index == 1
    assert_same(trace.value(trace.graph.outputs[0].node), trace.result)


@pytest.mark.standin
def test_dropout_inside_cudnns_recurrent_kernel_is_not_drawn_again():
    weights = [weight.detach() for weight in torch.nn.GRU(4, 4, 2).parameters()]

    def run(x):
        layout = weights, 4, None, torch.zeros(2, 1, 4), None, 3, 4, 0, 2, False
        return torch.ops.aten._cudnn_rnn(x, *layout, 0.5, True, False, [], torch.zeros(8))[0]

    x = torch.randn(3, 1, 4)
    trace, kept = jv.trace(run, x), jv.trace(run, x, keep="*")
    with pytest.raises(jv.ReplayError, match="random numbers that it drew were not kept"):
        trace.value(trace.graph.outputs[0].node)
    assert_same(kept.value(kept.graph.outputs[0].node)[0], kept.result)
    with pytest.raises(jv.LoweringError, match="draws random numbers"):
        jv.lower(trace)
