"""A connection to a Dask cluster, with the modules that it has deployed there."""

from __future__ import annotations

import re
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from itertools import count
from typing import TYPE_CHECKING, Any

import xxhash

from jitviz.capture.fork import recording
from jitviz.display import Displayable
from jitviz.errors import BackendError, ReplayError, UsageError
from jitviz.ir import Stack
from jitviz.rpc import nodes
from jitviz.rpc.connection import open_client
from jitviz.rpc.log import Entry, calling_site
from jitviz.rpc.message import Failure, pack_call, plugin_name
from jitviz.rpc.operators import Operator
from jitviz.rpc.remote import RemoteModule
from jitviz.rpc.request import Request, check_timeout
from jitviz.rpc.script_call import ScriptCall, describe
from jitviz.rpc.services import Service, error_of, service_of
from jitviz.rpc.stream import stream

if TYPE_CHECKING:
    import pandas as pd

_EXAMINER = "lowered"
_MOST_DESCRIBED_ARGUMENTS = 32


def connect(
    target: Any = None,
    *,
    workers: int | None = None,
    threads: int | None = None,
    timeout: float = 30.0,
) -> Cluster:
    """Use the Dask scheduler at an address, or a Dask client, and leave it running afterwards.

    With no target, start `workers` processes of `threads` threads each on this machine, which
    listen on loopback only. `timeout` is how many seconds the scheduler may stay silent.
    """
    check_timeout(timeout)
    cleanup = ExitStack()
    try:
        return Cluster(open_client(target, workers, threads, timeout, cleanup), timeout, cleanup)
    except BaseException:
        cleanup.close()
        raise


