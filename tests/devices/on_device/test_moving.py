"""`jv.load(device=...)`, between the CPU and a device that is here."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import jitviz as jv
from jitviz.traces import saved_draws
from tests.compare import assert_same


@pytest.fixture
def reloaded(tmp_path):
    def reload(trace, **options):
        trace.save(tmp_path / "t.jvt")
        return jv.load(tmp_path / "t.jvt", **options)

    return reload


def last_value(trace):
    return trace.value(trace.graph.outputs[0].node)


def test_a_file_stays_on_its_device_where_that_is_here(reloaded, device):
    loaded = reloaded(jv.trace(nn.Linear(2, 2), torch.ones(2)))
    assert (loaded.result.device, loaded.notices) == (device, [])


def test_what_was_on_the_host_stays_there_and_memory_is_told_as_it_was(reloaded, device):
    def run(x):
        sizes = (x > 0).sum(1).tolist()
        return (x + torch.arange(3, device=device.type)).cpu() * sizes[0]

    trace = jv.trace(run, torch.ones(2, 3))
    loaded = reloaded(trace, device="cpu")
    assert_same(loaded(torch.ones(2, 3, device="cpu")), trace.result)
    assert str(loaded.memory()) == str(trace.memory())
    assert str(loaded.memory(device.type)) == str(trace.memory(device))
    again = reloaded(loaded)
    assert again.to_frame().clock.equals(trace.to_frame().clock)
    assert again.notices == loaded.notices != []


def noisy(x):
    return functional.dropout(x) + torch.empty_like(x).uniform_() * torch.randn_like(x)


def test_a_file_keeps_what_the_device_drew(reloaded):
    trace = jv.trace(noisy, torch.ones(64))
    loaded = reloaded(trace, device="cpu")
    assert_close(last_value(loaded), trace.result.cpu())
    assert not loaded(torch.ones(64, device="cpu")).equal(trace.result.cpu())


def test_draws_past_the_limit_are_refused_and_never_made_up(reloaded, monkeypatch, device):
    monkeypatch.setattr(saved_draws, "MAX_DRAWN_BYTES", 400)
    loaded = reloaded(jv.trace(noisy, torch.ones(64)), device="cpu")
    with pytest.raises(jv.ReplayError, match=f"only {device} could draw them again"):
        last_value(loaded)


def gradient_through_dropout(x):
    x = x.detach().requires_grad_()
    y = checkpoint(lambda a: functional.dropout(a) * a, x, use_reentrant=True)
    y.sum().backward()
    return y.detach(), x.grad


def test_a_checkpoint_from_a_device_repeats_its_dropout_on_the_cpu(reloaded):
    loaded = reloaded(jv.trace(gradient_through_dropout, torch.ones(64)), device="cpu")
    result, gradient = loaded(torch.ones(64, device="cpu"))
    assert_same(gradient, 2 * result)


def test_a_checkpoint_from_the_cpu_is_refused_on_a_device(reloaded, device):
    with torch.device("cpu"):
        trace = jv.trace(gradient_through_dropout, torch.ones(64))
    with pytest.raises(jv.ReplayError, match="the CPU's random state"):
        reloaded(trace, device=device)(torch.ones(64))


def forks_only_the_hosts(x):
    with torch.random.fork_rng(devices=[]):
        first = torch.rand_like(x)
    return first - torch.rand_like(x)


def seeds_only_the_devices(x):
    torch.get_device_module(x.device).manual_seed(1)
    return x.cpu() + torch.rand(4, device="cpu")


@pytest.mark.parametrize("fn", [forks_only_the_hosts, seeds_only_the_devices])
def test_generators_that_were_set_apart_cannot_become_one(reloaded, fn):
    trace = jv.trace(fn, torch.ones(4))
    loaded = reloaded(trace, device="cpu")
    assert_close(last_value(loaded), trace.result.cpu())
    with pytest.raises(jv.ReplayError, match="share one generator on the CPU"):
        loaded(torch.ones(4, device="cpu"))


def test_generators_that_were_seeded_together_can(reloaded):
    def seeded(x):
        torch.manual_seed(1)
        return torch.rand_like(x).cpu() + torch.rand(4, device="cpu")

    loaded, x = reloaded(jv.trace(seeded, torch.ones(4)), device="cpu"), torch.ones(4, device="cpu")
    assert_same(loaded(x), seeded(x))


def test_a_trace_from_the_cpu_runs_on_a_device(reloaded, device):
    with torch.device("cpu"):
        lstm, x = nn.LSTM(8, 8, bidirectional=True), torch.randn(3, 2, 8)

        def run(x):
            x = x.detach().requires_grad_()
            states = lstm(x)[0][None] + torch.arange(16)
            mixed = functional.scaled_dot_product_attention(states, states.sin(), states.cos())
            return torch.autograd.grad(mixed.square().sum(), x)[0]

        trace = jv.trace(run, torch.randn_like(x))
        expected = run(x)
    loaded = reloaded(trace, device=device.type)
    assert_close(loaded(x.to(device)), expected.to(device), rtol=1e-2, atol=1e-3)
    assert "clock" not in loaded.to_frame()


@pytest.mark.standin
def test_another_device_of_the_same_kind_draws_the_same(reloaded, monkeypatch):
    monkeypatch.setattr(saved_draws, "MAX_DRAWN_BYTES", 0)
    trace = jv.trace(noisy, torch.ones(64))
    assert_same(last_value(reloaded(trace, device="standin:1")), trace.result.to("standin:1"))


def test_a_copy_that_did_not_block_has_arrived_when_it_is_read_again(reloaded):
    class Copies(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            waits.extend([not kwargs.get("non_blocking")] * ("_to_copy" in str(op)))
            return op(*args, **kwargs or {})

    def fetch(x):
        copy = x.to("cpu", non_blocking=True)
        torch.accelerator.synchronize()
        return copy + 1

    waits, x = [], torch.ones(4)
    trace = jv.trace(fetch, x)
    with Copies():
        fetch(x)
        trace(x)
        reloaded(trace, device="cpu")(torch.ones(4, device="cpu"))
    assert waits == [False, True, True]


def test_an_exported_program_moves_both_ways(tmp_path, device):
    with torch.device("cpu"):
        net, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval(), torch.randn(3, 2)
        torch.export.save(torch.export.export(net, (x,)), tmp_path / "net.pt2")
        loaded = jv.load(tmp_path / "net.pt2", trust=True, device=device)
    assert_close(last_value(loaded), net(x).to(device))
