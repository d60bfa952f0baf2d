"""Left alone, autograd runs a device's part of a backward pass on a thread of its own."""

import asyncio
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jitviz as jv


def backward_thread():
    threads, x = [], torch.ones(2, requires_grad=True)
    y = x.exp()
    y.register_hook(lambda _: threads.append(threading.get_ident()))
    y.sum().backward()
    return threads[0]


def penalty(net, x):
    (gradient,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    (gradient * gradient).sum().backward()


def reentrant(net, x):
    checkpoint(net, x, use_reentrant=True).sum().backward()


def not_reentrant(net, x):
    checkpoint(net, x, use_reentrant=False).sum().backward()


@pytest.mark.parametrize("step", [penalty, reentrant, not_reentrant])
def test_backward_ops_have_the_scopes_and_lines_that_they_have_on_the_cpu(step, device):
    def products(where):
        with torch.device(where):
            net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid())
            x = torch.randn(3, 4, requires_grad=True)
            step(net, x)  # so that the threads' sequence numbers have drifted apart
            frame = jv.trace(step, (net, x)).to_frame().query("stage == 1")
        frame = frame[frame.op.str.contains("mm|tanh|sigmoid")]
        assert frame.user_line.notna().all()
        return frame[["op", "scope", "user_line"]].values.tolist()

    assert products(device) == products("cpu") != []


def test_a_pass_through_the_cpu_and_a_device_leaves_the_forward_stage_behind():
    here, there = (torch.randn(64, 64, device=at, requires_grad=True) for at in ("cpu", None))

    def step():
        p, q = here, there
        for _ in range(12):
            p, q = (p @ here).tanh(), (q @ there).sigmoid()
        (p.sum() + q.sum().cpu()).backward()
        return torch.ones(2).cos()

    nodes = jv.trace(step).graph.nodes
    assert nodes[-1].stage == 0
    for name in ("tanh", "sigmoid"):
        found = [nodes[node.forward].op for node in nodes if f"{name}_backward" in node.op]
        assert found == [f"aten.{name}.default"] * 12


def test_autograd_has_its_threads_again_after_a_trace_a_watch_and_an_error():
    assert jv.trace(backward_thread).result == threading.get_ident()
    with jv.watch():
        assert backward_thread() == threading.get_ident()
    with pytest.raises(ZeroDivisionError):
        jv.trace(lambda: 1 / 0)
    assert backward_thread() != threading.get_ident()


def test_traces_in_tasks_may_end_in_the_order_that_they_began():
    async def traced(turns):
        with jv.tracing():
            for _ in range(turns):
                await asyncio.sleep(0)
            assert not torch.autograd.is_multithreading_enabled()

    async def both():
        await asyncio.gather(traced(1), traced(3))

    asyncio.run(both())
    assert torch.autograd.is_multithreading_enabled()


def test_code_that_switches_the_threads_back_on_is_told():
    def step():
        with torch.autograd.set_multithreading_enabled(True):
            backward_thread()

    assert "set_multithreading_enabled" in jv.trace(step).notices[0]
