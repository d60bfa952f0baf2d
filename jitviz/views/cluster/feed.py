"""The feed of a cluster: its workers, and each call as it starts and ends."""

import time
from html import escape

from jitviz.errors import UsageError
from jitviz.ir import Frame, Origin
from jitviz.rpc.cluster import Cluster, caller_of
from jitviz.rpc.log import LoggedCall, Site, State
from jitviz.views.base.source_table import clean, excerpt
from jitviz.views.feed import Data, Feed

MOST_SHOWN_CALLS = 5000
MOST_STORED_CALLS = 1000
MOST_PICTURED_CALLS = 400
LONGEST_ERROR = 4000
CONTEXT_LINES = 3
MOST_FRAMES = 8

_COLOURS = {State.DONE: "#22a06b", State.FAILED: "#e5484d", State.RUNNING: "#3b82f6"}


class ClusterFeed(Feed):
    kind = "cluster"

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._dispatcher = caller_of(cluster).dispatcher
        self._log, self._link = self._dispatcher.log, self._dispatcher.link
        self._sites: dict[Site | None, Data | None] = {}

    @property
    def running(self) -> bool:
        return not self._dispatcher.closed

    def version(self) -> object:
        # The bar of a running call grows.
        tick = int(time.monotonic() * 4) if self._log.counts[State.RUNNING] else 0
        maps = len(self._dispatcher.streams)
        return self._log.version, maps, self._link.workers, self._link.reachable, tick

    def read(self, cursor: int | None = None) -> tuple[Data, int]:
        entries, version = self._log.since(cursor or 0)
        return self._data(entries, MOST_SHOWN_CALLS), version

    def summary(self) -> str:
        return repr(self.cluster)

    def stored(self) -> Data:
        return self._data(self._log.since(0)[0], MOST_STORED_CALLS)

    def overview(self) -> Data:
        return self._data(self._log.since(0)[0], MOST_STORED_CALLS // 20)

    def picture(self) -> str:
        calls = [call for call in self._log.since(0)[0] if call.started][-MOST_PICTURED_CALLS:]
        lanes = list(dict.fromkeys([*self._link.workers, *(call.worker for call in calls)]))
        first = min((call.started or 0 for call in calls), default=0)
        last = max(((call.started or 0) + (call.seconds or 0) for call in calls), default=0)
        scale = 460 / max(last - first, 1e-6)
        shapes = [f'<text y="14">{escape(self.summary())}</text>']
        for row, lane in enumerate(lanes):
            shapes.append(f'<text y="{38 + 22 * row}">{escape(lane or "")}</text>')
        for call in calls:
            x, y = 170 + ((call.started or 0) - first) * scale, 26 + 22 * lanes.index(call.worker)
            shapes.append(
                f'<rect x="{x:.1f}" y="{y}" width="{max((call.seconds or 0) * scale, 1):.1f}" '
                f'height="16" fill="{_COLOURS.get(call.state, "#888")}"/>'
            )
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{28 + 22 * len(lanes)}" '
            f'font-family="sans-serif" font-size="12" fill="#888">{"".join(shapes)}</svg>'
        )

    def check_selection(self, ids: list[int]) -> None:
        for number in ids:
            if not 0 <= number < self._log.total:
                raise UsageError(f"no call {number}: this cluster has had {self._log.total:,}")

    def on_cancel(self) -> int:
        return self.cluster.cancel()

    def _data(self, entries: list[LoggedCall], most: int) -> Data:
        """With the `most` newest calls, and some failures from before them."""
        failed = [entry for entry in entries[:-most] if entry.state is State.FAILED]
        dispatcher = self._dispatcher
        status = "closed" if dispatcher.closed else "open" if self._link.reachable else "lost"
        return {
            "name": dispatcher.name,
            "maps": len(dispatcher.streams),
            "address": self._link.address,
            "status": status,
            "workers": self._link.workers,
            "counts": {state.value: count for state, count in self._log.counts.items()},
            "now": time.time(),
            "calls": [self._row(entry) for entry in failed[-most // 10 :] + entries[-most:]],
        }

    def _row(self, entry: LoggedCall) -> Data:
        if entry.site not in self._sites:
            stack = entry.site_stack()
            self._sites[entry.site] = _frame_data(stack.frame, context=0) if stack else None
        frames = [f for f in entry.blame or () if f.source.origin is not Origin.FRAMEWORK]
        # However deep in a library it failed, the user's own line is among those that are sent.
        own = [frame for frame in frames if frame.source.origin is Origin.USER][:1]
        frames = list(dict.fromkeys(frames[:MOST_FRAMES] + own))
        return {
            "id": entry.number,
            "sample": entry.sample,
            "target": clean(entry.target),
            "detail": entry.detail,
            "arguments": [(clean(name), clean(text)) for name, text in entry.arguments],
            "bytes": entry.sent_bytes,
            "state": entry.state,
            "worker": entry.worker,
            "submitted": entry.submitted,
            "started": entry.started,
            "seconds": entry.seconds,
            "result": clean(entry.result),
            "error": clean(entry.error[:LONGEST_ERROR]),
            "site": self._sites[entry.site],
            "blame": [_frame_data(frame, CONTEXT_LINES) for frame in frames],
        }


def _frame_data(frame: Frame, context: int) -> Data:
    own = frame.source.origin is Origin.USER
    return excerpt(frame, context) | {"own": own, "function": clean(frame.function)}
