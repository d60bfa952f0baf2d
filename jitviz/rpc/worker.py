"""What runs on a Dask worker: holding deployed modules, and answering calls."""

import asyncio
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from distributed import Worker, WorkerPlugin, get_worker

from jitviz import container
from jitviz.dialects.base import Operator
from jitviz.errors import BackendError, ErrorWithHandles, JitvizError, refusing_node
from jitviz.lite.module import LiteMethod, from_bytes
from jitviz.rpc.message import DEPLOYED_GRAPHS, SCRIPT_RET, Failure, Reply, pack_reply, plugin_name
from jitviz.rpc.script_call import ScriptCall
from jitviz.storage import Unpacker

# Each takes a call, and gives the reply's value.
Methods = dict[str, Callable[[ScriptCall], object]]

# A call that lasts this long is reported as running. Reporting every call would delay the short.
_ANNOUNCE_AFTER = 0.05


# A worker imports only what its modules need: a lowered one runs without the IR's interpreter.
def _load_graphs(data: bytes, threads: int) -> Methods:
    from jitviz.runtime.executor import Executor

    def run(executor: Executor, call: ScriptCall) -> object:
        if call.is_async_execution:
            return executor.run_async(call.stack, {}).result()
        return executor(*call.stack)

    unpacker = Unpacker(container.unpack(data, DEPLOYED_GRAPHS))
    graphs = {name: unpacker.graph(at) for name, at in unpacker.content(dict[str, int]).items()}
    for graph in graphs.values():
        graph.arrays = dict(graph.arrays)  # built now, and not by several threads at once
    return {name: partial(run, Executor(graph)) for name, graph in graphs.items()}


def _load_lowered(data: bytes, threads: int) -> Methods:
    def run(method: LiteMethod, call: ScriptCall) -> object:
        outputs = method.run(call.stack)
        # A message holds text as NumPy's own strings, and never as objects.
        return [o.astype(str) if getattr(o, "dtype", None) == "O" else o for o in outputs]

    # Dask gives each call one thread, and more would fight the worker's other calls for the cores.
    lite = from_bytes(data, threads=1)
    return {name: partial(run, method) for name, method in lite.methods.items()}


def _load_examiner(data: bytes, threads: int) -> Methods:
    from jitviz.lowering.precision import examiner

    # It builds a session for each trial, so it takes one call at a time, with all the threads.
    measure = examiner.from_bytes(data, threads=threads)
    turn = threading.Lock()

    def examine(call: ScriptCall) -> object:
        with turn:
            return measure(*call.stack)

    return {"examine": examine}


_LOADERS = {"graphs": _load_graphs, "lowered": _load_lowered, "examiner": _load_examiner}
# A worker that joins loads all modules at once, and their imports must not race.
_LOADING = threading.Lock()


class Deployment(WorkerPlugin):
    """The scheduler keeps it, and gives it to each worker that joins, before any task."""

    def __init__(self, kind: str, data: bytes) -> None:
        self.kind = kind
        self.data = data
        self.methods: Methods = {}
        self.failure = ""

    async def setup(self, worker: Worker) -> None:
        try:
            await asyncio.to_thread(self._load, worker.state.nthreads)
        except Exception as error:
            self.failure = f"worker {worker.address} cannot load the module: {error}"
            raise BackendError(self.failure) from error

    def _load(self, threads: int) -> None:
        data, self.data = self.data, b""
        with _LOADING:
            self.methods = _LOADERS[self.kind](data, threads)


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
        reply.seconds = time.perf_counter() - start
        reply.value, reply.failure = None, _failure_of(error)
        return pack_reply(reply)
    finally:
        reply.value = None  # `announce` holds the reply a while longer


def _failure_of(error: Exception) -> Failure:
    kind = type(error).__name__
    text = str(error) if isinstance(error, JitvizError) else f"{kind}: {error}"
    handles: tuple[int, ...] = ()
    if isinstance(error, ErrorWithHandles):
        text, handles = error.args[0], error.handles
    return Failure(kind, text.encode(errors="replace").decode(), refusing_node(error), handles)


def _evaluate(call: ScriptCall, plugins: dict[str, Any], cluster: str) -> object:
    if isinstance(call._target, Operator):
        return call._target.apply(call.stack)
    module, _, name = call._target.partition(".")
    deployment = plugins.get(plugin_name(cluster, module))
    if deployment and deployment.failure:
        raise BackendError(deployment.failure)
    if deployment and name in deployment.methods:
        return deployment.methods[name](call)
    prefix = plugin_name(cluster, "")
    own = [(key, plugin) for key, plugin in list(plugins.items()) if key.startswith(prefix)]
    known = [f"{key.removeprefix(prefix)}.{name}" for key, plugin in own for name in plugin.methods]
    raise BackendError(
        f"unknown function {call._target!r}: no such method is deployed. "
        f"Deployed methods: {', '.join(known) or 'none'}."
    )
