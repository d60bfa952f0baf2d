"""A cluster on several hosts. Its tests run in a network namespace, which reaches nothing else."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[3]
# The least that Dask allows. By default it takes 30 s to give up on a connection.
TIMEOUTS = {
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s",
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "5s",
}


def test_a_cluster_on_other_hosts_with_tls_and_links_that_drop(tmp_path):
    command = [
        *("unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])),
        *(sys.executable, "-m", "pytest", "tests/rpc/network_scenarios.py", "--noconftest"),
        *("-x", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}"),
    ]
    options = {"cwd": ROOT, "env": os.environ | TIMEOUTS, "start_new_session": True}
    with subprocess.Popen(command, **options) as run:
        try:
            assert run.wait(600) == 0, "see the captured output"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
