"""The feeds of a `TrieCache` and of a `Watch`."""

from bisect import bisect_left

import numpy as np

from jitviz.errors import UsageError
from jitviz.ir import Frame
from jitviz.trie.cache import TrieCache, TrieNode, dot_of, status_of
from jitviz.trie.folding import Chain, FoldedTrie, chain_from, op_of
from jitviz.trie.op import TrieOp
from jitviz.trie.watch import report
from jitviz.trie.watch.differences import producer_of, settings_of, short_name
from jitviz.trie.watch.stepper import Stepper
from jitviz.trie.watch.watch import Watch, stepper_of
from jitviz.views.base.source_table import excerpt
from jitviz.views.dot import printable
from jitviz.views.feed import Data, Feed, Json
from jitviz.views.trace.feed import TraceFeed
from jitviz.views.trie import picture
from jitviz.views.trie.training import add_norms, training_data

# How many ops a snapshot lists, in all and for one chain. The view asks for the others.
_LISTED_OPS, _PAGE = 1600, 200
_OPS_IN_A_BOX = 4
_MOST_INPUTS = 12
_MOST_FINDINGS = 30
_CONTEXT_LINES = 3
_PICTURE_CHAINS = 16
_MOST_BARS = 240


class _Sites:
    """Source lines with their surroundings, each sent once."""

    def __init__(self) -> None:
        self.table: list[Data] = []
        self._index: dict[tuple[str, int], int] = {}

    def add(self, frame: Frame | None) -> int | None:
        if frame is None:
            return None
        if (frame.file, frame.line) not in self._index:
            self._index[frame.file, frame.line] = len(self.table)
            self.table.append(excerpt(frame, _CONTEXT_LINES))
        return self._index[frame.file, frame.line]


def _rows(nodes: list[TrieNode], sites: _Sites) -> list[Json]:
    return [
        (node.unique_id, short_name(op_of(node).op), node.hit_counter, sites.add(op_of(node).site))
        for node in nodes
    ]


def _key(op: TrieOp) -> list[tuple[str, str]]:
    """What a hit must match, a row for each part."""
    rows = [("op", op.op)]
    for number, value in enumerate(op.operands[:_MOST_INPUTS]):
        rows += [(f"input {number}", str(value.type)), (f"input {number} is", producer_of(value))]
    return rows + [(name, printable(text, 120)) for name, text in settings_of(op).items()]