class Cluster(Displayable):
    """Made by `jv.rpc.connect`. Use it in a `with` block, or call `close`."""

    def __init__(self, client: Any, timeout: float, cleanup: ExitStack) -> None:
        self._name = secrets.token_hex(6)
        dispatch = import_module("jitviz.rpc.dispatch")  # which imports Dask
        self._dispatcher = dispatch.Dispatcher(client, self._name, timeout)
        self._cleanup = cleanup
        self._lock = threading.RLock()
        self._services: dict[str, Service] = {}
        self._digests: dict[str, str] = {}  # of all that is on the workers, by name
        nodes.CLUSTERS[self._name] = self

    @property
    def client(self) -> Any:
        """The Dask client."""
        return self._dispatcher.client

    def deploy(self, module: Any, name: str | None = None) -> RemoteModule:
        """Send a `Module`, `LoweredModule` or `Trace`, as it is now, to every worker.

        Workers that join or restart later get it too. `name` starts its methods' qualified names.
        """
        if name is not None and not (isinstance(name, str) and name.isidentifier()):
            raise UsageError(f"a deployed module's name is an identifier, not {name!r}")
        self._dispatcher.check()
        with nodes.unrecorded():
            service = service_of(module)
            data = service.pack()
        digest = xxhash.xxh3_128_hexdigest(data)
        with self._lock:
            name = name or self._free_name(service.title, digest)
            self._install(name, service.kind, data, digest)
            self._services[name] = service
        return RemoteModule(self, name, service)

    def submit(self, call: ScriptCall, *, timeout: float | None = None) -> Future[Any]:
        """Start a call. It fails with `CallTimeout` after `timeout` seconds."""
        if not isinstance(call, ScriptCall):
            raise UsageError(f"submit takes a jv.rpc.ScriptCall, not a {type(call).__name__}")
        return self._call(call._target, call.stack, {}, call.is_async_execution, timeout)

    def cancel(self) -> int:
        """Cancel every `map` and call that has not ended, and return the number of calls."""
        return self._dispatcher.cancel_all()

    def calls(self) -> pd.DataFrame:
        """One row for each recent call. `time_us` is its time on the worker."""
        return self._dispatcher.log.to_frame()

    def close(self) -> None:
        """End unfinished calls, take our modules off the workers, and stop what we started."""
        with self._lock:
            if self._dispatcher.closed:
                return
            with self._cleanup:
                self._dispatcher.close()
                for name in list(self._digests):
                    self._uninstall(name)

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        dispatcher = self._dispatcher
        workers, calls = len(dispatcher.link.workers), sum(dispatcher.log.counts.values())
        status = "closed" if dispatcher.closed else f"{workers} worker{'s' * (workers != 1)}"
        return (
            f"<Cluster at {dispatcher.link.address}: {status}, {calls:,} call{'s' * (calls != 1)}>"
        )

    def _free_name(self, title: str, digest: str) -> str:
        """The name under which this very module is deployed, or else one that is not in use."""
        stem = re.sub(r"\W", "", title) or "module"
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        return next(name for name in names if self._digests.get(name, digest) == digest)

    def _install(self, name: str, kind: str, data: bytes, digest: str) -> None:
        if self._digests.get(name) == digest:
            return
        self._digests[name] = ""  # so that closing removes it, should this be interrupted
        try:
            self._dispatcher.link.install(plugin_name(self._name, name), kind, data)
        except Exception:
            self._uninstall(name)  # or the scheduler would offer it to every later worker
            raise
        self._digests[name] = digest

    def _uninstall(self, name: str) -> None:
        del self._digests[name]
        self._services.pop(name, None)
        self._dispatcher.link.uninstall(plugin_name(self._name, name))

    def _withdraw(self, name: str) -> None:
        with self._lock:
            if name in self._digests:
                self._uninstall(name)

    def _call(
        self,
        target: Operator | str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_async: bool = False,
        timeout: float | None = None,
        sample: int | None = None,
    ) -> Future[Any]:
        self._dispatcher.check(timeout)

        def send(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Future[Any]:
            entry = _entry(target, args, kwargs, is_async, sample)
            try:
                request = self._request(entry, target, args, kwargs, is_async)
            except Exception as error:
                self._dispatcher.refuse(entry, error)
                raise
            return self._dispatcher.send(request, timeout)

        if recording():
            return nodes.record_call(self._name, target, is_async, args, kwargs, send)
        return send(args, kwargs)

    def _request(
        self,
        entry: Entry,
        target: Operator | str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_async: bool,
    ) -> Request:
        if isinstance(target, str):
            module, _, method = target.partition(".")
            service = self._services.get(module)
            if service and method in service.names:
                stack, finish = service.bind(method, args, kwargs)
                message = pack_call([*stack, is_async, target], keep_strides=service.keeps_strides)
                finish = partial(_awaiting, finish) if is_async else finish
                return Request(message, entry, finish, partial(service.explain, method))
        message = ScriptCall(target, list(args), is_async).to_message()
        return Request(message, entry, lambda value: value, partial(_blame_caller, entry))

    def _examine(self, data: bytes, requests: Iterable[tuple[int, Sequence[Any]]]) -> Iterator[Any]:
        """Run a lowered module's examiner on each request, for `compare_many` and its kin."""
        self._dispatcher.check()
        digest = xxhash.xxh3_128_hexdigest(data)
        name = f"{_EXAMINER}_{digest[:4]}"
        with self._lock:
            # One at a time, since each holds a whole model.
            for other in self._digests.keys() - self._services.keys() - {name}:
                self._uninstall(other)
            self._install(name, "examiner", data, digest)

        target = f"{name}.examine"

        def accepted() -> Iterator[tuple[int, Sequence[Any]]]:
            sample = -1
            try:
                for sample, request in requests:
                    yield sample, request
            except ReplayError as error:
                self._dispatcher.refuse(_entry(target, (), {}, False, sample + 1), error)
                raise

        def submit(numbered: tuple[int, Sequence[Any]], _: int) -> Future[Any]:
            sample, request = numbered
            entry = _entry(target, request, {}, False, sample)
            call = self._request(entry, target, request, {}, is_async=False)
            call.explain = lambda failure: (error_of(failure), None)
            return self._dispatcher.send(call, None)

        return stream(self._dispatcher, submit, accepted(), name)


def _entry(
    target: Operator | str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_async: bool,
    sample: int | None,
) -> Entry:
    named = [*(("", item) for item in args), *kwargs.items()][:_MOST_DESCRIBED_ARGUMENTS]
    arguments = [(name, describe(item)) for name, item in named]
    if isinstance(target, Operator):
        schema = "" if target.schema == target.name else target.schema
        return Entry(target.name, arguments, calling_site(), schema, sample)
    return Entry(target, arguments, calling_site(), "asynchronous" * is_async, sample)


def _awaiting(finish: Any, value: Any) -> Any:
    result = finish(value)
    return result.result() if isinstance(result, Future) else result


def _blame_caller(entry: Entry, failure: Failure) -> tuple[Exception, Stack | None]:
    stack = entry.site_stack()
    return BackendError(f"{entry.target} failed: {failure.text}\n{stack or ''}".rstrip()), stack
