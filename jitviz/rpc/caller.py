"""The client's side of a cluster: the modules that it has deployed, and the calls that it makes."""

import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import xxhash

from jitviz.capture.recorder import recording
from jitviz.dialects.base import Operator
from jitviz.errors import RETRACE, BackendError, JitvizError, JitvizWarning, ReplayError
from jitviz.ir import Array, Node, Stack
from jitviz.rpc import nodes
from jitviz.rpc.log import LoggedCall, Request, calling_site
from jitviz.rpc.message import Failure, pack_call, plugin_name
from jitviz.rpc.script_call import RemoteCall, ScriptCall, describe, operator_named
from jitviz.rpc.services import Service, error_of
from jitviz.rpc.stream import stream
from jitviz.runtime.interpreter import RUNTIME_OPS, refusal

if TYPE_CHECKING:
    from jitviz.rpc.dispatch import Dispatcher

_MOST_DESCRIBED_ARGUMENTS = 32

# By name. A node names its cluster and does not hold it, so that a trace can be saved.
CALLERS: WeakValueDictionary[str, "Caller"] = WeakValueDictionary()


class Caller:
    """`cleanup` stops whatever was started for this connection."""

    def __init__(self, dispatcher: "Dispatcher", cleanup: ExitStack) -> None:
        self.dispatcher = dispatcher
        self._cleanup = cleanup
        self._lock = threading.RLock()
        self._services: dict[str, Service] = {}
        self._digests: dict[str, str] = {}  # of all that is on the workers, by name
        CALLERS[dispatcher.name] = self

    def deploy(self, service: Service, data: bytes, name: str | None) -> str:
        """Returns the name that it is deployed under."""
        digest = xxhash.xxh3_128_hexdigest(data)
        with self._lock:
            name = name or self._free_name(service.title, digest)
            self._install(name, service.kind, data, digest)
            self._services[name] = service
        return name

    def close(self) -> None:
        with self._lock:
            if not self.dispatcher.closed:
                with self._cleanup:
                    self.dispatcher.close()
                    for name in list(self._digests):
                        self.withdraw(name)
                self._warn_of_leftovers()

    def _warn_of_leftovers(self) -> None:
        link, prefix = self.dispatcher.link, plugin_name(self.dispatcher.name, "")
        if names := sorted(name.removeprefix(prefix) for name in link.unremoved.copy()):
            warnings.warn(
                f"the scheduler at {link.address} could not be reached, so until it restarts its "
                f"workers may keep {', '.join(names)} in memory",
                JitvizWarning,
                stacklevel=4,
            )

    def _free_name(self, title: str, digest: str) -> str:
        """The name under which this very module is deployed, or else one that is not in use."""
        stem = re.sub(r"\W", "", title) or "module"
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        return next(name for name in names if self._digests.get(name, digest) == digest)

    def _install(self, name: str, kind: str, data: bytes, digest: str) -> None:
        if self._digests.get(name) == digest:
            return
        self.dispatcher.link.check()
        self._digests[name] = ""  # so that closing removes it, should this be interrupted
        try:
            self.dispatcher.link.install(plugin_name(self.dispatcher.name, name), kind, data)
        except Exception:
            self.withdraw(name)  # or the scheduler would offer it to every later worker
            raise
        self._digests[name] = digest

    def withdraw(self, name: str) -> None:
        with self._lock:
            if self._digests.pop(name, None) is not None:
                self._services.pop(name, None)
                self.dispatcher.link.uninstall(plugin_name(self.dispatcher.name, name))

    def call(self, call: RemoteCall, timeout: float | None = None) -> Future[Any]:
        self.dispatcher.check(timeout)

        def send(call: RemoteCall) -> Future[Any]:
            entry = _entry(call)
            try:
                request = self._request(call, entry)
            except Exception as error:
                self.dispatcher.log.refuse(entry, error)
                raise
            return self.dispatcher.send(request, timeout)

        return nodes.record_call(self.dispatcher.name, call, send) if recording() else send(call)

    def _request(self, call: RemoteCall, entry: LoggedCall) -> Request:
        target, is_async = call.target, call.is_async
        if isinstance(target, str):
            module, _, method = target.partition(".")
            service = self._services.get(module)
            if service and method in service.names:
                stack, finish = service.bind(method, call.args, call.kwargs)
                message = pack_call([*stack, is_async, target], keep_strides=service.keeps_strides)
                finish = partial(_awaiting, finish) if is_async else finish
                return Request(message, entry, finish, partial(service.explain, method))
        message = ScriptCall(target, list(call.args), is_async).to_message()
        return Request(message, entry, lambda value: value, partial(_blame_caller, entry))

    def examine(
        self, data: bytes, module_id: str, requests: Iterable[tuple[int, Sequence[object]]]
    ) -> Iterator[Any]:
        """Run a lowered module's examiner on each request, for `compare_many` and its kin."""
        self.dispatcher.check()
        digest = xxhash.xxh3_128_hexdigest(data)
        name = f"lowered_{digest[:4]}"
        with self._lock:
            # One at a time, since each holds a whole model.
            for other in self._digests.keys() - self._services.keys() - {name}:
                self.withdraw(other)
            self._install(name, "examiner", data, digest)
        target = f"{name}.examine"

        def accepted() -> Iterator[RemoteCall]:
            sample = -1
            try:
                for sample, request in requests:
                    yield RemoteCall(target, request, {}, sample=sample)
            except ReplayError as error:
                refused = RemoteCall(target, (), {}, sample=sample + 1)
                self.dispatcher.log.refuse(_entry(refused), error)
                raise

        def submit(call: RemoteCall, _: int) -> Future[Any]:
            request = self._request(call, _entry(call))
            request.explain = lambda failure: (error_of(failure, module_id), None)
            return self.dispatcher.send(request, None)

        return stream(self.dispatcher, submit, accepted(), name)


