"""Sending messages as Dask tasks, and turning whatever becomes of them into futures."""

from __future__ import annotations

import asyncio
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import dask.config
from distributed import Client, KilledWorker
from distributed import Future as Task

from jitviz.errors import BackendError
from jitviz.rpc.errors import CallTimeout, ClusterError, check_timeout
from jitviz.rpc.link import SAME_RELEASES, Link
from jitviz.rpc.log import CallLog, LoggedCall, Request, State
from jitviz.rpc.message import unpack_reply
from jitviz.rpc.script_call import describe
from jitviz.rpc.worker import serve

_SMALL_MESSAGE = 2**20
# A Dask client sends a batch at most every 10 ms. A release that went alone would make the next
# call wait for the batch after it, so it goes with that call, or after this many seconds.
_RELEASE_DELAY = 0.1


class Dispatcher:
    """Coroutines on the client's event loop wait for the tasks, so no thread is held for one."""

    def __init__(self, client: Client, timeout: float) -> None:
        self.client = client
        self.name = secrets.token_hex(6)
        self.log = CallLog()
        self.closed = False
        self.streams: set[threading.Event] = set()  # one for each `map` under way, to cancel it
        # Several threads change it, so loops go over a copy.
        self._open: dict[int, tuple[Future[object], LoggedCall]] = {}
        self._fetched: deque[Task[bytes]] = deque()
        # Decoding, and the user's callbacks, must not hold up the event loop.
        self._finishers = ThreadPoolExecutor(4, "jitviz-replies")
        client.subscribe_topic(self.name, self._on_running)
        self.link = Link(client, timeout, self._on_workers, self._on_silence)

    def check(self, timeout: float | None = None) -> None:
        if timeout is not None:
            check_timeout(timeout)
        if self.closed:
            raise ClusterError("this cluster is closed: call jv.rpc.connect again")

    def send(self, request: Request, timeout: float | None) -> Future[object]:
        self.check()
        entry, message, request.message = request.entry, request.message, b""
        entry.sent_bytes = len(message)
        self.log.add(entry)
        future: Future[object] = Future()
        # Dask groups its time estimates by the key's start.
        key = f"jitviz.{entry.target}-{self.name}-{entry.number}"
        self._open[entry.number] = future, entry
        # No callback holds the future: a cycle would keep each result until the next collection.
        future.add_done_callback(lambda ended: self._on_done(ended, entry))
        try:
            self.link.check()
            self._release_fetched()
            with _allowing(len(message)):
                task = self.client.submit(serve, message, self.name, entry.number, key=key)
        except Exception as error:
            self._fail(future, entry, self._blame_cluster(error, entry, None))
            return future
        waiting = self.link.spawn(self._await(task, future, request, timeout))
        future.add_done_callback(lambda _: waiting.cancel())
        return future

    def cancel_all(self) -> int:
        for cancelled in self.streams.copy():
            cancelled.set()
        return sum(future.cancel() for future, _ in self._open.copy().values())

    def close(self) -> None:
        self.closed = True
        self.link.close()
        self._release_fetched()
        self._fail_all(lambda: ClusterError("the cluster was closed before this call had ended"))
        self._finishers.shutdown(wait=False)
        if self.client.status == "running":
            self.client.unsubscribe_topic(self.name)

    async def _await(
        self, task: Task[bytes], future: Future[object], request: Request, timeout: float | None
    ) -> None:
        entry, fetching = request.entry, None
        try:
            async with asyncio.timeout(timeout):
                await task.exception()  # which waits for its end
                # Dask fetches all ready results in one request. Cancelling that would take the
                # others with it, and can leave the client unable to fetch ever again.
                fetching = asyncio.ensure_future(task)
                fetching.add_done_callback(partial(self._on_fetched, task))
                data = await asyncio.shield(fetching)
        except (Exception, asyncio.CancelledError) as error:
            if not future.done():
                blamed = self._blame_cluster(error, entry, timeout)
                self._hand_over(self._fail, future, entry, blamed)
        else:
            self._hand_over(self._finish, future, request, data)
        finally:
            if fetching is None:
                task.release()  # which cancels it, if it has not run

    def _on_fetched(self, task: Task[bytes], fetching: asyncio.Future[bytes]) -> None:
        self._fetched.append(task)
        fetching.get_loop().call_later(_RELEASE_DELAY, self._release_fetched)
        if not fetching.cancelled():
            fetching.exception()  # or asyncio would log it, where the call has ended meanwhile

    def _release_fetched(self) -> None:
        with suppress(IndexError):
            while True:
                self._fetched.popleft().release()

    def _hand_over(self, function: Callable[..., None], *args: object) -> None:
        with suppress(RuntimeError):  # closing has ended every call already
            self._finishers.submit(function, *args)

    def _finish(self, future: Future[object], request: Request, data: bytes) -> None:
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

    def _fail(self, future: Future[object], entry: LoggedCall, error: Exception) -> None:
        self.log.fail(entry, error)
        with suppress(InvalidStateError):
            future.set_exception(error)

    def _on_done(self, future: Future[object], entry: LoggedCall) -> None:
        del self._open[entry.number]
        if future.cancelled():
            self.log.update(entry, State.CANCELLED)
            future.set_running_or_notify_cancel()  # or `concurrent.futures.wait` would not see it

    def _blame_cluster(
        self, cause: BaseException, entry: LoggedCall, timeout: float | None
    ) -> Exception:
        error: Exception
        where = f"\n{entry.site_stack() or ''}".rstrip()
        if isinstance(cause, KilledWorker):
            error = BackendError(
                f"{entry.target} was running each time that a worker died, last on "
                f"{cause.last_worker.address}. It may need more memory than a worker has.{where}"
            )
        elif not self.link.reachable:
            error = self.link.lost()
        elif isinstance(cause, TimeoutError) and timeout is not None:
            error = self.timed_out(entry.target, timeout, where)
        elif isinstance(cause, CancelledError | asyncio.CancelledError):
            error = ClusterError(f"Dask cancelled {entry.target}: {cause}{where}")
        elif isinstance(cause, OSError):
            error = ClusterError(f"a connection broke during {entry.target}: {cause}{where}")
        else:
            text = f"Dask could not run {entry.target}: {cause!r}{where}"
            error = ClusterError(f"{text}\n{SAME_RELEASES}")
        error.__cause__ = cause
        return error

    def timed_out(self, what: str, timeout: float, where: str = "") -> CallTimeout:
        hint = "" if self.link.workers else " The cluster has no workers."
        text = f"{what} did not end within {timeout:g} s, and was cancelled."
        return CallTimeout(text + hint + where)

    def _on_running(self, event: tuple[float, list[Any]]) -> None:
        number, worker, started = event[1]
        if found := self._open.get(number):
            entry = found[1]
            started = max(entry.submitted, min(started, time.time()))
            self.log.update(entry, State.RUNNING, worker=worker, started=started)

    def _on_workers(self) -> None:
        for _, entry in self._open.copy().values():
            if entry.state is State.RUNNING and entry.worker not in self.link.workers:
                self.log.update(entry, State.PENDING, worker=None, started=None)

    def _on_silence(self) -> None:
        self._hand_over(self._fail_all, self.link.lost)

    def _fail_all(self, make_error: Callable[[], Exception]) -> None:
        for future, entry in self._open.copy().values():
            self._fail(future, entry, make_error())


def _allowing(size: int) -> AbstractContextManager[object]:
    """Dask would advise scattering a large message, which a worker's death could then lose."""
    if size <= _SMALL_MESSAGE:
        return nullcontext()
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": 2 * size})
