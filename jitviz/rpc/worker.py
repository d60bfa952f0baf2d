"""What runs on a Dask worker: holding deployed modules, and answering calls."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from distributed import WorkerPlugin, get_worker

from jitviz.errors import BackendError, JitvizError
from jitviz.rpc.message import SCRIPT_RET, Failure, Reply, pack_reply, plugin_name
from jitviz.rpc.operators import Operator
from jitviz.rpc.script_call import ScriptCall

# Each takes a call, and gives the reply's value.
Methods = dict[str, Callable[[ScriptCall], Any]]

# A call that lasts this long is reported as running. Reporting every call would delay the short.
_ANNOUNCE_AFTER = 0.05


def _load_graphs(data: bytes, threads: int) -> Methods:
    return import_module("jitviz.rpc.graphs").load_methods(data)


def _load_lowered(data: bytes, threads: int) -> Methods:
    # Dask gives each call one thread, and more would fight the worker's other calls for the cores.
    lite = import_module("jitviz.lite").from_bytes(data, threads=1)
    return {name: partial(_run_lowered, method) for name, method in lite.methods.items()}


def _run_lowered(method: Any, call: ScriptCall) -> Any:
    return method.run(call.stack)


def _load_examiner(data: bytes, threads: int) -> Methods:
    # It builds a session for each trial, so it takes one call at a time, with all the threads.
    examiner = import_module("jitviz.lowering.examiner").from_bytes(data, threads=threads)
    turn = threading.Lock()

    def examine(call: ScriptCall) -> Any:
        with turn:
            return examiner(*call.stack)

    return {"examine": examine}


_LOADERS = {"graphs": _load_graphs, "lowered": _load_lowered, "examiner": _load_examiner}
# A worker that joins loads all modules at once, and their imports must not race.
_LOADING = threading.Lock()


def _load(kind: str, data: bytes, threads: int) -> Methods:
    with _LOADING:
        return _LOADERS[kind](data, threads)


class Deployment(WorkerPlugin):
    """The scheduler keeps it, and gives it to each worker that joins, before any task."""

    def __init__(self, kind: str, data: bytes) -> None:
        self.kind = kind
        self.data = data
        self.methods: Methods = {}
        self.failure = ""

    async def setup(self, worker: Any) -> None:
        data, self.data = self.data, b""
        try:
            self.methods = await asyncio.to_thread(_load, self.kind, data, worker.state.nthreads)
        except Exception as error:
            self.failure = f"worker {worker.address} cannot load the module: {error}"
            raise BackendError(self.failure) from error


def serve(message: bytes, cluster: str, number: int) -> bytes:
    """Answer one call. An error goes back inside the reply, so that Dask pickles none."""
    worker = get_worker()
    reply = Reply(SCRIPT_RET, worker.address, time.time() + worker.scheduler_delay, 0.0)
    start = time.perf_counter()

    def announce() -> None:
        if not reply.seconds:
            worker.log_event(cluster, [number, reply.worker, reply.started])

    worker.loop.add_callback(worker.loop.call_later, _ANNOUNCE_AFTER, announce)
    try:
        reply.value = _evaluate(ScriptCall.from_message(message), worker.plugins, cluster)
        reply.seconds = time.perf_counter() - start
        return pack_reply(reply)
    except Exception as error:
        kind = type(error).__name__
        text = str(error) if isinstance(error, JitvizError) else f"{kind}: {error}"
        text = text.encode(errors="replace").decode()
        reply.seconds = time.perf_counter() - start
        reply.value, reply.failure = None, Failure(kind, text, getattr(error, "_node", None))
        return pack_reply(reply)
    finally:
        reply.value = None  # `announce` holds the reply a while longer


def _evaluate(call: ScriptCall, plugins: dict[str, Any], cluster: str) -> Any:
    if isinstance(call._target, Operator):
        return call._target.apply(call.stack)
    module, _, name = call._target.partition(".")
    deployment = plugins.get(plugin_name(cluster, module))
    if deployment and deployment.failure:
        raise BackendError(deployment.failure)
    if deployment and name in deployment.methods:
        return deployment.methods[name](call)
    prefix = plugin_name(cluster, "")
    known = [
        f"{key.removeprefix(prefix)}.{method}"
        for key, plugin in list(plugins.items())
        if key.startswith(prefix)
        for method in plugin.methods
    ]
    raise BackendError(
        f"unknown function {call._target!r}: no such method is deployed. "
        f"Deployed methods: {', '.join(known) or 'none'}."
    )
