"""The feeds of the extension's open tabs. A tab pulls what is new, at its own pace."""

import sys
import time
from dataclasses import dataclass
from typing import Any

from jitviz.errors import UsageError
from jitviz.views.feed import Data, Feed
from jitviz.views.lab.objects import find
from jitviz.views.registry import feed_of

# A browser that is closed says nothing, and its feeds would keep their objects alive.
UNREAD_SECONDS = 30


@dataclass
class _Tab:
    subject: object
    key: str
    feed: Feed
    cursor: Any = None
    version: object = None
    sequence: int = 0
    read_at: float = 0.0


class Tabs:
    def __init__(self) -> None:
        self._tabs: dict[str, _Tab] = {}

    def read(self, tab: str, name: str | None, key: str | None, sequence: int) -> Data | None:
        """What has changed since the reply with this `sequence`, or None if the object is gone."""
        found = find(name, key)
        if found is None:
            self.close(tab)
            return None
        known = self._tabs.get(tab)
        if known is None or known.key != found.key or known.sequence != sequence:
            known = self._tabs[tab] = _Tab(found.obj, found.key, feed_of(found.obj))
        known.read_at = time.monotonic()
        feed = known.feed
        reply: Data = {"key": known.key, "kind": feed.kind}
        # Read in this order, the last change is not missed.
        version = (feed.running, feed.version())
        if version != known.version or (known.cursor is not None and feed.behind(known.cursor)):
            reply["fresh"] = known.cursor is None
            reply["data"], known.cursor = feed.read(known.cursor)
            known.version = version
            known.sequence += 1
        widget = _widget_of(known.subject)
        return reply | {"sequence": known.sequence, "selection": widget and widget.selection}

    def close(self, tab: str) -> None:
        self._tabs.pop(tab, None)

    def drop_unread(self) -> None:
        for tab, known in self._tabs.copy().items():
            if time.monotonic() - known.read_at > UNREAD_SECONDS:
                self.close(tab)

    def ask(self, tab: str, name: str, args: Data) -> Any:
        if (known := self._tabs.get(tab)) is None:
            raise UsageError("the kernel no longer has this object")
        return known.feed.answer(name, args)

    def select(self, tab: str, key: str, ids: list[int]) -> None:
        """Pass a tab's selection on to the object's widget, unless the tab has moved on."""
        known = self._tabs.get(tab)
        if known and known.key == key and (widget := _widget_of(known.subject)):
            widget.selection = ids


def _widget_of(obj: object) -> Any:
    open_view_of = getattr(sys.modules.get("jitviz.views.widget"), "open_view_of", None)
    return open_view_of(obj) if open_view_of else None
