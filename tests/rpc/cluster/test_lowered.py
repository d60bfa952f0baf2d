import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import jitviz as jv
from jitviz.rpc import ScriptCall
from jitviz.rpc.cluster import caller_of
from jitviz.rpc.message import unpack_reply
from jitviz.rpc.services import error_of
from jitviz.rpc.worker import serve
from tests.compare import assert_same
from tests.rpc.models import PATIENCE, Tagger, ids


def normalise(x):
    return x / np.sqrt((x * x).mean())


@pytest.fixture(scope="module")
def low():
    return jv.lower(jv.trace_module(Tagger(), {"forward": ids(0), "embed": ids(0)}))


@pytest.fixture(scope="module")
def samples():
    """In fp16 the squares of sample 7 overflow."""
    samples = list(np.random.default_rng(0).normal(size=(12, 8)).astype(np.float32))
    samples[7] *= 1000
    return samples


def test_a_lowered_module_gives_on_workers_what_it_gives_here(cluster, low):
    remote, model = cluster.deploy(low, "lite"), Tagger()
    for number, result in zip(range(20), remote.map(map(ids, range(20))), strict=True):
        np.testing.assert_allclose(result, model.forward(ids(number)), atol=1e-5, strict=True)
    assert_same(remote.embed(ids(12)), model.embed(ids(12)))
    call = ScriptCall.function("lite.embed", [ids(3)])
    assert_same(cluster.submit(call).result(PATIENCE), model.embed(ids(3)))
    with pytest.raises(jv.ReplayError, match="shape"):
        remote(np.arange(4))


@pytest.mark.front_end
def test_a_workers_failure_is_symbolicated_here(low):
    with jv.rpc.connect(workers=1, threads=2, timeout=PATIENCE) as cluster:
        with pytest.raises(jv.BackendError, match=r"self\.table\[ids\]  <--- HERE") as raised:
            cluster.deploy(low)(ids(1) + 50)
        loaded = cluster.client.run(lambda: list(sys.modules)).popitem()[1]
        assert not {"torch", "jitviz.lowering", "jitviz.capture"} & set(loaded)
        [failed] = jv.show(cluster)._feed.read()[0]["calls"]
    table = low.debug_info.to_frame().set_index("handle")
    assert "numpy.getitem" in set(table.op[list(raised.value.handles)])
    assert failed["blame"][0]["function"] == "embed"


def test_a_guard_that_fails_on_a_worker_names_its_line(cluster):
    def shrink(x):
        return x / 2 if x.sum() > 1 else x

    remote = cluster.deploy(jv.lower(jv.trace(shrink, np.ones(2, np.float32))))
    with pytest.raises(jv.ReplayError, match=r"(?s)guard fails.*x\.sum\(\) > 1"):
        remote(np.zeros(2, np.float32))


def test_a_failure_carries_its_handles_beside_its_text(cluster, low):
    with pytest.raises(jv.BackendError) as here:
        low(ids(1) + 50)
    remote = cluster.deploy(low, "failing")
    call = ScriptCall.function(remote.qualified_name, [ids(1) + 50]).to_message()
    name = caller_of(cluster).dispatcher.name
    failure = unpack_reply(cluster.client.submit(serve, call, name, -1).result(PATIENCE)).failure
    assert failure.handles == here.value.handles != ()
    assert "debug handles" not in failure.text
    with pytest.raises(jv.BackendError) as there:
        remote(ids(1) + 50)
    assert str(there.value) == str(here.value)


def test_a_reply_of_version_1_keeps_its_handles_in_its_text():
    failure = unpack_reply(
        (Path(__file__).parents[1] / "samples/reply-v1.bin").read_bytes()
    ).failure
    assert failure.handles == ()
    assert str(error_of(failure)) == "failed\n[jitviz module 0123456789abcdef, debug handles 7 8]"


def test_a_guard_that_fails_in_a_comparison_on_a_worker_names_its_line(cluster):
    def shrink(x):
        return x / 2 if x.sum() > 1 else x

    low = jv.lower(jv.trace(shrink, np.ones(2, np.float32)))
    with pytest.raises(jv.ReplayError, match=r"(?s)guard fails.*x\.sum\(\) > 1") as raised:
        low.compare_many([np.zeros(2, np.float32)], cluster=cluster)
    assert "x.sum() > 1" in jv.symbolicate(str(raised.value), low.debug_info)


def test_a_lowered_torch_module_takes_and_gives_tensors(cluster):
    net, batches = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), list(torch.randn(3, 2, 4))
    low = jv.lower(jv.trace(net, batches[0]))
    with torch.no_grad():
        torch.testing.assert_close(cluster.deploy(low).map(batches), list(map(net, batches)))
    assert low.compare_many(batches, cluster=cluster).error.max() < 1e-5


def test_compare_many_finds_the_same_sample_as_here(cluster, samples):
    low = jv.lower(jv.trace(normalise, samples[0]), precision="fp16")
    worst = low.compare_many(iter(samples), cluster=cluster)
    pd.testing.assert_frame_equal(worst, low.compare_many(samples))
    assert worst.set_index("op").loc["numpy.multiply", "sample"] == 7


def test_fit_precision_on_a_cluster(cluster, samples):
    low = jv.lower(jv.trace(normalise, samples[0]), precision="fp16")
    before = len(cluster.calls())
    fitted = low.fit_precision(samples, cluster=cluster)
    assert fitted.keep_fp32 == low.fit_precision(samples).keep_fp32
    assert cluster.calls()["sample"].iloc[before + len(samples)] == 7  # the worst goes first
    np.testing.assert_allclose(fitted(samples[7]), normalise(samples[7]), rtol=1e-2)


def test_a_metric_stays_here_while_workers_run_the_trials(cluster, samples):
    low, seen = jv.lower(jv.trace(normalise, samples[0]), precision="fp16"), []

    def changed_signs(got, want):
        seen.append(got)
        return (np.sign(got) != np.sign(want)).sum()

    before = len(cluster.calls())
    fitted = low.fit_precision(samples, 0, metric=changed_signs, cluster=cluster)
    assert len(cluster.calls()) - before >= len(seen) > len(samples)
    assert fitted.keep_fp32 == low.fit_precision(samples, 0, metric=changed_signs).keep_fp32 != ()
    assert changed_signs(fitted(samples[7]), normalise(samples[7])) == 0


def test_a_sample_that_fails_on_a_worker_leads_to_its_line(cluster, low):
    with pytest.raises(jv.JitvizError, match=r"self\.table\[ids\]") as raised:
        low.compare_many([ids(1), ids(1) + 50], cluster=cluster)
    assert "It was sample 1." in raised.value.__notes__


def test_a_sample_that_a_comparison_refuses_is_a_failed_call(cluster, low):
    with pytest.raises(jv.ReplayError, match="It was sample 1"):
        low.compare_many([ids(1), np.arange(9)], cluster=cluster)
    assert cluster.calls().iloc[-1][["state", "sample"]].tolist() == ["failed", 1]


def test_forks_are_lowered_in_line():
    x = np.ones(3, np.float32)
    low = jv.lower(jv.trace(lambda x: jv.wait(jv.fork(np.sin, x)) + x, x))
    np.testing.assert_allclose(low(x * 2), np.sin(x * 2) + 2, rtol=1e-5)
