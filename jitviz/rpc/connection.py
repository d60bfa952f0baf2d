"""Getting a Dask client, and giving back whatever that started."""

import logging
import multiprocessing
import os
import random
import ssl
from contextlib import ExitStack
from importlib import import_module
from inspect import signature
from typing import Any

import dask.config
from distributed import Client, LocalCluster, __version__

from jitviz.capture.patches import Cleanup, SharedPatch, set_attribute
from jitviz.errors import UsageError, VersionError
from jitviz.rpc.errors import ClusterError

_LOOPBACK = "127.0.0.1"
# These feed a dashboard that is not there, and took a tenth of a core with two idle workers.
_NO_MONITORING = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
}
# An interrupt goes to the whole process group. It is meant for the user's cell, and cancels calls.
_IGNORE_INTERRUPTS = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"
_MAIN_GUARD = (
    "Each worker imports the script that starts it, so a script must call "
    'jv.rpc.connect() under `if __name__ == "__main__":`.'
)
_CERTIFICATES = (
    "Give the cluster's in Dask's `distributed.comm.tls` settings, "
    "or pass a distributed.Client that has a distributed.Security."
)


def _give_dask_a_generator(undo: Cleanup) -> None:
    for name in ("distributed.utils_comm", "distributed.comm.core"):
        module: Any = import_module(name)
        if getattr(module, "random", None) is random:
            set_attribute(undo, module, "random", random.Random())


# Dask draws from Python's global generator, on a thread of this process, to fetch each result.
# That would shift the user's seeded numbers, and a running trace would take it for its own draw.
_OWN_GENERATOR = SharedPatch(_give_dask_a_generator)


def _wait_for_restarts(undo: Cleanup) -> None:
    setting = dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    undo.callback(setting.__exit__, None, None, None)


# A local cluster gives up for good on a worker that takes 15 s to restart, and importing the
# user's script again can take that long. Dask reads this setting when the worker dies.
_SLOW_RESTARTS = SharedPatch(_wait_for_restarts)


def open_client(
    target: object, workers: int | None, threads: int | None, timeout: float, cleanup: ExitStack
) -> Client:
    if "n_workers" not in signature(Client.scheduler_info).parameters:
        raise VersionError(f"jv.rpc needs distributed 2025.4 or later, and this is {__version__}")
    unpatch = Cleanup()
    cleanup.callback(unpatch.close)
    _OWN_GENERATOR.use(unpatch)
    if target is None:
        _SLOW_RESTARTS.use(unpatch)
        target = _start_local(workers, threads, cleanup)
    elif workers is not None or threads is not None:
        raise UsageError("workers and threads size a local cluster, so they go without a target")
    if isinstance(target, Client):
        if target.status != "running":
            raise ClusterError(f"this Dask client is not connected: it is {target.status}")
        if target.asynchronous:
            raise UsageError("jitviz needs a Dask client that was made with asynchronous=False")
        return target
    if not isinstance(target, str) and not hasattr(target, "scheduler_address"):
        raise UsageError(
            "connect takes a scheduler's address such as 'tcp://host:8786', or a Dask client "
            f"or cluster, not a {type(target).__name__}"
        )
    try:
        # Not the default client, which would take over the user's own `compute()` calls.
        client = Client(target, timeout=timeout, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        cause = _why_not_connected(str(target), error)
        raise ClusterError(f"cannot connect to a Dask scheduler at {target}: {cause}") from error
    cleanup.callback(client.close)
    return client


def _why_not_connected(address: str, error: Exception) -> str:
    if "ssl_context" in str(error):
        return f"TLS needs certificates. {_CERTIFICATES}"
    # Dask's own error for a certificate that fails has no text.
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if cause:
        return f"{cause}. {_CERTIFICATES}"
    if isinstance(error, OSError) and not address.startswith("tls://"):
        return f"{error}. If the scheduler uses TLS, its address starts with tls://."
    return str(error)


def _start_local(workers: int | None, threads: int | None, cleanup: ExitStack) -> LocalCluster:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise UsageError(_MAIN_GUARD)
    for name, count in (("workers", workers), ("threads", threads)):
        if count is not None and (not isinstance(count, int) or count < 1):
            raise UsageError(f"{name} takes a number from 1 up, not {count!r}")
    # Dask sets OMP_NUM_THREADS and its like in this process whenever it spawns a worker, which
    # would slow every library that the user loads afterwards.
    spawn_settings = dask.config.get("distributed.nanny.pre-spawn-environ")
    names = (*spawn_settings, "PYTHONHASHSEED", "__DASK_PARENT_PID")
    before = {name: os.environ.get(name) for name in names}
    cleanup.callback(_restore_environment, before)
    try:
        with dask.config.set(_NO_MONITORING):
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=threads,
                processes=True,
                host=_LOOPBACK,
                dashboard_address=None,
                # The scheduler still serves HTTP, and would take Dask's usual port for it.
                scheduler_kwargs={"dashboard_address": f"{_LOOPBACK}:0"},
                preload=[*dask.config.get("distributed.worker.preload"), _IGNORE_INTERRUPTS],
                silence_logs=logging.ERROR,
            )
    except RuntimeError as error:
        raise ClusterError(f"the local workers did not start: {error} {_MAIN_GUARD}") from error
    finally:
        _restore_environment(before)
    cleanup.callback(cluster.close)
    return cluster


def _restore_environment(before: dict[str, str | None]) -> None:
    for name, item in before.items():
        if item is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = item
