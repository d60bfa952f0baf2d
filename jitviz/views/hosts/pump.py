"""The one background thread that keeps live views up to date. It ends when none is live."""

import logging
import threading
import time
from collections.abc import Callable

INTERVAL = 0.1
# Polling holds the interpreter lock, and the browser then works several times as long. So
# after costly work it rests this many times as long.
REST_FACTOR = 150
LONGEST_REST = 2.0
# Each update also makes the browser draw, on cores that the cell may want. So as a run goes on,
# the rest grows by this factor, up to this many seconds.
SLOWING, SLOWEST = 1.5, 0.6

# A poll sends what is new, and returns whether to call it again.
Poll = Callable[[], bool]

_lock = threading.Lock()
_polls: dict[Poll, object] = {}
_thread: threading.Thread | None = None
_interval = INTERVAL
_has_new_poll = threading.Event()  # which cuts a long rest short


def rest_after(seconds: float) -> float:
    """How long to leave the cell alone after work that took this much processor time."""
    return min(max(INTERVAL, seconds * REST_FACTOR), LONGEST_REST)


def start(poll: Poll) -> None:
    global _thread, _interval
    with _lock:
        if poll not in _polls:
            _has_new_poll.set()
        _polls[poll], _interval = object(), INTERVAL
        if _thread is None or not _thread.is_alive():
            _thread = threading.Thread(target=_run, name="jitviz-views", daemon=True)
            _thread.start()


def stop(poll: Poll) -> None:
    with _lock:
        _polls.pop(poll, None)


def _run() -> None:
    global _thread, _interval
    rest = INTERVAL
    while True:
        _has_new_poll.wait(rest - INTERVAL)
        time.sleep(INTERVAL)
        _has_new_poll.clear()
        started = time.thread_time()
        _poll_all()
        with _lock:
            _interval = min(_interval * SLOWING, SLOWEST)
            rest = max(_interval, rest_after(time.thread_time() - started))
            if not _polls:
                _thread = None
                return


def _poll_all() -> None:
    with _lock:
        polls = list(_polls.items())
    for poll, ticket in polls:
        try:
            again = poll()
        except Exception:
            logging.getLogger("jitviz").exception("a live view stopped updating")
            again = False
        with _lock:
            # A new ticket means that the poll was started anew while it ran.
            if not again and _polls.get(poll) is ticket:
                del _polls[poll]
