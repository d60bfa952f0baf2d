"""A connection to a Dask cluster, with the modules that it has deployed there."""

from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from jitviz.display import Displayable
from jitviz.errors import UsageError, require
from jitviz.lowering.core.lowering import CompiledMethod, Lowering
from jitviz.lowering.precision import examiner
from jitviz.rpc import nodes
from jitviz.rpc.caller import Caller
from jitviz.rpc.errors import check_timeout
from jitviz.rpc.remote import RemoteModule
from jitviz.rpc.script_call import RemoteCall, ScriptCall
from jitviz.rpc.services import service_of

if TYPE_CHECKING:
    import pandas as pd
    from distributed import Client


def connect(
    target: object = None,
    *,
    workers: int | None = None,
    threads: int | None = None,
    timeout: float = 30.0,
) -> "Cluster":
    """Use the Dask scheduler at an address, or a Dask client, and leave it running afterwards.

    With no target, start `workers` processes of `threads` threads each on this machine, which
    listen on loopback only. `timeout` is how many seconds the scheduler may stay silent.

    >>> with jv.rpc.connect(workers=1) as cluster:
    ...     cluster.deploy(jv.trace(np.square, np.ones(2)))(np.array([2.0, 3.0]))
    array([4., 9.])
    """
    check_timeout(timeout)
    require("distributed", "dask")
    from jitviz.rpc import connection, dispatch  # which import Dask

    with ExitStack() as cleanup:
        client = connection.open_client(target, workers, threads, timeout, cleanup)
        return Cluster(Caller(dispatch.Dispatcher(client, timeout), cleanup.pop_all()))


class Cluster(Displayable):
    """Made by `jv.rpc.connect`. Use it in a `with` block, or call `close`."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._dispatcher = caller.dispatcher

    @property
    def client(self) -> "Client":
        """The Dask client."""
        return self._dispatcher.client

    def deploy(self, module: object, name: str | None = None) -> RemoteModule:
        """Send a `Module`, `LoweredModule` or `Trace`, as it is now, to every worker.

        Workers that join or restart later get it too. `name` starts its methods' qualified names.

        >>> with jv.rpc.connect(workers=1) as cluster:
        ...     remote = cluster.deploy(jv.trace(np.negative, np.ones(1)))
        ...     remote.map([np.array([1.0]), np.array([2.0])], progress=False)
        [array([-1.]), array([-2.])]
        """
        if name is not None and not (isinstance(name, str) and name.isidentifier()):
            raise UsageError(f"a deployed module's name is an identifier, not {name!r}")
        self._dispatcher.check()
        with nodes.unrecorded():
            service = service_of(module)
            data = service.pack()
        return RemoteModule(self._caller, self._caller.deploy(service, data, name), service)

    def submit(self, call: ScriptCall, *, timeout: float | None = None) -> Future[Any]:
        """Start a call. It fails with `CallTimeout` after `timeout` seconds.

        >>> with jv.rpc.connect(workers=1) as cluster:
        ...     cluster.submit(jv.ScriptCall.builtin("numpy.square", [np.array([3])])).result()
        array([9])
        """
        if not isinstance(call, ScriptCall):
            raise UsageError(f"submit takes a jv.rpc.ScriptCall, not a {type(call).__name__}")
        remote = RemoteCall(call._target, call.stack, {}, call.is_async_execution)
        return self._caller.call(remote, timeout)

    def cancel(self) -> int:
        """Cancel every `map` and call that has not ended, and return the number of calls."""
        return self._dispatcher.cancel_all()

    def calls(self) -> "pd.DataFrame":
        """One row for each recent call. `time_us` is its time on the worker.

        >>> with jv.rpc.connect(workers=1) as cluster:
        ...     total = cluster.submit(jv.ScriptCall.builtin("numpy.sum", [np.ones(2)])).result()
        ...     cluster.calls().state.tolist()
        ['done']
        """
        return self._dispatcher.log.to_frame()

    def close(self) -> None:
        """End unfinished calls, take our modules off the workers, and stop what we started.

        >>> jv.rpc.connect(workers=1).close()
        """
        self._caller.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        dispatcher = self._dispatcher
        workers, calls = len(dispatcher.link.workers), dispatcher.log.total
        status = "closed" if dispatcher.closed else f"{workers} worker{'s' * (workers != 1)}"
        if not dispatcher.closed and not dispatcher.link.reachable:
            status = "unreachable"
        noun = "call" if calls == 1 else "calls"
        return f"<Cluster at {dispatcher.link.address}: {status}, {calls:,} {noun}>"


def caller_of(cluster: Cluster) -> Caller:
    return cluster._caller


@examiner.examine_on.register
def _examine_on(cluster: Cluster, lowering: Lowering, method: CompiledMethod) -> examiner.Examine:
    data = examiner.to_bytes(method, lowering.backend)
    return partial(cluster._caller.examine, data, lowering.table.module_id)
