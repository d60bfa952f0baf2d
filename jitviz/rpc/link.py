"""The line to the scheduler: whether it answers, its workers, and their plugins."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from math import ceil
from typing import Any

from jitviz.errors import JitvizError
from jitviz.rpc.errors import ClusterError
from jitviz.rpc.worker import Deployment

SAME_RELEASES = "The scheduler and each worker need this machine's releases of jitviz and Dask."

_WATCH_INTERVAL = 1.0
_INSTALL_TRIES = 3
_Client = Any  # Dask annotates its scheduler and loop too loosely to use
_Callback = Callable[[], None]


class Link:
    """Dask notices a closed connection, but waits for ever on a scheduler that hangs."""

    def __init__(
        self, client: _Client, timeout: float, on_workers: _Callback, on_silence: _Callback
    ) -> None:
        self.address = client.scheduler.address
        identity = client.scheduler_info(n_workers=-1)
        self.workers = _workers_in(identity)
        self.unremoved: set[str] = set()  # plugins to take off once the scheduler answers again
        self._scheduler_id = identity["id"]
        self._restarted = False
        self._changing_plugins = asyncio.Lock()
        self._client = client
        self._timeout = timeout
        self._silent = False
        self._watching = self.spawn(self._watch(on_workers, on_silence))

    @property
    def reachable(self) -> bool:
        return not (self._silent or self._restarted) and self._client.status == "running"

    def check(self) -> None:
        if not self.reachable:
            raise self.lost()

    def lost(self) -> ClusterError:
        if self._restarted:
            cause = "was restarted, and has lost what was deployed. Connect and deploy again."
        elif self._client.status == "running":
            cause = f"has not answered for {self._timeout:g} s. Calls work again once it does."
        elif self._client.status == "connecting":
            cause = "is gone, or out of reach. Dask is trying to connect again."
        else:
            cause = "is gone, or its client closed. Check it and connect again."
        return ClusterError(f"the scheduler at {self.address} {cause}")

    def spawn(self, coroutine: Coroutine[object, object, None]) -> Future[None]:
        """Run it on the client's event loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._client.loop.asyncio_loop)

    def install(self, name: str, kind: str, data: bytes) -> None:
        async def register() -> None:
            async with self._changing_plugins:
                self.unremoved.discard(name)
                await self._client.register_plugin(Deployment(kind, data), name=name)

        for tries_left in reversed(range(_INSTALL_TRIES)):
            try:
                return self._ask(register)
            except JitvizError:
                raise
            except Exception as error:
                self.check()
                # A worker that dies meanwhile breaks the broadcast.
                if not (tries_left and isinstance(error, OSError)):
                    raise ClusterError(f"cannot deploy: {error!r}. {SAME_RELEASES}") from error
        return None

    def uninstall(self, name: str) -> None:
        if self._restarted:
            return
        is_stuck = bool(self.unremoved)
        self.unremoved.add(name)
        if not is_stuck:  # or else each of many would wait for the time-out
            with suppress(OSError):
                self._ask(self._remove_plugins, self._timeout)

    async def _remove_plugins(self) -> None:
        async with self._changing_plugins:
            for name in list(self.unremoved):
                try:
                    await self._client.unregister_worker_plugin(name)
                except OSError:
                    return
                except Exception:  # the scheduler does not have it
                    pass
                self.unremoved.discard(name)

    def close(self) -> None:
        if self._client.status != "closed":  # or else its loop has stopped
            self._watching.cancel()

    def _ask(self, method: Callable[[], Awaitable[object]], timeout: float | None = None) -> None:
        """Call a method of the client, and stop waiting if the scheduler is lost."""

        async def ask() -> None:
            async with asyncio.timeout(timeout):
                await method()

        self.check()
        asking = self.spawn(ask())
        try:
            while not wait([asking], _WATCH_INTERVAL).done:
                self.check()
            asking.result()
        finally:
            asking.cancel()

    async def _watch(self, on_workers: _Callback, on_silence: _Callback) -> None:
        while self._client.status != "closed":
            await asyncio.sleep(_WATCH_INTERVAL)
            try:
                identity = await self._identity()
            except Exception:  # Dask cancels the tasks of a broken connection itself
                self.workers = {}
                continue
            self._silent = identity is None
            if identity is None:
                on_silence()
            elif identity["id"] != self._scheduler_id:
                # Dask has connected to it as if it were the old one.
                self._restarted, self.workers = True, {}
                self.unremoved.clear()
                return on_silence()
            else:
                self.workers = _workers_in(identity)
                on_workers()
                if self.unremoved and not self._changing_plugins.locked():
                    self.spawn(self._remove_plugins())
        return None

    async def _identity(self) -> dict[str, Any] | None:
        asking = asyncio.ensure_future(self._client.scheduler.identity(n_workers=-1))
        try:
            # In steps, so that time for which this process itself was stalled does not count.
            for _ in range(ceil(min(self._timeout, 1e9) / _WATCH_INTERVAL) or 1):
                if (await asyncio.wait([asking], timeout=_WATCH_INTERVAL))[0]:
                    return asking.result()
            return None
        finally:
            asking.cancel()


def _workers_in(identity: dict[str, Any]) -> dict[str, int]:
    """The number of threads of each worker, by its address."""
    return {address: worker["nthreads"] for address, worker in identity["workers"].items()}
