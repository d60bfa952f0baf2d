"""`jv.mark_step`."""

from jitviz.trie.cache import THREAD
from jitviz.trie.lazy.queue import QUEUE


def mark_step() -> None:
    """End a step: run pending lazy work, and return the cursor to the trie's root."""
    try:
        QUEUE.flush()
    finally:
        THREAD.own.reset_current()
        for stepper in THREAD.steppers:
            stepper.end_step()