def _entry(call: RemoteCall) -> LoggedCall:
    target, args, kwargs, is_async, sample = call
    named = [*(("", item) for item in args), *kwargs.items()][:_MOST_DESCRIBED_ARGUMENTS]
    arguments = [(name, describe(item)) for name, item in named]
    if isinstance(target, Operator):
        schema = "" if target.schema == target.name else target.schema
        return LoggedCall(target.name, arguments, calling_site(), schema, sample)
    return LoggedCall(target, arguments, calling_site(), "asynchronous" * is_async, sample)


def _awaiting(finish: Callable[[Any], object], value: object) -> object:
    result = finish(value)
    return result.result() if isinstance(result, Future) else result


def _blame_caller(entry: LoggedCall, failure: Failure) -> tuple[Exception, Stack | None]:
    stack = entry.site_stack()
    return BackendError(f"{entry.target} failed: {failure.text}\n{stack or ''}".rstrip()), stack


def _replay(node: Node, /, *args: object, **options: Any) -> list[Array]:
    name, caller = options["target"], CALLERS.get(options["cluster"])
    if caller is None or caller.dispatcher.closed:
        reason = f"the cluster that ran {name} is closed"
        raise refusal(node, reason, "Trace again on an open one.")
    target = operator_named(name) if options["builtin"] else name
    future = caller.call(RemoteCall(target, args, options["keywords"], options["asynchronous"]))
    try:
        result = future.result()
    except JitvizError as error:
        error.add_note(f"It was called from\n{node.stack}")
        raise
    finally:
        future.cancel()
    if node.expected is not None and (found := nodes.without_arrays(result)) != node.expected:
        reason = f"{name} gave {node.expected} when traced, and {found} now"
        raise refusal(node, reason, RETRACE)
    return nodes.result_arrays(result)


RUNTIME_OPS[nodes.REMOTE_CALL] = lambda node: partial(_replay, node)
