"""The feeds of the extension's open tabs. A tab pulls what is new, at its own pace."""

import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jitviz.errors import UsageError
from jitviz.views.feed import Data, Json
from jitviz.views.hosts.subscription import Subscription
from jitviz.views.lab.objects import Listed, find
from jitviz.views.registry import feed_of

if TYPE_CHECKING:
    from jitviz.views.widget import LiveView

# A browser that is closed says nothing, and its feeds would keep their objects alive.
UNREAD_SECONDS = 30


@dataclass
class _Tab:
    listed: Listed
    subscription: Subscription
    read_at: float = 0.0


class Tabs:
    def __init__(self) -> None:
        self._tabs: dict[str, _Tab] = {}

    def read(self, tab: str, name: str | None, key: str | None, sequence: int) -> Data | None:
        """What has changed since the reply with this `sequence`, or None if the object is gone."""
        if (found := find(name, key)) is None:
            self.close(tab)
            return None
        known = self._tabs.get(tab)
        if not known or known.listed.key != found.key or known.subscription.sequence != sequence:
            known = self._tabs[tab] = _Tab(found, Subscription(feed_of(found.obj)))
        known.read_at = time.monotonic()
        subscription = known.subscription
        reply: Data = {"key": found.key, "kind": subscription.feed.kind}
        subscription.poll(lambda data, fresh: reply.update(data=data, fresh=fresh))
        widget = _widget_of(known.listed.obj)
        return reply | {"sequence": subscription.sequence, "selection": widget and widget.selection}

    def close(self, tab: str) -> None:
        self._tabs.pop(tab, None)

    def drop_unread(self) -> None:
        for tab, known in self._tabs.copy().items():
            if time.monotonic() - known.read_at > UNREAD_SECONDS:
                self.close(tab)

    def ask(self, tab: str, name: str, args: Data) -> Json:
        if (known := self._tabs.get(tab)) is None:
            raise UsageError("the kernel no longer has this object")
        return known.subscription.feed.answer(name, args)

    def select(self, tab: str, key: str, ids: list[int]) -> None:
        """Pass a tab's selection on to the object's widget, unless the tab has moved on."""
        known = self._tabs.get(tab)
        if known and known.listed.key == key and (widget := _widget_of(known.listed.obj)):
            widget.selection = ids


def _widget_of(obj: object) -> "LiveView | None":
    open_view_of = getattr(sys.modules.get("jitviz.views.widget"), "open_view_of", None)
    return open_view_of(obj) if open_view_of else None