class TrieFeed(Feed):
    kind = "trie"

    def __init__(self, cache: TrieCache) -> None:
        self.cache = cache
        self._opened: list[int] = []  # a chain's id for each time that more branches were asked for

    @property
    def running(self) -> bool:
        # Nothing tells when a thread's lazy loop starts or ends.
        return status_of(self.cache).has_thread

    def version(self) -> object:
        cache = self.cache
        sizes = len(cache), cache.evicted, cache.limit, len(self._opened)
        return status_of(cache), cache.current.unique_id, sizes

    def read(self, cursor: None = None) -> tuple[Data, None]:
        folded = FoldedTrie(self.cache)
        folded.add_spares(self._opened)
        return self._snapshot(folded, _Sites()), None

    def overview(self) -> Data:
        return self._snapshot(FoldedTrie(self.cache, _PICTURE_CHAINS), _Sites())

    def summary(self) -> str:
        return repr(self.cache)

    def picture(self) -> str | None:
        return picture.of(FoldedTrie(self.cache, _PICTURE_CHAINS), self.summary(), _key)

    def check_selection(self, ids: list[int]) -> None:
        last_id = status_of(self.cache).last_id
        for unique_id in ids:
            if not 0 <= unique_id <= last_id:
                raise UsageError(f"no node {unique_id}: ids chain from 0 to {last_id}")

    def on_ops(self, run: int, start: int) -> Data:
        """The next ops of a chain that the snapshot cut short."""
        nodes, sites = chain_from(self.cache, run)[start : start + _PAGE], _Sites()
        return {"ops": _rows(nodes, sites), "sites": sites.table}

    def on_more(self, run: int) -> None:
        """From now on, send more of the branches that follow this chain."""
        self._opened.append(run)

    def on_clear(self) -> None:
        self.cache.clear()

    def on_dot(self) -> str:
        return dot_of(self.cache)

    def _snapshot(self, folded: FoldedTrie, sites: _Sites) -> Data:
        cache, current, status = self.cache, self.cache.current, status_of(self.cache)
        listed = min(_PAGE, max(_LISTED_OPS // len(folded.chains), _OPS_IN_A_BOX))
        cursor = folded.place_of(current) or (folded.chains[0], False)
        return {
            "title": "Trie cache",
            "live": False,
            "nodes": len(cache),
            "limit": cache.limit,
            "evicted": cache.evicted,
            "hits": status.hits,
            "misses": status.misses,
            "runs": [self._chain(chain, listed, sites) for chain in folded.chains],
            "cursor": {"run": cursor[0].id, "hidden": cursor[1], "id": current.unique_id}
            | {"done": cursor[0].offset_of(current) + 1},
            "newest": _place_data(folded.place_of(status.last_end)),
            "sites": sites.table,
            "watch": None,
        }

    def _chain(self, chain: Chain, listed: int, sites: _Sites) -> Data:
        first, last = chain.nodes[0], chain.nodes[-1]
        return {
            "id": chain.id,
            "parent": chain.parent and chain.parent.id,
            "count": len(chain.nodes),
            "ranges": chain.id_ranges(),
            "branches": chain.branches,
            "spare": chain.is_spare,
            "ends": chain.ends_step,
            "ops": _rows(chain.nodes[:listed], sites),
            "last": _rows([last], sites)[0],
            "key": _key(op_of(first)),
            "scope": op_of(first).scope.path,
            "caller": sites.add(op_of(first).user_site),
        }


class WatchFeed(TrieFeed):
    def __init__(self, watch: Watch) -> None:
        super().__init__(watch.cache)
        self.watch, self._stepper = watch, stepper_of(watch)
        self._graph: TraceFeed | None = None  # of the step that the view has opened

    @property
    def running(self) -> bool:
        return self._stepper.running or not self._stepper.has_started

    def version(self) -> object:
        return super().version(), len(self._stepper.log), self._stepper.running

    def summary(self) -> str:
        return repr(self.watch)

    def on_graph(self) -> Data:
        """The newest step, as a trace's view takes it."""
        training = self._stepper.training
        if training is None or training.newest is None:
            raise UsageError("this watch keeps no step's graph")
        self._graph = TraceFeed(training.newest.trace())
        return self._graph.read()[0]

    def on_in_graph(self, name: str, args: Data) -> Json:
        """A request of that view."""
        if self._graph is None:
            raise UsageError("no step's graph is open")
        return self._graph.answer(name, args)

    def _snapshot(self, folded: FoldedTrie, sites: _Sites) -> Data:
        stepper, running = self._stepper, self.running
        findings = report.all_findings(stepper)
        floats = list(stepper.changing.values())[:_MOST_FINDINGS]
        bars = _timeline(stepper, folded)
        if training := stepper.training:
            add_norms(bars, training)
        watch = {
            "training": training and training_data(training),
            "steps": len(stepper.log),
            "cleared": status_of(self.cache).was_cleared,
            "verdict": report.verdict(stepper, running)._asdict(),
            "timeline": bars,
            "findings": [
                {"cause": item.cause, "steps": report.list_steps(item.steps), "text": item.text}
                | {"step": item.steps[-1], "mend": item.mend, "site": sites.add(item.site)}
                | {"node": item.node}
                for item in findings[:_MOST_FINDINGS]
            ],
            "unlisted": max(len(findings) - _MOST_FINDINGS, 0),
            "floats": [report.float_note(change) for change in floats],
            "floatAdvice": report.FLOAT_ADVICE,
        }
        hits, misses = stepper.totals()
        news = {"title": "Watch", "live": stepper.running, "hits": hits, "misses": misses}
        return super()._snapshot(folded, sites) | news | {"watch": watch}


def _place_data(place: tuple[Chain, bool] | None) -> Data | None:
    return place and {"run": place[0].id, "hidden": place[1]}


def _timeline(stepper: Stepper, folded: FoldedTrie) -> list[Data]:
    """A bar of several steps has their means, and stands for its last new step, or its last."""
    log, count = stepper.log, len(stepper.log)
    if not count:
        return []
    # A power of two, so that bars keep their steps while the loop runs.
    width = 1 << ((count - 1) // _MOST_BARS).bit_length()
    starts = np.arange(0, count, width)
    sizes = np.diff(starts, append=count)
    hits, misses, time_ns = (
        (np.add.reduceat(np.asarray(column[:count]), starts) / sizes).tolist()
        for column in (log.hits, log.misses, log.time_ns)
    )
    new = np.flatnonzero(log.new[:count]).tolist()
    recompiles, divergences = list(stepper.compiles.recompiles), stepper.divergences
    bars = []
    for bar, first in enumerate(starts.tolist()):
        last = min(first + width, count) - 1
        at = bisect_left(new, last + 1) - 1
        is_new = at >= 0 and new[at] >= first
        step = new[at] if is_new else last
        notes = [
            f"step {event.step}, recompile of {event.function}: {report.short_reason(event)}"
            for event in recompiles
            if first <= event.step <= last
        ]
        recompiled = bool(notes)
        at = bisect_left(divergences, step, key=lambda divergence: divergence.step)
        if at < len(divergences) and divergences[at].step == step:
            notes.insert(0, str(divergences[at]))
        bars.append(
            {"first": first, "last": last, "step": step, "isNew": is_new, "recompiled": recompiled}
            | {"hits": hits[bar], "misses": misses[bar], "time": time_ns[bar] / 1000}
            | {"notes": notes[:5], "end": _place_data(folded.place_of_end(log.ends[step]))}
        )
    return bars
