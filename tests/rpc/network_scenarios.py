"""Run by cluster/test_network.py, inside a network namespace."""

import time
from contextlib import ExitStack, contextmanager

import dask.config
import distributed
import numpy as np
import pytest

import jitviz as jv
from jitviz.rpc import ScriptCall
from tests.rpc.models import PATIENCE, wait_until
from tests.rpc.network import ADDRESSES, SCHEDULER, Network

ADD = ScriptCall.builtin("numpy.add", [1, 2])
TABLE = np.random.default_rng(0).normal(size=(50, 4))


def lookup(ids):
    return np.tanh(np.take(TABLE, ids, axis=0))


def ids(number):
    return np.array([number % 50, 7])


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("hosts")) as network:
        network.scheduler = network.start("scheduler")
        network.start("worker1")
        network.start("worker2")
        with client_of(network) as client:
            client.wait_for_workers(2, PATIENCE)
        yield network


def client_of(network):
    options = {"security": network.security, "timeout": PATIENCE, "set_as_default": False}
    return distributed.Client(SCHEDULER, **options)


@contextmanager
def connected(network, timeout=PATIENCE):
    with client_of(network) as client, jv.rpc.connect(client, timeout=timeout) as cluster:
        yield cluster


def held(cluster, title):
    """How many workers hold a module of this name."""
    plugins = cluster.client.run(lambda dask_worker: list(dask_worker.plugins))
    return sum(title in name for names in plugins.values() for name in names)


def answers(cluster):
    try:
        return cluster.submit(ADD).result(PATIENCE) == 3
    except jv.rpc.ClusterError:
        return False


def test_other_hosts_compute_over_tls_and_errors_lead_to_the_line(network):
    with connected(network) as cluster:
        remote = cluster.deploy(jv.trace(lookup, ids(0)))
        samples = [ids(number) for number in range(200)]
        np.testing.assert_array_equal(remote.map(samples), [lookup(x) for x in samples])
        hosts = {worker.rpartition(":")[0] for worker in cluster.calls().worker}
        assert hosts == {f"tls://{ADDRESSES[host]}" for host in ("worker1", "worker2")}
        with pytest.raises(jv.BackendError, match=r"np\.take\(TABLE, ids"):
            remote(np.array([0, 99]))


def configured(network, authority):
    cert, key = str(network.folder / "cert.pem"), str(network.folder / "key.pem")
    settings = {"ca-file": str(authority), "client.cert": cert, "client.key": key}
    return dask.config.set({f"distributed.comm.tls.{name}": settings[name] for name in settings})


def test_an_address_takes_its_certificates_from_dasks_configuration(network):
    with configured(network, network.folder / "cert.pem"), jv.rpc.connect(SCHEDULER) as cluster:
        assert answers(cluster)


def test_missing_or_wrong_certificates_are_named(network, tmp_path):
    with pytest.raises(jv.rpc.ClusterError, match="needs certificates"):
        jv.rpc.connect(SCHEDULER)
    with pytest.raises(jv.rpc.ClusterError, match="starts with tls://"):
        jv.rpc.connect(SCHEDULER.replace("tls", "tcp"), timeout=1)
    (other := tmp_path / "other.pem").write_text(distributed.Security.temporary().tls_ca_file)
    with (
        configured(network, other),
        pytest.raises(jv.rpc.ClusterError, match="certificate verify failed"),
    ):
        jv.rpc.connect(SCHEDULER, timeout=5)


def test_a_short_drop_only_delays_calls(network):
    with connected(network) as cluster:
        with network.cut_off("client"):
            waiting = cluster.submit(ADD)
            time.sleep(1)
            assert not waiting.done()
        assert waiting.result(PATIENCE) == 3


def test_after_a_long_drop_calls_fail_and_then_all_works_again(network):
    with connected(network, timeout=2) as cluster:
        kept = cluster.deploy(jv.trace(lookup, ids(0)), "kept")
        dropped = cluster.deploy(jv.trace(np.negative, np.ones(1)), "dropped")
        with network.cut_off("client"):
            with pytest.raises(jv.rpc.ClusterError, match="has not answered for 2 s"):
                kept.map([ids(1)] * 20)
            assert "unreachable" in repr(cluster)
            dropped.close()
            # Long enough for both ends to give up their connections.
            wait_until(lambda: cluster.client.status == "connecting")
            wait_until(lambda: ADDRESSES["client"] not in network.connections_of("scheduler"))
        wait_until(lambda: answers(cluster))
        np.testing.assert_array_equal(kept(ids(3)), lookup(ids(3)))
        wait_until(lambda: held(cluster, "dropped") == 0)


def test_closing_while_the_link_is_down_says_what_stays_behind(network):
    with connected(network, timeout=2) as cluster:
        cluster.deploy(jv.trace(np.negative, np.ones(1)), "stranded")
        with network.cut_off("client"), pytest.warns(UserWarning, match="stranded"):
            cluster.close()


def test_a_worker_whose_link_drops_loses_no_result(network):
    with connected(network) as cluster, ExitStack() as link:
        remote = cluster.deploy(jv.trace(lookup, ids(0)))

        def samples():
            for number in range(200):
                if number == 50:
                    link.enter_context(network.cut_off("worker2"))
                yield ids(number)

        results = remote.map(samples(), progress=False)
        np.testing.assert_array_equal(results, [lookup(ids(number)) for number in range(200)])
        assert list(cluster.calls().state) == ["done"] * 200
        assert len(cluster.client.nthreads()) == 1


def test_a_scheduler_that_was_restarted_is_not_taken_for_the_old_one(network):
    with connected(network) as cluster:
        remote = cluster.deploy(jv.trace(lookup, ids(0)))
        network.scheduler.kill()
        network.scheduler.wait()
        wait_until(lambda: cluster.client.status == "connecting")
        network.start("scheduler")
        wait_until(lambda: cluster.client.status == "running" and "unreachable" in repr(cluster))
        with pytest.raises(jv.rpc.ClusterError, match="was restarted"):
            remote(ids(1))
