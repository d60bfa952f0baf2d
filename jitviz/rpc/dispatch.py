"""Sending messages as Dask tasks, and turning whatever becomes of them into futures."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

from distributed import KilledWorker

from jitviz.errors import BackendError, JitvizError
from jitviz.rpc.errors import CallTimeout, ClusterError
from jitviz.rpc.log import CallLog, Entry, State
from jitviz.rpc.message import unpack_reply
from jitviz.rpc.request import Request, check_timeout
from jitviz.rpc.script_call import describe
from jitviz.rpc.worker import Deployment, plugin_name, serve

_WATCH_INTERVAL = 1.0
_INSTALL_TRIES = 3
_SAME = "The scheduler and each worker need the same releases of jitviz and Dask as this machine."


class Dispatcher:
    """Coroutines on the client's event loop wait for the tasks, so no thread is held for one."""

    def __init__(self, client: Any, name: str, timeout: float) -> None:
        self.client = client
        self.name = name
        self.address = client.scheduler.address
        self.log = CallLog()
        self.workers = _workers_in(client.scheduler_info(n_workers=-1))
        self.closed = False
        self.silent = False  # whether the scheduler has stopped answering
        self._timeout = timeout
        self._lock = threading.Lock()
        self._open: dict[int, tuple[Future[Any], Entry]] = {}
        # Decoding, and the user's callbacks, must not hold up the event loop.
        self._finishers = ThreadPoolExecutor(4, "jitviz-replies")
        client.subscribe_topic(name, self._on_running)
        self._watching = self._spawn(self._watch())

    @property
    def reachable(self) -> bool:
        return not self.silent and self.client.status == "running"

    def check(self, timeout: float | None = None) -> None:
        """Raise unless a call with this time-out could go out now."""
        if timeout is not None:
            check_timeout(timeout)
        if self.closed:
            raise ClusterError("this cluster is closed: call jv.rpc.connect again")
        if not self.reachable:
            raise self._lost()

    def send(self, request: Request, timeout: float | None) -> Future[Any]:
        self.check()
        entry, message, request.message = request.entry, request.message, b""
        entry.sent_bytes = len(message)
        self.log.add(entry)
        future: Future[Any] = Future()
        # Dask groups its time estimates by the key's start.
        key = f"jitviz.{entry.target}-{self.name}-{entry.number}"
        with self._lock:
            self._open[entry.number] = future, entry
        future.add_done_callback(lambda _: self._on_done(future, entry))
        try:
            task = self.client.submit(serve, message, self.name, entry.number, key=key)
        except BaseException:
            future.cancel()
            self.check()
            raise
        waiting = self._spawn(self._await(task, future, request, timeout))
        future.add_done_callback(lambda _: waiting.cancel())
        return future

    def install(self, module: str, kind: str, data: bytes) -> None:
        name, plugin = plugin_name(self.name, module), Deployment(kind, data)
        for tries_left in reversed(range(_INSTALL_TRIES)):
            try:
                self._ask_scheduler(partial(self.client.register_plugin, plugin, name=name))
            except JitvizError:
                raise
            except Exception as error:
                self.check()
                # A worker that dies meanwhile breaks the broadcast.
                if not (tries_left and isinstance(error, OSError)):
                    raise ClusterError(f"cannot deploy {module}: {error!r}. {_SAME}") from error
            else:
                return

    def uninstall(self, module: str) -> None:
        remove = partial(self.client.unregister_worker_plugin, plugin_name(self.name, module))
        with suppress(Exception):  # where that fails, the module is gone or out of reach
            self._ask_scheduler(remove, self._timeout)

    def _ask_scheduler(self, method: Callable[[], Any], timeout: float | None = None) -> None:
        """Call a method of the client, and stop waiting if the scheduler is lost."""

        async def ask() -> None:
            async with asyncio.timeout(timeout):
                await method()

        if not self.reachable:
            raise self._lost()
        asking = self._spawn(ask())
        try:
            while not wait([asking], _WATCH_INTERVAL).done:
                if not self.reachable:
                    raise self._lost()
            asking.result()
        finally:
            asking.cancel()

    def cancel_all(self) -> int:
        return sum(future.cancel() for future, _ in self._unfinished())

    def close(self) -> None:
        self.closed = True
        self._watching.cancel()
        self._fail_all(lambda: ClusterError("the cluster was closed before this call had ended"))
        self._finishers.shutdown(wait=False)
        if self.client.status == "running":
            self.client.unsubscribe_topic(self.name)

    def _spawn(self, coroutine: Any) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.client.loop.asyncio_loop)

    async def _await(
        self, task: Any, future: Future[Any], request: Request, timeout: float | None
    ) -> None:
        entry = request.entry
        try:
            async with asyncio.timeout(timeout):
                data = await task
        except Exception as error:
            self._hand_over(self._fail, future, entry, self._blame_cluster(error, entry, timeout))
        else:
            self._hand_over(self._finish, future, request, data)
        finally:
            task.release()  # which cancels it, if it has not run

    def _hand_over(self, function: Callable[..., None], *args: Any) -> None:
        with suppress(RuntimeError):  # closing has ended every call already
            self._finishers.submit(function, *args)

    def _finish(self, future: Future[Any], request: Request, data: bytes) -> None:
        entry = request.entry
        if future.done():
            return
        try:
            reply = unpack_reply(data)
            # The clocks of other machines may be off.
            started = max(entry.submitted, min(reply.started, time.time() - reply.seconds))
            entry.worker, entry.started, entry.seconds = reply.worker, started, reply.seconds
            if reply.failure:
                error, entry.blame = request.explain(reply.failure)
                error.add_note(f"It was call {entry.number}, on worker {reply.worker}.")
                raise error
            result = request.finish(reply.value)
        except Exception as error:
            self._fail(future, entry, error)
        else:
            self.log.update(entry, State.DONE, result=describe(reply.value))
            with suppress(InvalidStateError):  # it was cancelled meanwhile
                future.set_result(result)

    def _fail(self, future: Future[Any], entry: Entry, error: Exception) -> None:
        blame = entry.blame or entry.site_stack()
        self.log.update(entry, State.FAILED, error=str(error), blame=blame, **_stopped(entry))
        with suppress(InvalidStateError):
            future.set_exception(error)

    def _on_done(self, future: Future[Any], entry: Entry) -> None:
        with self._lock:
            del self._open[entry.number]
        if future.cancelled():
            self.log.update(entry, State.CANCELLED, **_stopped(entry))
            future.set_running_or_notify_cancel()  # or `concurrent.futures.wait` would not see it

    def _blame_cluster(self, cause: Exception, entry: Entry, timeout: float | None) -> Exception:
        error: Exception
        where = f"\n{entry.site_stack() or ''}".rstrip()
        if isinstance(cause, KilledWorker):
            error = BackendError(
                f"{entry.target} was running each time that a worker died, last on "
                f"{cause.last_worker.address}. It may need more memory than a worker has.{where}"
            )
        elif self.client.status != "running":
            error = self._lost()
        elif isinstance(cause, TimeoutError) and timeout is not None:
            error = self.timed_out(entry.target, timeout, where)
        elif isinstance(cause, CancelledError):
            error = ClusterError(f"Dask cancelled {entry.target}: {cause}{where}")
        else:
            error = ClusterError(f"Dask could not run {entry.target}: {cause!r}{where}\n{_SAME}")
        error.__cause__ = cause
        return error

    def timed_out(self, what: str, timeout: float, where: str = "") -> CallTimeout:
        hint = "" if self.workers else " The cluster has no workers."
        return CallTimeout(
            f"{what} did not end within {timeout:g} s, and was cancelled.{hint}{where}"
        )

    def _lost(self) -> ClusterError:
        silence = f"has not answered for {self._timeout:g} s"
        cause = silence if self.client.status == "running" else "is gone"
        return ClusterError(
            f"the scheduler at {self.address} {cause}. Check it, and connect again."
        )

    def _on_running(self, event: tuple[float, list[Any]]) -> None:
        number, worker, started = event[1]
        if found := self._open.get(number):
            entry = found[1]
            started = max(entry.submitted, min(started, time.time()))
            self.log.update(entry, State.RUNNING, worker=worker, started=started)

    async def _watch(self) -> None:
        """Follow the workers, and notice a scheduler that hangs with its connection open."""
        while self.client.status != "closed":
            await asyncio.sleep(_WATCH_INTERVAL)
            try:
                async with asyncio.timeout(self._timeout):
                    identity = await self.client.scheduler.identity(n_workers=-1)
            except TimeoutError:
                self.silent = True
                self._hand_over(self._fail_all, self._lost)
            except Exception:  # Dask cancels the tasks of a broken connection itself
                self.workers = {}
            else:
                self.silent, self.workers = False, _workers_in(identity)
                self._requeue_orphans()

    def _requeue_orphans(self) -> None:
        for _, entry in self._unfinished():
            if entry.state is State.RUNNING and entry.worker not in self.workers:
                self.log.update(entry, State.PENDING, worker=None, started=None)

    def _fail_all(self, make_error: Callable[[], Exception]) -> None:
        for future, entry in self._unfinished():
            self._fail(future, entry, make_error())

    def _unfinished(self) -> list[tuple[Future[Any], Entry]]:
        with self._lock:
            return list(self._open.values())


def _workers_in(identity: dict[str, Any]) -> dict[str, int]:
    """The number of threads of each worker, by its address."""
    return {address: worker["nthreads"] for address, worker in identity["workers"].items()}


def _stopped(entry: Entry) -> dict[str, float]:
    """The time of a call that ends here while it is running there."""
    unfinished = entry.started is not None and entry.seconds is None
    return {"seconds": time.time() - (entry.started or 0)} if unfinished else {}
