import concurrent.futures
import gc
import itertools
import os
import random
import signal
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv
from jitviz.rpc import ScriptCall, log
from tests.compare import assert_same
from tests.rpc.models import PATIENCE, Tagger, busy, ids, wait_until


@pytest.fixture(scope="module")
def tagger(cluster):
    samples = {"forward": ids(0), "score": jv.Args({"ids": ids(0)}, scale=2.0)}
    return cluster.deploy(jv.trace_module(Tagger(), samples))


def run(cluster, op, *stack):
    return cluster.submit(ScriptCall.builtin(op, stack)).result(PATIENCE)


def deploy(cluster, function, *sample):
    return cluster.deploy(jv.trace(function, sample))


def test_builtin_ops(cluster):
    x, t = np.arange(6.0).reshape(2, 3), torch.arange(3, dtype=torch.bfloat16)
    assert_same(run(cluster, "numpy.sum", x, 1), x.sum(1))
    assert_same(run(cluster, "numpy.linalg.qr", x), tuple(np.linalg.qr(x)))
    assert_same(run(cluster, "aten.add.Tensor", t, t, 2), torch.add(t, t, alpha=2))
    assert_same(run(cluster, "aten.sum.default", t, torch.float64), t.sum(dtype=torch.float64))
    assert_same(run(cluster, "aten.neg_.default", torch.ones(1, requires_grad=True)).item(), -1.0)
    assert_same(run(cluster, "aten.sum.default", t), t.sum())
    last = cluster.calls().iloc[-1]
    assert (last.target, last.state) == ("aten.sum.default", "done")
    assert last.worker in cluster.client.nthreads()
    assert last.time_us > 0


def test_calls_leave_the_users_random_numbers_alone(cluster):
    state = random.getstate()
    run(cluster, "numpy.add", 1, 2)
    assert random.getstate() == state


def test_a_failing_op_names_the_line_that_called_it(cluster):
    with pytest.raises(jv.BackendError, match=r"(?s)numpy.add failed.*broadcast.*cluster.submit"):
        run(cluster, "numpy.add", np.ones(2), np.ones(3))
    assert cluster.calls().state.iloc[-1] == "failed"


def test_deployed_methods_take_and_give_the_users_own_types(cluster, tagger):
    model, batch = Tagger(), {"ids": ids(123)}
    assert_same(tagger(ids(7)), model.forward(ids(7)))
    assert_same(tagger.score(batch, scale=2.0), model.score(batch, scale=2.0))
    with pytest.raises(jv.ReplayError, match="argument scale was"):
        tagger.score(batch, scale=3.0)
    with pytest.raises(AttributeError, match="It has: forward, score"):
        tagger.embed(ids(1))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_method_by_its_qualified_name(cluster, tagger, is_async):
    assert tagger.forward.qualified_name == "Tagger.forward"
    call = ScriptCall.function("Tagger.forward", [ids(5)], is_async)
    assert_same(cluster.submit(call).result(PATIENCE), Tagger().forward(ids(5)))


def test_a_returned_future_gives_the_reply(cluster):
    remote = deploy(cluster, lambda x: jv.fork(np.exp, x), np.zeros(2))
    call = ScriptCall.function(remote.qualified_name, [np.ones(2)], is_async_execution=True)
    assert_same(cluster.submit(call).result(PATIENCE), np.exp(np.ones(2)))


@pytest.mark.parametrize("name", ["os.getcwd", "Tagger.embed", "Tagger.__init__"])
def test_an_unknown_function_fails_when_it_is_run(cluster, tagger, name):
    future = cluster.submit(ScriptCall.function(name, []))
    with pytest.raises(jv.BackendError, match=r"unknown function.*Tagger\.forward"):
        future.result(PATIENCE)


def test_a_torch_module_goes_as_it_is_when_deployed(cluster):
    net, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(3, 4)
    module = jv.trace_module(net, {"forward": x, "0.forward": x})
    with torch.no_grad():
        first, before = cluster.deploy(module), net(x)
        assert cluster.deploy(module).qualified_name == first.qualified_name
        net[0].weight = nn.Parameter(net[0].weight * 2)
        second = cluster.deploy(module)
        torch.testing.assert_close(first(x), before)
        torch.testing.assert_close(second(x), net(x))
        torch.testing.assert_close(second[0](x), net[0](x))
    first.close()
    with pytest.raises(jv.BackendError, match="unknown function"):
        first(x)


