"""The feeds of a `TrieCache` and of a `Watch`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jitviz.errors import UsageError
from jitviz.ir import Frame
from jitviz.trie.cache import TrieCache, TrieNode
from jitviz.trie.op import TrieOp
from jitviz.trie.watch import report
from jitviz.trie.watch.differences import origin_of, settings_of, short_name
from jitviz.views.dot import printable, render_svg
from jitviz.views.feed import Data, Feed
from jitviz.views.trie_runs import Folded, Run, straight_from
from jitviz.views.trie_timeline import timeline

if TYPE_CHECKING:
    from jitviz.trie.watch.watch import Watch

# How many ops a snapshot lists, in all and for one run. The view asks for the others.
_LISTED_OPS, _PAGE = 1600, 200
_OPS_IN_A_BOX = 4
_MOST_INPUTS = 12
_MOST_FINDINGS = 30
_CONTEXT_LINES = 3
_PICTURE_RUNS = 16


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
            start = max(frame.line - 1 - _CONTEXT_LINES, 0)
            texts = frame.source.lines[start : frame.line + _CONTEXT_LINES]
            lines = [(start + 1 + at, text.rstrip()[:200]) for at, text in enumerate(texts)]
            place = {"path": frame.file, "title": frame.source.title, "line": frame.line}
            self.table.append(place | {"lines": lines})
        return self._index[frame.file, frame.line]


def _rows(nodes: list[TrieNode], sites: _Sites) -> list[tuple[Any, ...]]:
    return [
        (node.unique_id, short_name(node._op.op), node.hit_counter, sites.add(node._op.site))
        for node in nodes
    ]


def _key(op: TrieOp) -> list[tuple[str, str]]:
    """What a hit must match, a row for each part."""
    rows = [("op", op.op)]
    for number, value in enumerate(op.operands[:_MOST_INPUTS]):
        rows.append((f"input {number}", str(value.type)))
        rows.append((f"input {number} is", origin_of(value)))
    return rows + [(name, printable(text, 120)) for name, text in settings_of(op).items()]


class TrieFeed(Feed):
    kind = "trie"

    def __init__(self, cache: TrieCache) -> None:
        self.cache = cache
        self._opened: list[int] = []  # a run's id for each time that more branches were asked for

    @property
    def running(self) -> bool:
        # Nothing tells when a thread's lazy loop starts or ends.
        return self.cache._thread is not None and self.cache._thread.is_alive()

    def version(self) -> object:
        cache = self.cache
        sizes = len(cache), cache.evicted, cache.limit, len(self._opened)
        return cache._walked, cache.current.unique_id, sizes

    def read(self, cursor: Any = None) -> tuple[Data, None]:
        folded = Folded(self.cache)
        folded.add_spares(self._opened)
        return self._snapshot(folded, _Sites()), None

    def overview(self) -> Data:
        return self._snapshot(Folded(self.cache, _PICTURE_RUNS), _Sites())

    def summary(self) -> str:
        return repr(self.cache)

    def picture(self) -> str | None:
        import graphviz

        dot = graphviz.Digraph(
            node_attr={"shape": "box", "style": "rounded,filled", "fillcolor": "#f3f6fb"}
            | {"color": "#9aa5b4", "fontname": "sans-serif", "fontsize": "10"},
            edge_attr={"color": "#9aa5b4", "arrowsize": "0.6"},
            graph_attr={"bgcolor": "transparent"},
        )
        for run in Folded(self.cache, _PICTURE_RUNS).runs:
            first, hidden = run.nodes[0], run.branches - run.shown
            lines = [printable(short_name(first._op.op), 40) if run.parent else "start"]
            lines += [f"and {len(run.nodes) - 1:,} more ops"] * (len(run.nodes) > 1)
            lines += [f"{first.hit_counter:,} hits"] * bool(run.parent)
            lines += [f"{hidden:,} more branches"] * (hidden > 0)
            label = "\\n".join(graphviz.escape(line.replace("&", "&amp;")) for line in lines)
            dot.node(str(run.id), graphviz.nohtml(label))
            if run.parent:
                dot.edge(str(run.parent.id), str(run.id))
        return render_svg(dot.source)

    def check_selection(self, ids: list[int]) -> None:
        for unique_id in ids:
            if not 0 <= unique_id <= self.cache._last_id:
                raise UsageError(f"no node {unique_id}: ids run from 0 to {self.cache._last_id}")

    def on_ops(self, run: int, start: int) -> Data:
        """The next ops of a run that the snapshot cut short."""
        first = next((node for _, node in self.cache._edges() if node.unique_id == run), None)
        sites = _Sites()
        nodes = straight_from(first)[start : start + _PAGE] if first else []
        return {"ops": _rows(nodes, sites), "sites": sites.table}

    def on_more(self, run: int) -> None:
        """From now on, send more of the branches that follow this run."""
        self._opened.append(run)

    def on_clear(self) -> None:
        self.cache.clear()

    def on_dot(self) -> str:
        return self.cache._dot()

    def _snapshot(self, folded: Folded, sites: _Sites) -> Data:
        cache, current = self.cache, self.cache.current
        listed = min(_PAGE, max(_LISTED_OPS // len(folded.runs), _OPS_IN_A_BOX))
        cursor = folded.place_of(current) or (folded.runs[0], False)
        newest = cache._last_end and folded.place_of(cache._last_end)
        return {
            "title": "Trie cache",
            "live": False,
            "nodes": len(cache),
            "limit": cache.limit,
            "evicted": cache.evicted,
            "hits": cache._hits,
            "misses": cache._inserted,
            "runs": [self._run(run, listed, sites) for run in folded.runs],
            "cursor": {"run": cursor[0].id, "hidden": cursor[1], "id": current.unique_id}
            | {"done": current._depth - cursor[0].nodes[0]._depth + 1},
            "newest": newest and {"run": newest[0].id, "hidden": newest[1]},
            "sites": sites.table,
            "watch": None,
        }

    def _run(self, run: Run, listed: int, sites: _Sites) -> Data:
        first, last = run.nodes[0], run.nodes[-1]
        return {
            "id": run.id,
            "parent": run.parent and run.parent.id,
            "count": len(run.nodes),
            "ranges": run.id_ranges(),
            "branches": run.branches,
            "spare": run.is_spare,
            "ends": bool(last._ended),
            "ops": _rows(run.nodes[:listed], sites),
            "last": _rows([last], sites)[0],
            "key": _key(first._op),
            "scope": first._op.scope.path,
            "caller": sites.add(first._op.user_site),
        }


class WatchFeed(TrieFeed):
    def __init__(self, watch: Watch) -> None:
        super().__init__(watch.cache)
        self.watch = watch

    @property
    def running(self) -> bool:
        return self.watch._running or not self.watch._used

    def version(self) -> object:
        stepper = self.watch._stepper
        return super().version(), len(stepper.log), self.watch._running

    def summary(self) -> str:
        return repr(self.watch)

    def _snapshot(self, folded: Folded, sites: _Sites) -> Data:
        stepper, running = self.watch._stepper, self.running
        findings = report.all_findings(stepper)
        floats = list(stepper.changing.values())[:_MOST_FINDINGS]
        watch = {
            "steps": len(stepper.log),
            "cleared": self.cache._was_cleared,
            "verdict": report.verdict(stepper, running)._asdict(),
            "timeline": timeline(stepper, folded),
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
        news = {"title": "Watch", "live": self.watch._running, "watch": watch}
        news |= {"hits": hits, "misses": misses}
        return super()._snapshot(folded, sites) | news
