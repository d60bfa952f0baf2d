"""The stand-in's clock moves a microsecond for each element that a kernel gives."""

import pytest
import torch

import jitviz as jv
from jitviz.views.trace.feed import TraceFeed


def work(x):
    return (x @ x).t().sum(0).cpu().cos()


def clocks(trace):
    return trace.to_frame().query("kind == 'op'").clock.tolist()


def test_the_frame_and_the_view_say_what_each_time_measures(tmp_path):
    x = torch.ones(8, 8)
    for trace, clock in (
        (jv.trace(work, x), "launch"),
        (jv.trace(work, x, device_time=True), "device"),
    ):
        trace.save(tmp_path / "t.jvt")
        loaded = jv.load(tmp_path / "t.jvt", device="cpu")
        assert loaded.to_frame().time_us.equals(trace.to_frame().time_us)
        for shown in (trace, loaded, trace.patched({0: x * 2})):
            assert clocks(shown) == [clock] * 4 + ["host"]
            assert TraceFeed(shown).read()[0]["run"]["clock"] == clock


def test_a_run_on_the_cpu_has_one_clock_and_no_label():
    trace = jv.trace(work, torch.ones(8, 8, device="cpu"), device_time=True)
    assert "clock" not in trace.to_frame()
    assert "clock" not in TraceFeed(trace).read()[0]["run"]


@pytest.mark.standin
def test_device_times_are_the_devices_own_in_both_passes():
    frame = jv.trace(work, torch.ones(8, 8), device_time=True, backward=True).to_frame()
    assert frame.time_us[1:5].tolist() == [64, 0, 8, 8]
    assert set(frame.query("stage == 1 and op == 'aten.mm.default'").time_us) == {64}


@pytest.mark.standin
@pytest.mark.parametrize("options", [{}, {"device_time": True}, {"stats": True}])
def test_nothing_waits_for_the_device_until_the_trace_ends(options, module):
    net, x = torch.nn.Linear(3, 3), torch.ones(3)
    before = module.wait_count()
    with jv.tracing(**options) as trace:
        for _ in range(1100 if "device_time" in options else 3):  # more events than are held
            x = net(x).tanh()
        waits = module.wait_count() - before
    assert waits == 0
    if "device_time" in options:
        assert set(trace.to_frame().query("op == 'aten.tanh.default'").time_us) == {3}


@pytest.mark.standin
def test_a_live_view_gets_the_devices_times_at_the_end():
    x = torch.ones(8, 8)
    with jv.tracing(device_time=True) as trace:
        x @ x
        feed = TraceFeed(trace)
        early, cursor = feed.read()
    late = feed.read(cursor)[0]["run"]
    assert (early["run"]["clock"], late["clock"], late["times"]) == ("launch", "device", [0, 640])


def test_a_device_without_events_keeps_its_launch_times_and_says_so(monkeypatch):
    def no_events(**options):
        raise RuntimeError("Backend doesn't support events.")

    monkeypatch.setattr(torch, "Event", no_events)
    trace = jv.trace(work, torch.ones(8, 8), device_time=True)
    assert clocks(trace)[0] == "launch"
    assert "doesn't support events" in trace.notices[0]