def test_a_method_that_changes_its_weights_is_refused(cluster):
    x = torch.randn(3, 4)
    remote = cluster.deploy(jv.trace_module(nn.BatchNorm1d(4), {"forward": x}))
    with pytest.raises(jv.ReplayError, match="drift apart"):
        remote(x)


def test_writes_to_arguments_come_home(cluster):
    def double(x):
        x *= 2
        return x

    x = np.ones(2)
    assert deploy(cluster, double, np.ones(2))(x) is x
    assert_same(x, np.full(2, 2.0))


def test_a_workers_failure_leads_to_the_line_and_the_sample(tagger):
    with pytest.raises(jv.BackendError, match=r"(?s)out of bounds.*self.table\[ids\]") as raised:
        tagger.map([ids(1), ids(2) + 20, ids(3)])
    assert len(raised.value.handles) == 1
    assert "It was sample 1." in raised.value.__notes__


def test_an_endless_iterator_is_read_only_a_little_ahead(cluster, tagger):
    numbers = itertools.count()
    results = tagger.imap(map(ids, numbers))
    assert_same(list(itertools.islice(results, 30)), [Tagger().forward(ids(n)) for n in range(30)])
    results.close()
    assert next(numbers) <= 40
    wait_until(lambda: not cluster.client.futures)


def test_a_streamed_result_is_freed_without_the_collector(tagger):
    gc.disable()
    try:
        results = [weakref.ref(result) for result in tagger.imap(map(ids, range(20)))]
        wait_until(lambda: all(result() is None for result in results))
    finally:
        gc.enable()


def test_map_shows_progress(tagger, capsys, monkeypatch):
    monkeypatch.setattr("jitviz.rpc.stream._PROGRESS_AFTER", 0)
    assert tagger.map([], progress=False) == []
    assert not capsys.readouterr().err
    tagger.map([ids(1)] * 3)
    assert "/3" in capsys.readouterr().err


def test_time_outs_and_cancelling(cluster, tagger):
    with busy(cluster.client):
        with pytest.raises(TimeoutError, match="did not end within"):
            tagger.submit(ids(1), timeout=0.05).result(PATIENCE)
        with pytest.raises(jv.rpc.CallTimeout, match="at sample 0"):
            tagger.map([ids(1)] * 2, timeout=0.05)
        futures = [tagger.submit(ids(number)) for number in range(3)]
        assert futures[0].cancel()
        assert cluster.cancel() == 2
        assert not concurrent.futures.wait(futures, PATIENCE).not_done
        assert list(cluster.calls().state[-6:]) == ["failed"] + ["cancelled"] * 5
        known = cluster.client.run_on_scheduler
        wait_until(lambda: len(known(lambda dask_scheduler: list(dask_scheduler.tasks))) == 2)
    assert_same(tagger(ids(1)), Tagger().forward(ids(1)))


def test_cancelling_a_result_on_its_way_spares_later_calls(cluster, tagger, monkeypatch):
    fetch = cluster.client._gather_remote

    def cancel_first(*args):
        monkeypatch.undo()
        cluster.cancel()
        return fetch(*args)

    monkeypatch.setattr(cluster.client, "_gather_remote", cancel_first)
    with pytest.raises(concurrent.futures.CancelledError):
        tagger.submit(ids(1)).result(PATIENCE)
    assert_same(tagger.submit(ids(2)).result(PATIENCE), Tagger().forward(ids(2)))


def test_only_recent_calls_are_remembered(monkeypatch):
    monkeypatch.setattr(log, "MAX_REMEMBERED_CALLS", 3)
    calls = log.CallLog()
    for _ in range(5):
        calls.add(log.LoggedCall("numpy.add", [], None))
    assert list(calls.to_frame().call) == [2, 3, 4]


