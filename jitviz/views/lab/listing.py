"""The side panel's rows. They are read mid-cell, so each takes only what is at hand."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jitviz.views.feed import Data
from jitviz.views.lab.objects import Found, find_all
from jitviz.views.source_table import clean

if TYPE_CHECKING:
    from jitviz.capture.trace import Trace
    from jitviz.lowering.module import LoweredModule
    from jitviz.rpc.cluster import Cluster
    from jitviz.trie.cache import TrieCache
    from jitviz.trie.watch.watch import Watch

MOST_ROWS = 40  # of one kind
_MOST_SCOPES = 30
_LONGEST_TEXT = 200


def listing() -> Data:
    rows = []
    counts: Counter[str] = Counter()
    for item in sorted(find_all(), key=lambda item: not item.names):
        if item.is_outdated and not item.names:
            continue
        if counts[item.kind] >= MOST_ROWS and not getattr(item.obj, "running", False):
            counts[item.kind] += 1
        elif row := _row(item):
            counts[item.kind] += 1
            rows.append(row)
    lazy = sys.modules.get("jitviz.trie.counters")
    return {
        "rows": rows,
        "unlisted": counts.total() - len(rows),
        "counters": lazy.counters() if lazy else {},
    }


def _row(item: Found) -> Data | None:
    try:
        about = _DESCRIBERS.get(item.kind, _other)(item.obj)
    except Exception:  # its constructor has failed, or is still running in the cell
        return None
    if about is None or (about.pop("empty", False) and not item.names):
        return None
    name = item.names[0] if item.names else None
    blank: Data = {"state": None, "counters": {}, "scopes": []}
    title = clean(about["title"])[:_LONGEST_TEXT]
    return blank | about | {"kind": item.kind, "key": item.key, "name": name, "title": title}


def _trace(trace: Trace) -> Data | None:
    graph = trace.state.graph
    if graph is None:
        return None
    scope = trace._open_scope()
    scopes = [
        (clean(outer.name), clean(outer.type_name))
        for outer in (scope.lineage() if scope else ())
        if outer.parent
    ]
    inner = len(graph.scopes) - 1
    running = "backward" if trace.state.stage else "running"
    return {
        "title": graph.name or "trace",
        "state": running if trace.running else None if trace.error is None else "failed",
        "counters": {"node": len(graph)} | ({"scope": inner} if inner else {}),
        "scopes": scopes[:_MOST_SCOPES][::-1],
    }


def _cache(cache: TrieCache) -> Data:
    counters = {"node": len(cache), "hit": cache._hits, "miss": cache._inserted}
    return {"title": "Trie cache", "counters": counters, "empty": not len(cache)}


def _watch(watch: Watch) -> Data:
    hits, misses = watch._stepper.totals()
    counters = {"step": len(watch._stepper.log), "node": len(watch.cache)}
    counters |= {"hit": hits, "miss": misses}
    return {"title": "Watch", "state": "running" if watch._running else None, "counters": counters}


def _lowered(module: LoweredModule) -> Data:
    info = module.debug_info
    return {
        "title": f"{module._recipe.type_name}, {module.precision}",
        "counters": {"kernel": len(info._kernels), "handle": len(info._map or ())},
    }


def _cluster(cluster: Cluster) -> Data:
    dispatcher = cluster._dispatcher
    link, calls = dispatcher.link, dispatcher.log.counts.copy()
    states = {state.value: count for state, count in calls.items() if count}
    busy = "running" if states.keys() & {"running", "pending"} else None
    return {
        "title": link.address,
        "state": "closed" if dispatcher.closed else busy if link.reachable else "lost",
        "counters": {"worker": 0 if dispatcher.closed else len(link.workers)} | states,
    }


def _other(obj: object) -> Data:
    return {"title": repr(obj).partition("\n")[0].removeprefix("<").removesuffix(">")}


_DESCRIBERS: dict[str, Callable[[Any], Data | None]] = {
    "Trace": _trace,
    "TrieCache": _cache,
    "Watch": _watch,
    "LoweredModule": _lowered,
    "Cluster": _cluster,
}
