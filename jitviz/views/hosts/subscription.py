"""What one widget or tab has been sent of a feed."""

from collections.abc import Callable

from jitviz.views.feed import Cursor, Data, Feed


def state_of(feed: Feed) -> tuple[bool, object]:
    # Read in this order, the last change is not missed.
    return feed.running, feed.version()


class Subscription:
    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.sequence = 0  # the number of updates so far
        self.restart()

    def restart(self) -> None:
        """Make the next update a snapshot."""
        self._cursor: Cursor = None
        self._state: object = None

    def poll(self, send: Callable[[Data, bool], None]) -> bool:
        """Call `send` with what is new, and whether it is a snapshot. True if more may come."""
        running, _ = state = state_of(self.feed)
        if state != self._state or self._is_behind():
            if self._cursor is not None and self.feed.has_restarted(self._cursor):
                self._cursor = None
            fresh = self._cursor is None
            data, cursor = self.feed.read(self._cursor)
            self.restart()  # in case an interrupt lands before the update is sent
            self.sequence += 1
            send(data, fresh)
            self._cursor, self._state = cursor, state
        return running or self._is_behind()

    def _is_behind(self) -> bool:
        return self._cursor is not None and self.feed.behind(self._cursor)