def test_a_remote_call_in_a_trace_is_one_node(cluster, tagger):
    def program(x):
        logits = tagger.score({"ids": x + 1}, scale=2.0).logits
        return cluster.submit(ScriptCall.builtin("numpy.exp", [logits])).result() * 2

    traced = jv.trace(program, ids(1))
    traced.graph.verify()
    frame = traced.to_frame()
    assert list(frame.op) == ["input", "numpy.add", "rpc.call", "rpc.call", "numpy.multiply"]
    assert list(frame.label[2:4]) == ["Tagger.score", "numpy.exp"]
    assert_same(traced.result, program(ids(1)))
    assert_same(traced(ids(234)), program(ids(234)))
    assert_same(jv.trace(lambda x: traced(x), ids(1))(ids(234)), program(ids(234)))


def test_a_remote_call_in_a_torch_trace(cluster):
    def program(x):
        return jv.wait(cluster.submit(ScriptCall.builtin("aten.sin.default", [x + 1]))).cos()

    traced = jv.trace(program, torch.ones(2))
    assert list(traced.to_frame().op[1:]) == ["aten.add.Tensor", "rpc.call", "aten.cos.default"]
    torch.testing.assert_close(traced(torch.zeros(2)), torch.ones(2).sin().cos())


def test_a_python_value_from_a_remote_op_is_checked_at_replay(cluster):
    traced = jv.trace(lambda x: x + run(cluster, "numpy.allclose", x, 0), np.zeros(2))
    with pytest.raises(jv.ReplayError, match="gave True when traced"):
        traced(np.ones(2))


def test_a_given_client_is_left_running_and_clean(cluster):
    def plugins():
        return cluster.client.run(lambda dask_worker: sorted(dask_worker.plugins))

    before = plugins()
    with jv.rpc.connect(cluster.client) as guest:
        remote = deploy(guest, np.negative, np.ones(2))
        traced = jv.trace(lambda x: remote(x), np.ones(2))
        assert plugins() != before
    assert plugins() == before
    with pytest.raises(jv.rpc.ClusterError, match="closed"):
        remote(np.ones(2))
    with pytest.raises(jv.ReplayError, match="closed"):
        traced(np.ones(2))


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda cluster: cluster.deploy(Tagger()), "Trace it first"),
        (lambda cluster: cluster.submit("numpy.add"), "takes a jv.rpc.ScriptCall"),
        (lambda cluster: cluster.submit(ScriptCall.function("f", []), timeout="1s"), "seconds"),
        (lambda cluster: jv.rpc.connect(8786), "scheduler's address"),
        (lambda cluster: jv.rpc.connect(workers=0), "from 1 up"),
        (lambda cluster: jv.rpc.connect(cluster.client, workers=2), "without a target"),
    ],
)
def test_wrong_arguments_name_the_mend(cluster, action, cause):
    with pytest.raises(jv.JitvizError, match=cause):
        action(cluster)


def test_cancelling_stops_a_map_whose_calls_have_all_ended(cluster, tagger):
    def slow_loader():
        yield ids(1)
        wait_until(lambda: cluster.calls().state.iloc[-1] == "done")
        cluster.cancel()
        yield ids(2)

    with pytest.raises(concurrent.futures.CancelledError, match="cancelled at sample 0"):
        tagger.map(slow_loader())
    assert len(tagger.map([ids(1), ids(2)])) == 2


@pytest.mark.parametrize("bad", [np.array([1, 2, 999]), np.arange(7)], ids=["fails", "refused"])
def test_a_bad_sample_is_a_failed_call_with_its_index(cluster, tagger, bad):
    before = len(cluster.calls())
    with pytest.raises(jv.JitvizError) as raised:
        tagger.map([ids(1), ids(2), bad])
    calls = cluster.calls().iloc[before:]
    assert list(calls["sample"]) == [0, 1, 2]
    assert (calls.state.iloc[-1], calls.error.iloc[-1]) == ("failed", str(raised.value))


def test_local_workers_outlive_an_interrupt(cluster, tagger):
    workers = cluster.client.run(os.getpid)
    for pid in workers.values():
        os.kill(pid, signal.SIGINT)
    assert len(tagger.map([ids(1), ids(2)])) == 2
    assert cluster.client.run(os.getpid) == workers
