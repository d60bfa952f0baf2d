"""A deployed module, and its methods."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from jitviz.capture.sample import Args, as_call
from jitviz.errors import UsageError
from jitviz.ir.scope import join_path
from jitviz.rpc.caller import Caller
from jitviz.rpc.script_call import RemoteCall
from jitviz.rpc.services import Service
from jitviz.rpc.stream import stream
from jitviz.runtime.module import NoSuchMember


class RemoteMethod:
    """Call it like the method itself, or start many calls with `submit`, `map` and `imap`."""

    def __init__(self, caller: Caller, qualified_name: str) -> None:
        self._caller = caller
        self._qualified_name = qualified_name

    @property
    def qualified_name(self) -> str:
        """Its name for `ScriptCall.function`."""
        return self._qualified_name

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        future = self.submit(Args(*args, **kwargs))
        try:
            return future.result()
        finally:
            future.cancel()  # after an interrupt

    def submit(self, sample: object, *, timeout: float | None = None) -> Future[Any]:
        """Start a call on one sample. It fails with `CallTimeout` after `timeout` seconds."""
        call = as_call(sample)
        return self._caller.call(RemoteCall(self.qualified_name, call.args, call.kwargs), timeout)

    def map(
        self, samples: Iterable[object], *, timeout: float | None = None, progress: bool = True
    ) -> list[Any]:
        """Each sample's result, in order. `timeout` is in seconds, for all of them together."""
        return list(self.imap(samples, timeout=timeout, progress=progress))

    def imap(
        self, samples: Iterable[object], *, timeout: float | None = None, progress: bool = True
    ) -> Iterator[Any]:
        """Like `map`, but yields each result, so that neither samples nor results pile up."""
        if isinstance(samples, Args | dict) or not (
            isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
        ):
            raise UsageError(f"map takes an iterable of samples, not one {type(samples).__name__}")
        dispatcher, name = self._caller.dispatcher, self.qualified_name
        dispatcher.check(timeout)

        def submit(sample: object, index: int) -> Future[Any]:
            call = as_call(sample)
            return self._caller.call(RemoteCall(name, call.args, call.kwargs, sample=index))

        return stream(dispatcher, submit, samples, name, timeout, progress)

    def __repr__(self) -> str:
        return f"<remote method {self.qualified_name}>"


class RemoteModule(RemoteMethod):
    """Its methods are attributes, and it stands for `forward`, or else for its only method."""

    def __init__(self, caller: Caller, name: str, service: Service, path: str = "") -> None:
        self._caller = caller
        self._name = name
        self._service = service
        self._path = path  # of a submodule

    @property
    def qualified_name(self) -> str:
        if not self._path:
            return f"{self._name}.{self._service.main_method()}"
        main = "__call__" if f"{self._path}.__call__" in self._service.names else "forward"
        return self[main].qualified_name

    def close(self) -> None:
        """Take the module off the workers."""
        self._caller.withdraw(self._name)

    def __getitem__(self, name: str) -> RemoteMethod:
        """A method or submodule by its dotted name, also where an attribute of ours hides it."""
        path, names = join_path(self._path, str(name)), self._service.names
        if path in names:
            return RemoteMethod(self._caller, f"{self._name}.{path}")
        if any(known.startswith(f"{path}.") for known in names):
            return RemoteModule(self._caller, self._name, self._service, path)
        raise NoSuchMember(f"{self._name} has no method {path!r}. It has: {', '.join(names)}.")

    def __getattr__(self, name: str) -> RemoteMethod:
        if "_service" not in vars(self):  # `copy` asks before there is any state
            raise AttributeError(name)
        return self[name]

    __iter__ = None  # Python would otherwise iterate through `__getitem__`

    def __repr__(self) -> str:
        return f"<remote module {self._name}: {', '.join(self._service.names)}>"
