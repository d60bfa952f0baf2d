"""The side panel's rows. They are read mid-cell, so each takes only what is at hand.

Each kind of object has its package imported only once there is such an object.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jitviz.views.base.source_table import clean
from jitviz.views.feed import Data
from jitviz.views.lab.objects import Listed, find_all

if TYPE_CHECKING:
    from jitviz.lowering.module import LoweredModule
    from jitviz.lowering.torch_compile.function import CompiledFunction
    from jitviz.rpc.cluster import Cluster
    from jitviz.traces.trace import Trace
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
    counters = lazy.counters() if lazy else {}
    return {"rows": rows, "unlisted": counts.total() - len(rows), "counters": counters}


def _row(item: Listed) -> Data | None:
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
    from jitviz.traces.trace import data_of

    graph = trace.state.graph
    if graph is None:
        return None
    scope = data_of(trace).progress.running_scope()
    lineage = scope.lineage() if scope else ()
    scopes = [(clean(outer.name), clean(outer.type_name)) for outer in lineage if outer.parent]
    inner = len(graph.scopes) - 1
    running = "backward" if trace.state.stage else "running"
    return {
        "title": graph.name or "trace",
        "state": running if trace.running else None if trace.error is None else "failed",
        "counters": {"node": len(graph)} | ({"scope": inner} if inner else {}),
        "scopes": scopes[:_MOST_SCOPES][::-1],
    }


def _cache(cache: TrieCache) -> Data:
    from jitviz.trie.cache import status_of

    status = status_of(cache)
    counters = {"node": len(cache), "hit": status.hits, "miss": status.misses}
    return {"title": "Trie cache", "counters": counters, "empty": not len(cache)}


def _watch(watch: Watch) -> Data:
    from jitviz.trie.watch.watch import stepper_of

    stepper = stepper_of(watch)
    hits, misses = stepper.totals()
    counters = {"step": len(stepper.log), "node": len(watch.cache), "hit": hits, "miss": misses}
    return {"title": "Watch", "state": "running" if stepper.running else None, "counters": counters}


def _lowered(module: LoweredModule) -> Data:
    from jitviz.lowering.module import lowering_of  # loaded, since there is a module

    table = lowering_of(module).table
    counters = {"kernel": len(table.kernels), "handle": len(table.places)}
    return {"title": f"{table.type_name}, {module.precision}", "counters": counters}


def _compiled(function: CompiledFunction) -> Data:
    from jitviz.lowering.debug.info import table_of

    table = table_of(function.debug_info)
    counters = {"kernel": len(table.kernels), "handle": len(table.places)}
    return {"title": f"{table.type_name}, torch.compile", "counters": counters}


def _cluster(cluster: Cluster) -> Data:
    from jitviz.rpc.cluster import caller_of

    dispatcher = caller_of(cluster).dispatcher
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
    "CompiledFunction": _compiled,
    "Cluster": _cluster,
}
