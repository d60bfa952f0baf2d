"""Clusters of their own, since these tests kill their parts."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import distributed
import numpy as np
import psutil
import pytest

import jitviz as jv
from jitviz.rpc import ScriptCall
from tests.compare import assert_same
from tests.rpc.models import PATIENCE, Tagger, ids, wait_until

ADD = ScriptCall.builtin("numpy.add", [1, 2])


@pytest.fixture
def commands(tmp_path):
    """A scheduler from Dask's own command, and a way to start workers likewise."""
    file = tmp_path / "scheduler.json"
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]

    with ExitStack() as cleanup:

        def start(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, *loopback]
            process = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL)
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            return process

        scheduler = start("scheduler", "--port", "0", "--scheduler-file", str(file))
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("\n}"))
        address = json.loads(file.read_text())["address"]
        yield SimpleNamespace(
            address=address,
            scheduler=scheduler,
            start_worker=lambda: start("worker", address, "--nthreads", "1", "--no-nanny"),
        )


def test_a_killed_worker_loses_nothing_and_closing_leaves_no_process():
    def processes():
        # Python keeps one tracker of semaphores for as long as it runs itself.
        children = psutil.Process().children(recursive=True)
        alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
        return {child for child in alive if "resource_tracker" not in " ".join(child.cmdline())}

    model, before, environment = Tagger(), processes(), dict(os.environ)
    with jv.rpc.connect(workers=2, threads=1, timeout=PATIENCE) as cluster:
        client = cluster.client
        everyone = [psutil.Process(), *processes() - before]
        sockets = [item for process in everyone for item in process.net_connections()]
        assert {item.laddr.ip for item in sockets if item.status == "LISTEN"} == {"127.0.0.1"}
        remote = cluster.deploy(jv.trace_module(model, {"forward": ids(0)}))
        victim, pid = client.run(os.getpid).popitem()

        def samples():
            for number in range(1000):
                if number == 200:
                    os.kill(pid, signal.SIGKILL)
                yield ids(number)

        assert_same(remote.map(samples()), [model.forward(ids(n)) for n in range(1000)])
        assert list(cluster.calls().state) == ["done"] * 1000

        wait_until(lambda: len(client.nthreads().keys() - {victim}) == 2)
        wait_until(lambda: remote.map([ids(1)] * 8) and cluster.calls().worker.nunique() == 3)
        held = client.run(lambda dask_worker: list(dask_worker.plugins))
        assert {sum("Tagger" in name for name in names) for names in held.values()} == {1}
    assert processes() == before
    assert os.environ == environment


def test_a_scheduler_and_workers_from_dasks_own_commands(commands):
    model = Tagger()
    with jv.rpc.connect(commands.address, timeout=PATIENCE) as cluster:
        remote = cluster.deploy(jv.trace_module(model, {"forward": ids(0)}))
        with pytest.raises(jv.rpc.CallTimeout, match="no workers"):
            remote.submit(ids(1), timeout=0.05).result(PATIENCE)
        waiting = remote.submit(ids(1))
        worker = commands.start_worker()
        assert_same(waiting.result(PATIENCE), model.forward(ids(1)))

    with jv.rpc.connect(commands.address, timeout=PATIENCE) as cluster:
        assert cluster.submit(ADD).result(PATIENCE) == 3
        worker.kill()
        waiting = cluster.submit(ADD)
        commands.scheduler.kill()
        with pytest.raises(jv.rpc.ClusterError, match=f"{commands.address} is gone"):
            waiting.result(PATIENCE)
        with pytest.raises(jv.rpc.ClusterError, match="is gone"):
            cluster.submit(ADD).result(PATIENCE)


def test_a_scheduler_that_hangs_fails_calls_within_the_time_out(commands):
    with distributed.Client(commands.address, set_as_default=False) as client:
        with jv.rpc.connect(client, timeout=2) as cluster:
            waiting = cluster.submit(ADD)
            commands.scheduler.send_signal(signal.SIGSTOP)
            with pytest.raises(jv.rpc.ClusterError, match="has not answered for 2 s"):
                waiting.result(PATIENCE)
            with pytest.raises(jv.rpc.ClusterError, match="has not answered"):
                cluster.deploy(jv.trace(np.negative, np.ones(1)))
        commands.scheduler.send_signal(signal.SIGCONT)


def test_a_clients_security_settings_are_used():
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tls"}
    with (
        distributed.LocalCluster(n_workers=1, processes=False, security=True, **loopback) as local,
        distributed.Client(local, set_as_default=False) as client,
        jv.rpc.connect(client) as cluster,
    ):
        assert cluster.deploy(jv.trace(np.negative, np.ones(1)))(np.ones(1)) == -1
        assert cluster.calls().worker[0].startswith("tls://")


def test_a_script_that_never_closes_its_cluster_ends_quietly(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import numpy as np, jitviz as jv\n"
        "if __name__ == '__main__':\n"
        "    cluster = jv.rpc.connect(workers=1)\n"
        "    call = jv.rpc.ScriptCall.builtin('numpy.sum', [np.ones(2**21)])\n"
        "    print(cluster.submit(call).result())\n"
    )
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=PATIENCE)
    assert (run.returncode, run.stdout) == (0, "2097152.0\n")
    assert "Traceback" not in run.stderr and "large graph" not in run.stderr


def test_a_local_worker_may_take_long_to_restart(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, dask, jitviz as jv\n"
        "if __name__ == '__main__':\n"
        "    dask.config.set({'distributed.deploy.lost-worker-timeout': '1ms'})\n"
        "    with jv.rpc.connect(workers=1) as cluster:\n"
        "        os.kill(cluster.client.run(os.getpid).popitem()[1], 9)\n"
        "        print(cluster.submit(jv.rpc.ScriptCall.builtin('numpy.add', [1, 2])).result())\n"
    )
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=PATIENCE)
    assert run.stdout == "3\n"


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import jitviz as jv\njv.rpc.connect(workers=1).close()\n")
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=PATIENCE)
    assert run.returncode == 1
    assert 'if __name__ == "__main__"' in run.stderr
