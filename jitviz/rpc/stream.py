"""Many calls in order, with only a few of them under way at a time."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, wait
from operator import length_hint
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from jitviz.rpc.dispatch import Dispatcher

Item = TypeVar("Item")
Result = TypeVar("Result")

# Enough to keep each thread busy while replies and new calls are on their way.
_CALLS_PER_THREAD = 4
_FEWEST_CALLS = 8
_PROGRESS_AFTER = 1.0


def stream(
    dispatcher: "Dispatcher",
    submit: Callable[[Item, int], Future[Result]],
    samples: Iterable[Item],
    title: str,
    timeout: float | None = None,
    progress: bool = False,
) -> Generator[Result, None, None]:
    """Yield each sample's result. An error, an interrupt or closing cancels what is under way.

    `submit` takes a sample and its index.
    """
    from tqdm.auto import tqdm

    deadline = None if timeout is None else time.monotonic() + timeout
    under_way: deque[Future[Result]] = deque()
    total, done = length_hint(samples) or None, 0
    # Cancelling the calls is not enough: all may have ended, while the next sample is being read.
    cancelled = threading.Event()

    def check_cancelled() -> None:
        if cancelled.is_set():
            raise CancelledError(f"the map of {title} was cancelled at sample {done}")

    def next_result() -> Result:
        nonlocal done
        check_cancelled()
        future = under_way[0]
        left = None if deadline is None else max(deadline - time.monotonic(), 0)
        if not wait([future], left).done:
            raise dispatcher.timed_out(f"the map of {title}, at sample {done},", timeout or 0)
        check_cancelled()
        if error := future.exception():
            error.add_note(f"It was sample {done}.")
        result = under_way.popleft().result()
        done += 1
        bar.update()
        return result

    options = {"desc": title, "unit": "call", "delay": _PROGRESS_AFTER, "leave": False}
    with tqdm(total=total, disable=not progress, **options) as bar:
        try:
            dispatcher.streams.add(cancelled)
            for index, sample in enumerate(samples):
                check_cancelled()
                try:
                    under_way.append(submit(sample, index))
                except Exception as error:
                    error.add_note(f"It was sample {index}.")
                    raise
                threads = sum(dispatcher.link.workers.values())
                while len(under_way) >= max(_FEWEST_CALLS, threads * _CALLS_PER_THREAD):
                    yield next_result()
            while under_way:
                yield next_result()
        finally:
            dispatcher.streams.discard(cancelled)
            for future in under_way:
                future.cancel()
